"""Why a task waits, and what would become of a job: told from a dry run of the code that places."""

from collections import defaultdict
from collections.abc import Hashable

from volery.status import Explanation, JobAhead, JobState, NodeGroup
from volery_services.scheduler import forecast
from volery_services.scheduler.fit import Fit
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.order import Standing
from volery_services.scheduler.placement import Pass, Placement
from volery_services.scheduler.queue import Turn
from volery_services.scheduler.rooms import Basis

_CAUSES_IN_A_REASON = 5
_CAUSES_SHOWN = 50
_NAMES_SHOWN = 8
_JOBS_SHOWN = 10
_JOBS_COUNTED = 10_000
_TASKS_FORECAST = 10_000

_EXPECTATIONS = {
    Basis.LIMITS: "if the work before it runs to its time limits",
    Basis.HABITS: "a guess from recent run times, as work before it has no time limit",
    Basis.NOTHING: "work before it has no time limit",
}


class Explainer:
    def __init__(self, ledger: Ledger, placement: Placement) -> None:
        self._ledger = ledger
        self._state = ledger.state
        self._placement = placement
        self._reasons: dict[Hashable, str] = {}

    def forget(self) -> None:
        """Call after each pass."""
        self._reasons.clear()

    def reason(self, job: Job) -> str:
        """In one line, for a job that is ready to run. It is cheap enough for a list of jobs."""
        latest = self._placement.latest
        kept = latest.reservations.kept_from(job)
        if (key := (job.needs, next(iter(kept), None))) not in self._reasons:
            self._reasons[key] = self._reason(latest, Fit(self._state, job, kept))
        return self._reasons[key]

    def explain(self, job: Job, state: JobState, reason: str | None) -> Explanation:
        """`job` need not be in the state. A `reason` is why it is not even ready for a node."""
        turns = self._placement.queue.heads(self._ledger.now)
        dry = self._placement.dry_pass([job, *(turn.job for turn in turns)])
        own = dry.order.standing(job)
        task = next((turn.task for turn in turns if turn.job is job), job.indices[0])
        before = sorted(
            (t for t in turns if dry.order.standing(t.job) < own),
            key=lambda t: dry.order.standing(t.job),
        )
        before = [turn for turn in before if dry.finder.could_fit(turn.job)]
        for turn in before:
            dry.reservations.block(turn.job, turn.task)
        fit = dry.fit_for(job, task)
        told = Explanation(
            state=state, reason=reason or "", nodes=self._groups(fit)[:_CAUSES_SHOWN]
        )
        if reason:
            return told.model_copy(update={"expectation": "it is not waiting for room yet"})
        if not self._state.head.unaccounted and (plan := dry.propose(job, task)):
            update = {
                "state": JobState.SCHEDULED if job.id not in self._state.jobs else state,
                "reason": "there is room for it now",
                "starts_on": list(dict.fromkeys(plan.nodes)),
                "expected_start": self._ledger.now,
                "expectation": "at once",
            }
            return told.model_copy(update=update)
        ahead = self._ahead(dry, job, own, before)
        start, expectation = self._expected_start(dry, job, [other for _, other in ahead])
        return told.model_copy(
            update={
                "reason": self._reason(dry, fit),
                "ahead": [
                    JobAhead(
                        id=j.id,
                        name=j.name,
                        user=j.user,
                        waiting=j.idle_tasks,
                        cause=s.lead_over(own),
                    )
                    for s, j in ahead[:_JOBS_SHOWN]
                ],
                "jobs_ahead": len(ahead),
                "expected_start": start,
                "expectation": expectation,
            }
        )

    def _reason(self, during: Pass, fit: Fit) -> str:
        if not self._state.nodes:
            return "no node has joined the cluster"
        if waiting := len(self._state.head.unaccounted):
            return f"the log was restored, and {waiting} node(s) have yet to rejoin"
        if shortfall := during.finder.searches.last_shortfall((fit.job.needs, "now")):
            return shortfall.reason
        groups = self._groups(fit)[:_CAUSES_IN_A_REASON]
        verdict = "waiting for room" if during.finder.could_fit(fit.job) else self._misfit(fit.job)
        return f"{verdict} (nodes: {', '.join(f'{group.count} {group.cause}' for group in groups)})"

    def _misfit(self, job: Job) -> str:
        fit, spec = Fit(self._state, job), job.spec
        verdict = "no room even if all other jobs ended"
        if not (offers := fit.offers(self._state.nodes.values(), fit.once_drained)):
            return verdict
        if spec.nodes:
            return f"{verdict}: it needs {spec.nodes} hosts, and {len(offers)} would do"
        room = (max if spec.single_host else sum)([offer.slots for offer in offers])
        return f"{verdict}: {room} of its {spec.rank_count} ranks would fit"

    def _groups(self, fit: Fit) -> list[NodeGroup]:
        by_cause = defaultdict(list)
        for name, node in self._state.nodes.items():
            by_cause[fit.obstacle(node)].append(name)
        return [
            NodeGroup(cause=cause, count=len(names), names=sorted(names)[:_NAMES_SHOWN])
            for cause, names in sorted(by_cause.items(), key=lambda group: -len(group[1]))
        ]

    def _ahead(
        self, dry: Pass, job: Job, own: Standing, before: list[Turn]
    ) -> list[tuple[Standing, Job]]:
        """The jobs that go first and could use a node that this one could."""
        queue = self._placement.queue
        found: dict[int, tuple[Standing, Job]] = {}
        usable = list(filter(Fit(self._state, job).once_drained, self._state.nodes.values()))
        own_lane = queue.lane_of(job)
        is_in_line = own_lane not in {turn.lane for turn in before}
        lanes = [
            turn.lane
            for turn in before
            if any(map(Fit(self._state, turn.job).once_drained, usable))
        ]
        for lane in [*lanes, *[own_lane] * is_in_line] if dry.finder.could_fit(job) else ():
            for other in queue.jobs_in(lane, _JOBS_COUNTED - len(found)):
                standing = dry.order.standing(other)
                if lane == own_lane and other.id < job.id:
                    found[other.id] = (min(standing, own._replace(job=other.id)), other)
                elif lane != own_lane and standing < own and other is not job:
                    found[other.id] = (standing, other)
        return sorted(found.values(), key=lambda pair: pair[0])

    def _expected_start(self, dry: Pass, job: Job, ahead: list[Job]) -> tuple[float | None, str]:
        if not dry.finder.could_fit(job):
            return None, "not until a node that suits it is in service"
        tasks = [(other, self._tasks_before(dry, other, job)) for other in ahead]
        if sum(count for _, count in tasks) >= _TASKS_FORECAST:
            return None, f"{_TASKS_FORECAST:,} tasks or more go before it"
        if ahead:
            found = forecast.start_of(self._state, job, tasks, self._ledger.now)
        else:
            dry.reservations.catch_up()
            found = next(
                ((h.until, h.basis) for h in dry.reservations.holds if h.job == job.id), None
            )
        if found is None:
            return None, "no nodes that suit it are due to come free"
        return None if found[1] is Basis.NOTHING else found[0], _EXPECTATIONS[found[1]]

    def _tasks_before(self, dry: Pass, other: Job, job: Job) -> int:
        """Under fair share, another user's array goes first only until it has its share."""
        shares = dry.order.shares
        if not shares or other.user == job.user or other.spec.priority > job.spec.priority:
            return other.startable
        due = shares.part_due_to(other.user) * self._state.working_millicpus / 1000
        return min(other.startable, max(1, int(due / other.width)))

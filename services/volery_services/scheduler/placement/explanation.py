"""`why` and `plan`: a dry run of the code that places, as far as one job's turn."""

from volery.messages.status import Explanation, JobAhead, JobState
from volery_services.scheduler.placement import forecast
from volery_services.scheduler.placement.fit import Fit
from volery_services.scheduler.placement.free_resources import Basis
from volery_services.scheduler.placement.order import Standing
from volery_services.scheduler.placement.placer import Placement
from volery_services.scheduler.placement.preemption import Preemption
from volery_services.scheduler.placement.reasons import Reasons
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger

_CAUSES_SHOWN = 50
_JOBS_SHOWN = 10
_MOST_AHEAD = 10_000

_EXPECTATIONS = {
    Basis.LIMITS: "if the work before it runs to its time limits",
    Basis.HABITS: "a guess from recent run times, as work before it has no time limit",
    Basis.NOTHING: "work before it has no time limit",
}


class DryRun:
    """`job` need not be in the state."""

    def __init__(self, ledger: Ledger, placement: Placement, job: Job) -> None:
        self._state, self._now = ledger.state, ledger.now
        self._queue = placement.queue
        self._preempts = ledger.rules.policy.preempt
        self._job = job
        turns = self._queue.heads(ledger.now)
        self._pass = placement.dry_pass([job, *(turn.job for turn in turns)])
        standing = self._pass.order.standing
        self._standing = standing(job)
        self._task = next((turn.task for turn in turns if turn.job is job), job.indices[0])
        earlier = (turn for turn in turns if standing(turn.job) < self._standing)
        contenders = (turn for turn in earlier if self._pass.finder.could_fit(turn.job))
        self._before = sorted(contenders, key=lambda turn: standing(turn.job))
        for turn in self._before:
            self._pass.block(turn.job, turn.task)

    def explain(self, state: JobState, hindrance: str | None) -> Explanation:
        """A `hindrance` keeps the job from even looking for room."""
        job, reasons = self._job, Reasons(self._state, self._pass)
        fit = self._pass.fit_for(job, self._task)
        nodes = reasons.groups(fit)[:_CAUSES_SHOWN]
        if hindrance:
            return Explanation(
                state=state, reason=hindrance, nodes=nodes, expectation="it is not waiting for room"
            )
        if not self._state.head.unaccounted and (plan := self._pass.propose(job, self._task)):
            return Explanation(
                state=state if job.id in self._state.jobs else JobState.SCHEDULED,
                reason="there is room for it now",
                starts_on=list(dict.fromkeys(plan.nodes)),
                nodes=nodes,
                expected_start=self._now,
                expectation="at once",
            )
        ahead = self._ahead() if self._pass.finder.could_fit(job) else []
        start, expectation = self._by_preempting(fit) or self._expected_start(ahead)
        return Explanation(
            state=state,
            reason=reasons.against(fit),
            nodes=nodes,
            ahead=[self._shown(*pair) for pair in ahead[:_JOBS_SHOWN]],
            jobs_ahead=len(ahead),
            expected_start=start,
            expectation=expectation,
        )

    def _ahead(self) -> list[tuple[Standing, Job]]:
        """The jobs that go first and could use a node that this one could."""
        job, own, standing = self._job, self._standing, self._pass.order.standing
        own_lane = self._queue.lane_of(job)
        found = {
            other.id: (min(standing(other), own._replace(job=other.id)), other)
            for other in self._queue.jobs_in(own_lane, _MOST_AHEAD)
            if other.id < job.id
        }
        usable = list(filter(Fit(self._state, job).once_drained, self._state.nodes.values()))
        for turn in self._before:
            if turn.lane != own_lane and any(map(Fit(self._state, turn.job).once_drained, usable)):
                for other in self._queue.jobs_in(turn.lane, _MOST_AHEAD - len(found)):
                    if (theirs := standing(other)) < own:
                        found[other.id] = (theirs, other)
        return sorted(found.values(), key=lambda pair: pair[0])

    def _shown(self, standing: Standing, other: Job) -> JobAhead:
        cause = standing.lead_over(self._standing)
        return JobAhead(
            id=other.id, name=other.name, user=other.user, waiting=other.idle_tasks, cause=cause
        )

    def _by_preempting(self, fit: Fit) -> tuple[float, str] | None:
        if self._preempts and self._state.has_victims_for(self._job.spec.priority):
            chosen = Preemption(self._state, self._pass.finder, fit, tasks=1)
            return (self._now, "once preempted tasks have stopped") if chosen.nodes else None
        return None

    def _expected_start(self, ahead: list[tuple[Standing, Job]]) -> tuple[float | None, str]:
        if not self._pass.finder.could_fit(self._job):
            return None, "not until a node that suits it is in service"
        tasks = [(other, self._tasks_before(other)) for _, other in ahead]
        if sum(count for _, count in tasks) >= _MOST_AHEAD:
            return None, f"{_MOST_AHEAD:,} tasks or more go before it"
        if not ahead and (hold := self._pass.hold_of(self._job)):
            start: tuple[float, Basis] | None = (hold.until, hold.basis)
        elif self._pass.finder.shortfall(self._job):
            return None, "not until hosts that are close enough are free"
        else:
            start = forecast.start_of(self._state, self._job, tasks, self._now)
        if start is None:
            return None, "too much goes before it to tell"
        at, basis = start
        return None if basis is Basis.NOTHING else at, _EXPECTATIONS[basis]

    def _tasks_before(self, other: Job) -> int:
        """Under fair share, another user's array goes first only until it has its share."""
        shares, job = self._pass.order.shares, self._job
        if not shares or other.user == job.user or other.spec.priority > job.spec.priority:
            return other.startable
        due = shares.part_due_to(other.user) * self._state.working_millicpus / 1000
        return min(other.startable, max(1, int(due / other.width)))

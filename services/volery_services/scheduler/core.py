"""The scheduler's core: inputs and the time go in; a batch and what follows from it come out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from volery.messages.events import Event, JobEvent, NodeEvent
from volery.messages.protocol import Join, RankReport, StatusReport, ToAgent, Verdicts, WatchedNodes
from volery.messages.spec import JobSpec
from volery.messages.status import Explanation, JobState, JobStatus
from volery.messages.stored_job import StoredJob
from volery_services.scheduler.dispatch import Dispatch
from volery_services.scheduler.lifecycle import attempts, dependencies, membership, retention
from volery_services.scheduler.lifecycle.rendezvous import muster_if_ready
from volery_services.scheduler.placement import replicas
from volery_services.scheduler.placement.explanation import DryRun
from volery_services.scheduler.placement.placer import Placement
from volery_services.scheduler.placement.prefetch import Lookahead
from volery_services.scheduler.placement.reasons import Reasons
from volery_services.scheduler.placement.searches import Search
from volery_services.scheduler.state import facts, views
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt, Job, Moment, size_of
from volery_services.scheduler.state.ledger import Changes, Ledger
from volery_services.scheduler.state.nodes import Liveness
from volery_services.scheduler.state.rules import Rules

TICK_S = 0.1


@dataclass(frozen=True)
class Outbox:
    """Store `batch` first. Only then may the rest be acted on."""

    batch: facts.Batch | None
    to_agents: list[tuple[str, ToAgent]]
    roster: WatchedNodes | None
    events: list[Event]
    searches: list[Search]
    roll_changed: bool
    has_more: bool
    """Flush again without waiting for input."""


@dataclass(frozen=True)
class Sighting:
    """How far the log is known to have come, from a record that is kept outside it."""

    lineage: str = ""
    position: int = 0
    last_job: int = 0


class Scheduler:
    """One term of leadership. If its batch cannot be stored, drop it together with its state."""

    def __init__(
        self, state: State, rules: Rules, new_token: Callable[[], str], seen: Sighting, now: float
    ) -> None:
        self.state = state
        self.ledger = Ledger(state, rules, new_token)
        self.placement = Placement(self.ledger)
        self._lookahead = Lookahead(self.ledger, self.placement)
        self._reasons = Reasons(state, self.placement.latest)
        self._dispatch = Dispatch(state, rules.permits)
        self._late = {name for name, node in state.nodes.items() if node.liveness is Liveness.LATE}
        self._tend_at = 0.0
        self._roll: int | None = None
        """The version of the directory that its followers were last nudged about."""
        self.advance(now)
        head = state.head
        lost_its_tail = seen.lineage == head.lineage and seen.position > head.position
        self.was_set_back = lost_its_tail or (head.position > 0 and not head.lineage)
        if self.was_set_back:
            membership.after_setting_back(self.ledger, seen.last_job)
        self.reassert()

    def advance(self, now: float) -> None:
        """Set the time for the inputs up to the next flush. It never runs backwards."""
        self.ledger.now = max(self.ledger.now, now)

    def reassert(self) -> None:
        """Another may have led since our last write, and only a further write can show it."""
        lineage = self.state.head.lineage or self.ledger.new_token()
        rules = self.ledger.rules
        self.ledger.record(
            facts.Elected(
                lineage=lineage,
                usage_half_life_s=rules.usage_half_life_s,
                first_admin=rules.first_admin,
            )
        )

    def on_join(self, node: str, join: Join) -> None:
        if self._dispatch.repeat_welcome(node, join):
            return
        if refusal := membership.join(self.ledger, node, join):
            self._dispatch.tell(node, refusal)
        else:
            self._dispatch.welcome(node, join)

    def on_report(self, node: str, report: StatusReport) -> None:
        if not self._dispatch.admit(node, report):
            return
        if condition := report.condition:
            if condition != self.state.nodes[node].condition:
                self.ledger.record(facts.NodeReported(node=node, condition=condition))
            if node in self.state.head.unaccounted and not condition.clearing:
                self.ledger.record(facts.NodeAccounted(node=node))
        for news in report.ranks:
            if placed := self.state.loads[node].ranks.get(news.key):
                self._on_news(node, *placed, news)

    def on_verdicts(self, verdicts: Verdicts) -> None:
        self._late = membership.on_verdicts(self.ledger, verdicts, self._late)

    def summary(self, job: Job) -> JobStatus:
        return views.job_summary(self.state, job, self._wait_reason, self.ledger.now)

    def status(self, job: Job) -> JobStatus:
        return views.job_detail(self.state, job, self._wait_reason, self.ledger.now)

    def why(self, job: Job) -> Explanation:
        summary = self.summary(job)
        if job.abandoned or not job.idle_tasks:
            return Explanation(state=summary.state, reason=summary.reason)
        may_start = job.waits_for_room(self.ledger.now) and not self._held_by_limit(job)
        hindrance = None if may_start else summary.reason
        return DryRun(self.ledger, self.placement, job).explain(job.state, hindrance)

    def plan(self, user: str, spec: JobSpec) -> Explanation:
        head, now = self.state.head, self.ledger.now
        queued = Moment(now, head.turnovers)
        job = Job(head.last_job + 1, "", user, StoredJob.of(spec), now, size_of(spec), queued)
        state, hindrance = dependencies.outlook(self.state, spec)
        hindrance = hindrance or self._held_by_limit(job)
        return DryRun(self.ledger, self.placement, job).explain(state, hindrance)

    def flush(self) -> Outbox:
        """Place what fits and close the batch. Call after inputs, and at least every `TICK_S`."""
        now = self.ledger.now
        if is_tending := now >= self._tend_at:
            self._tend(now)
        has_more = self.placement.run()
        self._lookahead.run()
        self._reasons = Reasons(self.state, self.placement.latest)
        batch, changes = self.ledger.seal()
        for name in changes.nodes.keys() - self.state.nodes.keys():
            self._dispatch.forget(name)
        roll_was, self._roll = self._roll, self.state.head.directory.version
        return Outbox(
            batch=batch,
            to_agents=self._dispatch.drain(changes.ranks, now),
            roster=self._roster(changes, whole=is_tending),
            events=list(self._events(changes)),
            searches=self.placement.searches.take_due(),
            roll_changed=roll_was != self._roll,
            has_more=has_more,
        )

    def _on_news(self, node: str, attempt: Attempt, rank: int, news: RankReport) -> None:
        if attempts.is_given_back(attempt, news):
            self.ledger.record(facts.GivenBack(job=attempt.job, task=attempt.task, node=node))
            self._lookahead.note_return(attempt.job, node)
            return
        attempts.on_rank_report(self.ledger, attempt, rank, news)
        if len(attempt.ranks) > 1:
            muster_if_ready(self.ledger, attempt, self.placement.searches.topology)
        elif news.took_s and attempt.outcome:
            self._lookahead.note_end(attempt.job, node, news.took_s)

    def _held_by_limit(self, job: Job) -> str | None:
        return self.placement.queue.allowances.hindrance(job)

    def _wait_reason(self, job: Job) -> str:
        return self._held_by_limit(job) or self._reasons.of(job)

    def _tend(self, now: float) -> None:
        self._tend_at = now + self.ledger.rules.timing.heartbeat_s / 2
        retention.forget_old_jobs(self.ledger)
        membership.tend(self.ledger)
        replicas.relieve_overloaded_nodes(self.ledger, self.placement)
        self.placement.searches.expire(now)
        self._dispatch.resend_overdue(now)

    def _roster(self, changes: Changes, *, whole: bool) -> WatchedNodes | None:
        if whole:
            watched = [
                n for n in self.state.nodes.values() if membership.is_watched(self.ledger, n)
            ]
            epochs = {node.name: node.epoch for node in watched}
        else:
            epochs = {f.node: f.epoch for f in changes.facts if isinstance(f, facts.NodeJoined)}
        if not (whole or epochs):
            return None
        timing, last_epoch = self.ledger.rules.timing, self.state.head.last_epoch
        return WatchedNodes(timing=timing, epochs=epochs, whole=whole, last_epoch=last_epoch)

    def _events(self, changes: Changes) -> Iterator[Event]:
        at = self.ledger.now
        for job_id, job_was in changes.jobs.items():
            if job := self.state.jobs.get(job_id):
                passed = [JobState.QUEUED] if job_was is None else []
                for state in dict.fromkeys([*passed, job.state]):
                    if state is not job_was:
                        code = views.exit_code(job) if state.ended else None
                        yield JobEvent(at=at, id=job_id, user=job.user, state=state, exit_code=code)
        for name, node_was in changes.nodes.items():
            if node := self.state.nodes.get(name):
                node_state, reason = views.service_state(self.state, node)
                if node_state is not node_was:
                    host = node.profile.host
                    yield NodeEvent(at=at, name=name, host=host, state=node_state, reason=reason)

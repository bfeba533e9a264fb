"""The agent's core: makes what runs on the node match what the scheduler wants. Pure.

Inputs change the core's picture. `flush` then returns what must be done about it.
"""

import math
from dataclasses import dataclass

from volery.protocol import (
    Assignment,
    Brief,
    Cause,
    Condition,
    Profile,
    Pulse,
    RankEnd,
    RankReport,
    RankStart,
    Refusal,
    Rejoin,
    ToAgent,
    Wanted,
    Welcome,
)
from volery_services.agent.effects import Discard, Effect, Launch, Renew, Resume, Stop
from volery_services.agent.reporter import Reporter
from volery_services.agent.session import Session

_QUIET_START_S = 0.05  # A rank that ends sooner needs one report, not two.


@dataclass(slots=True)
class _Held:
    """A rank that is on this node, or that has ended here and is still wanted."""

    assignment: Assignment
    started_at: float
    pauses: bool = True
    start: RankStart | None = None
    healthy: bool = False
    end: RankEnd | None = None
    is_stopping: bool = False

    def lease_from(self, sent_at: float) -> float:
        if not self.pauses:
            return math.inf
        return sent_at + self.assignment.grace.lease_at(sent_at - self.started_at)

    @property
    def news(self) -> RankReport:
        key = self.assignment.key
        return RankReport(key=key, start=self.start, healthy=self.healthy, end=self.end)


class Agent:
    def __init__(self, identity: str, run: str, profile: Profile) -> None:
        self.session = Session(identity, run, profile)
        self._reporter = Reporter()
        self._version = 0
        self._wanted: dict[str, Assignment] = {}
        self._briefs: dict[str, Brief] = {}
        self._held: dict[str, _Held] = {}
        self._dying: set[str] = set()
        self._condition = Condition()
        self._effects: list[Effect] = []
        self._evicts = False

    @property
    def next_deadline(self) -> float:
        """When to flush again if no input comes first."""
        return min(self.session.next_deadline, self._report_due_at)

    @property
    def _report_due_at(self) -> float:
        return self._reporter.due_at if self.session.epoch else math.inf

    @property
    def has_left(self) -> bool:
        """After `leave`: whether the scheduler has heard all that it should."""
        return not self._reporter.has_news and not (self._evicts and self._held)

    def adopt(
        self, assignment: Assignment, start: RankStart, started_at: float, pauses: bool
    ) -> None:
        """Take over a rank from an earlier agent. Its lease runs on until we are welcomed."""
        self._held[assignment.key] = _Held(assignment, started_at, pauses, start)

    def receive(self, message: ToAgent, now: float) -> None:
        epoch = self.session.epoch
        match message:
            case Pulse() if message.epoch == epoch:
                self.session.on_pulse(message.sent_at, now)
                self._effects += [Renew(*lease) for lease in self._leases(message.sent_at)]
            case Wanted() if message.epoch == epoch:
                self._on_wanted(message, now)
            case Wanted() if epoch:
                self._reporter.report_by(now)  # The scheduler will say if our epoch is wrong.
            case Brief():
                self._briefs[message.token] = message
            case Welcome() if self.session.on_welcome(message):
                self._on_welcome(message, now)
            case Rejoin() if message.epoch == epoch:
                self.session.rejoin()
            case Refusal():
                self._effects += self.session.on_refusal(message, now)

    def on_started(self, key: str, start: RankStart, now: float) -> None:
        if held := self._held.get(key):
            held.start = start
            self._reporter.tell_rank(held.news, now + _QUIET_START_S)

    def on_health(self, key: str, healthy: bool, now: float) -> None:
        if (held := self._held.get(key)) and held.healthy != healthy:
            held.healthy = healthy
            self._reporter.tell_rank(held.news, now)

    def on_paused(self, key: str) -> None:
        """Only a new epoch can show that nobody has given up on the rank meanwhile."""
        if key in self._held:
            self.session.rejoin()

    def on_ended(self, key: str, end: RankEnd, now: float) -> None:
        if held := self._held.get(key):
            held.end = end
            self._reporter.tell_rank(held.news, now)

    def on_gone(self, key: str, now: float) -> None:
        self._dying.discard(key)
        self._set_condition(now, clearing=bool(self._dying))

    def on_checkup(self, problem: str | None, overloaded: bool, now: float) -> None:
        self._set_condition(now, problem=problem, overloaded=overloaded)

    def leave(self, evict: bool, now: float) -> None:
        """Take no more work. With `evict`, also stop what runs and hand it back."""
        self._evicts = evict
        self._set_condition(now, leaving=True)

    def flush(self, now: float) -> list[Effect]:
        self._reconcile(now)
        effects, self._effects = self._effects + self.session.tick(now), []
        if now >= self._report_due_at:
            epoch, heartbeat_s = self.session.epoch, self.session.timing.heartbeat_s
            effects.append(self._reporter.compose(epoch, self._version, now, heartbeat_s))
        return effects

    def _leases(self, sent_at: float) -> list[tuple[str, float]]:
        return [(key, held.lease_from(sent_at)) for key, held in self._held.items() if not held.end]

    def _on_welcome(self, welcome: Welcome, now: float) -> None:
        self._version = 0
        self._on_wanted(welcome.wanted, now)
        if now < welcome.sent_at + welcome.timing.node_lease_s:
            self._effects += [Resume(*lease) for lease in self._leases(welcome.sent_at)]
        # The log may have lost what it had confirmed, so everything is news again.
        self._reporter.tell_condition(self._condition, now)
        for held in self._held.values():
            self._reporter.tell_rank(held.news, now)

    def _on_wanted(self, wanted: Wanted, now: float) -> None:
        self._reporter.on_heard(wanted.heard)
        if wanted.base is not None and wanted.version <= self._version:
            return
        if wanted.base not in (None, self._version):
            self._reporter.ask_for_all(now)
            return
        self._reporter.report_by(now + _QUIET_START_S)
        if wanted.version < self._version:
            return
        self._version = wanted.version
        if wanted.base is None:
            self._wanted.clear()
        for key in wanted.removed:
            self._wanted.pop(key, None)
        self._wanted.update((assignment.key, assignment) for assignment in wanted.assignments)
        jobs = {assignment.job_token for assignment in self._wanted.values()}
        self._briefs = {token: brief for token, brief in self._briefs.items() if token in jobs}
        if len(self._briefs) < len(jobs):
            self._reporter.ask_for_all(now + _QUIET_START_S)
        for key in [key for key in self._held if key not in self._wanted]:
            self._discard(key, now)

    def _discard(self, key: str, now: float) -> None:
        self._reporter.drop(key)
        self._effects.append(Discard(key))
        if self._held.pop(key).end is None:
            self._dying.add(key)
            self._set_condition(now, clearing=True)

    def _reconcile(self, now: float) -> None:
        for key, assignment in self._wanted.items():
            if key not in self._held:
                self._begin(assignment, now)
        for key, held in self._held.items():
            must_stop = self._evicts or (key in self._wanted and self._wanted[key].stop)
            if must_stop and not (held.is_stopping or held.end):
                held.is_stopping = True
                self._effects.append(Stop(key, Cause.EVICTED if self._evicts else Cause.STOPPED))

    def _begin(self, assignment: Assignment, now: float) -> None:
        if end := self._reason_not_to_start(assignment):
            self._held[assignment.key] = _Held(assignment, now)
            self.on_ended(assignment.key, end, now)
        # The scheduler has given away the resources of what is dying, but they are not free yet.
        elif self.session.is_live(now) and not self._dying:
            if (brief := self._briefs.get(assignment.job_token)) is None:
                self._reporter.ask_for_all(now + self.session.timing.heartbeat_s)
                return
            held = self._held[assignment.key] = _Held(assignment, now)
            lease_until = held.lease_from(self.session.renewed_from)
            self._effects.append(Launch(assignment, brief, lease_until))
            # Even a rank that never pauses starts on a lease, in case its launch is held up.
            if not brief.spec.pauses_when_cut_off:
                held.pauses = False
                self._effects.append(Renew(assignment.key, math.inf))

    def _reason_not_to_start(self, assignment: Assignment) -> RankEnd | None:
        if assignment.started:
            return RankEnd(cause=Cause.LOST, detail="its agent came back without the task")
        if assignment.stop:
            return RankEnd(cause=Cause.RETURNED, detail="it was stopped before it began")
        if self._condition.leaving:
            return RankEnd(cause=Cause.RETURNED, detail="its agent is stopping")
        return None

    def _set_condition(self, now: float, **changes: object) -> None:
        if (condition := self._condition.model_copy(update=changes)) != self._condition:
            self._condition = condition
            self._reporter.tell_condition(condition, now)

"""The agent's core: makes what runs on the node match what the scheduler wants. Pure.

Inputs change the core's picture. `flush` then returns what must be done about it.
"""

import math
from collections.abc import Callable, Sequence

from volery import limits
from volery.messages.profile import Profile
from volery.messages.protocol import (
    Assignment,
    Cause,
    Condition,
    HeartbeatAck,
    JobDescriptor,
    RankEnd,
    RankReady,
    RankStart,
    Refusal,
    Rejoin,
    Rendezvous,
    Storing,
    ToAgent,
    Wanted,
    Welcome,
)
from volery_services.agent.core.effects import Discard, Effect, Launch, Prepare, Renew, Resume, Stop
from volery_services.agent.core.held_rank import (
    NOT_REACHED,
    STOPPED_EARLY,
    Held,
    Phase,
    gpus_for,
    has_luggage,
)
from volery_services.agent.core.prefetch import PATIENCE_S, Lines
from volery_services.agent.core.rendezvous import Musters
from volery_services.agent.core.reporter import Reporter
from volery_services.agent.core.session import Session

_QUIET_START_S = 0.05  # A rank that ends sooner needs one report, not two.
_GATHER_S = 0.005  # While there is work in line, ends are worth sending together.


class Agent:
    def __init__(
        self,
        identity: str,
        run: str,
        profile: Profile,
        devices: Sequence[str] = (),
        is_tenant: Callable[[JobDescriptor], bool] = lambda _: False,
    ) -> None:
        self.session = Session(identity, run, profile)
        self._reporter = Reporter()
        self._devices = devices
        self._is_tenant = is_tenant
        self._version = 0
        self._wanted: dict[str, Assignment] = {}
        self._briefs: dict[str, JobDescriptor] = {}
        self._musters = Musters()
        self._held: dict[str, Held] = {}
        self._lines = Lines()
        self._line_due_at = math.inf
        self._sprints: dict[str, list[Held]] = {}
        """Those that have not settled, by the key of their first task."""
        self._dying: set[str] = set()
        self._condition = Condition()
        self._effects: list[Effect] = []
        self._evicts = self._drains = False

    @property
    def next_deadline(self) -> float:
        """When to flush again if no input comes first."""
        own = min(self._report_due_at, self._musters.ask_at, self._line_due_at)
        return min(own, self.session.next_deadline)

    @property
    def _report_due_at(self) -> float:
        return self._reporter.due_at if self.session.epoch else math.inf

    @property
    def has_left(self) -> bool:
        """After `leave`: whether the scheduler has heard all that it should."""
        return not self._reporter.has_news and not (self._evicts and self._held)

    @property
    def is_evicting(self) -> bool:
        return self._evicts

    @property
    def is_idle(self) -> bool:
        return all(held.end for held in self._held.values())

    def adopt(
        self,
        assignment: Assignment,
        start: RankStart,
        started_at: float,
        pauses: bool,
        devices: tuple[str, ...],
        followers: Sequence[Assignment] = (),
    ) -> None:
        """Take over a rank from an earlier agent. Its lease runs on until we are welcomed."""
        held = self._held[assignment.key] = Held(
            assignment, started_at, pauses=pauses, devices=devices, start=start
        )
        if followers:
            self._begin_sprint(held, followers)

    def receive(self, message: ToAgent, now: float) -> None:
        epoch = self.session.epoch
        match message:
            case HeartbeatAck() if message.epoch == epoch:
                self.session.on_pulse(message.sent_at, now)
                self._effects += [Renew(*lease) for lease in self._leases(message.sent_at)]
            case Wanted() if message.epoch == epoch:
                self._on_wanted(message, now)
            case Wanted() if epoch:
                self._reporter.report_by(now)  # The scheduler will say if our epoch is wrong.
            case JobDescriptor():
                self._briefs[message.token] = message
            case Rendezvous():
                self._musters.add(message)
            case Welcome() if self.session.on_welcome(message):
                self._on_welcome(message, now)
            case Rejoin() if message.epoch == epoch:
                self.session.rejoin()
            case Refusal():
                self._effects += self.session.on_refusal(message, now)

    def departed(self, key: str) -> int | None:
        """The first of a rank's fellows that the scheduler has said has ended."""
        return assignment.departed if (assignment := self._wanted.get(key)) else None

    def on_prepared(self, key: str, ready: RankReady | None, now: float) -> None:
        """With `ready`, the rank is one of several, and starts only when they have mustered."""
        if held := self._held.get(key):
            held.phase, held.ready = Phase.PREPARED, ready
            if ready:
                self._reporter.tell_rank(held.news, now)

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

    def on_storing(self, key: str, storing: Storing, now: float) -> None:
        """The rank has exited. Past the limit it keeps its resources, so that no more pile up."""
        held = self._held.get(key)
        if held and held.storing != storing and (held.storing or self._has_room_to_wait(held)):
            held.storing = storing
            self._reporter.tell_rank(held.news, now)

    def may_wait(self, key: str) -> bool:
        """Whether the rank's results may go on waiting for room in the store."""
        held, wanted = self._held.get(key), self._wanted.get(key)
        if not held or self._evicts or (wanted and wanted.abandoned):
            return False
        return bool(held.storing) or self._has_room_to_wait(held)

    def _has_room_to_wait(self, held: Held) -> bool:
        waiting = (it.assignment.user for it in self._held.values() if it.storing and not it.end)
        return sum(user == held.assignment.user for user in waiting) < limits.WAITING_RANKS

    def on_ended(self, key: str, end: RankEnd, now: float) -> None:
        if key in self._sprints:  # It could not be launched.
            self.on_settled(key, 0, now)
        if held := self._held.get(key):
            held.end, held.took_s = end, held.took_s or held.age(now)
            can_wait = self._lines.has_waiting(held.assignment.job_token)
            self._reporter.tell_rank(held.news, now + _GATHER_S * can_wait)

    def on_settled(self, key: str, passed: int, now: float) -> None:
        """So many of the sprint are gone, and the next is an ordinary rank. No other will begin."""
        sprint = self._sprints.pop(key)
        self._lines.note_sprint(sprint[0].assignment.job_token, len(sprint), passed + 1)
        pace_s = min(sprint[0].age(now), PATIENCE_S) / (passed + 1)
        for place, held in enumerate(sprint):
            held.phase = Phase.LAUNCHED if place == passed else Phase.PASSED
            held.took_s = pace_s if place < passed else 0
            if self._held.get(key := held.assignment.key) is not held:
                self._effects.append(Discard(key))
            elif place == passed:
                held.since += pace_s * passed
                self._effects.append(Renew(key, held.lease_from(self.session.renewed_from)))
            elif place > passed:
                self.on_ended(key, NOT_REACHED, now)

    def on_gone(self, key: str, now: float) -> None:
        if key in self._dying:
            self._dying.remove(key)
            self._set_condition(now, clearing=bool(self._dying))

    def on_checkup(self, problem: str | None, overloaded: bool, now: float) -> None:
        self._set_condition(now, problem=problem, overloaded=overloaded)

    def on_cached(self, digests: tuple[str, ...], now: float) -> None:
        self._set_condition(now, cached=digests)

    def drain(self, now: float) -> None:
        """Take no more work, and hand back replicas, which would never finish."""
        self._drains = True
        self._set_condition(now, leaving=True)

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
        return [
            (key, held.lease_from(sent_at)) for key, held in self._held.items() if held.has_lease
        ]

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
        self._reporter.report_by(now + self.session.timing.heartbeat_s / 4)  # Or with any news.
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
        self._musters.keep_only(assignment.token for assignment in self._wanted.values())
        for key in [key for key in self._held if key not in self._wanted]:
            self._discard(key, now)
        self._lines.follow(self._wanted, self._held, now)

    def _discard(self, key: str, now: float) -> None:
        self._reporter.drop(key)
        if not (held := self._held.pop(key)).is_in_sprint:
            self._effects.append(Discard(key))
        if not held.has_exited:
            self._dying.add(key)
            self._set_condition(now, clearing=True)

    def _reconcile(self, now: float) -> None:
        # The scheduler has given away the resources of what is dying, but they are not free yet.
        may_start = self.session.is_live(now) and not self._dying
        for key, assignment in self._wanted.items():
            if key not in self._held and assignment.job_token not in self._lines:
                self._begin(assignment, may_start, now)
        self._serve_lines(may_start, now)
        lacks_muster = False
        for key, held in [it for it in self._held.items() if it[1].has_seat]:
            if held.is_stopping or held.is_in_sprint:
                continue
            is_evicted = self._evicts or (self._drains and self._is_replica(held))
            if is_evicted or (key in self._wanted and self._wanted[key].stop):
                held.is_stopping = True
                self._effects.append(Stop(key, Cause.EVICTED if is_evicted else Cause.STOPPED))
            elif held.phase is Phase.PREPARED and may_start:
                muster = self._musters.get(held.assignment.token)
                if held.ready and not muster:
                    lacks_muster = True
                else:
                    self._launch(held, muster)
        if self._musters.should_ask(lacks_muster, now, self.session.timing.heartbeat_s):
            self._reporter.ask_for_all(now)

    def _serve_lines(self, may_start: bool, now: float) -> None:
        def must_go(assignment: Assignment, patience_ends_at: float) -> bool:
            is_unwelcome = self._condition.leaving or assignment.stop or assignment.started
            return is_unwelcome or (may_start and now >= patience_ends_at)

        for assignment in self._lines.take_for_free_seats(self._held.values()) if may_start else ():
            self._begin(assignment, may_start, now)
        for assignment in self._lines.take_if(must_go):
            self._turn_down(assignment, self._reason_not_to_start(assignment, None), now)
        self._line_due_at = self._lines.next_deadline if may_start else math.inf

    def _turn_down(self, assignment: Assignment, end: RankEnd | None, now: float) -> None:
        self._held[assignment.key] = Held(assignment, now)
        self.on_ended(assignment.key, end or NOT_REACHED, now)

    def _is_replica(self, held: Held) -> bool:
        brief = self._briefs.get(held.assignment.job_token)
        return bool(brief and brief.spec.service)

    def _begin(self, assignment: Assignment, may_start: bool, now: float) -> None:
        brief = self._briefs.get(assignment.job_token)
        if end := self._reason_not_to_start(assignment, brief):
            self._turn_down(assignment, end, now)
        elif not may_start:
            return
        elif brief is None:
            self._reporter.ask_for_all(now + self.session.timing.heartbeat_s)
        elif brief.spec.is_gang or has_luggage(brief.spec, assignment) or self._is_tenant(brief):
            self._held[assignment.key] = Held(assignment, now, Phase.PREPARING, brief)
            self._effects.append(Prepare(assignment, brief))
        else:
            self._launch(Held(assignment, now, Phase.PREPARED, brief), None)

    def _launch(self, held: Held, muster: Rendezvous | None) -> None:
        """Unless its GPUs are still taken, by a rank that holds them for its fellows."""
        assignment, brief = held.assignment, held.brief
        assert brief
        if count := gpus_for(brief.spec, assignment.rank, muster):
            if len(free := self._free_devices()) < count:
                return
            held.devices = free[:count]
        self._held[assignment.key], held.phase = held, Phase.LAUNCHED
        lease_until = held.lease_from(self.session.renewed_from)
        followers = self._followers_of(assignment, brief)
        self._effects.append(
            Launch(assignment, brief, lease_until, held.devices, muster, followers)
        )
        # Even a rank that never pauses starts on a lease, in case its launch is held up.
        held.pauses = brief.spec.pauses_when_cut_off
        if followers:
            self._begin_sprint(held, followers)
        elif not held.pauses:
            self._effects.append(Renew(assignment.key, math.inf))

    def _followers_of(self, lead: Assignment, brief: JobDescriptor) -> tuple[Assignment, ...]:
        def may_sprint(it: Assignment) -> bool:
            return not (it.stop or it.started or it.checkpoint or it.inherits)

        if not self._lines.has_waiting(lead.job_token) or has_luggage(brief.spec, lead):
            return ()
        if brief.spec.stdin or brief.spec.results:  # The agent has work to do for each such task.
            return ()
        return tuple(self._lines.take_followers(lead.job_token, may_sprint))

    def _begin_sprint(self, lead: Held, followers: Sequence[Assignment]) -> None:
        lead.phase, lead.start = Phase.SPRINTING, None
        others = [Held(it, lead.since, Phase.FOLLOWING, pauses=lead.pauses) for it in followers]
        self._held |= {held.assignment.key: held for held in others}
        self._sprints[lead.assignment.key] = [lead, *others]

    def _free_devices(self) -> tuple[str, ...]:
        taken = {
            device for held in self._held.values() if not held.has_exited for device in held.devices
        }
        return tuple(device for device in self._devices if device not in taken)

    def _reason_not_to_start(
        self, assignment: Assignment, brief: JobDescriptor | None
    ) -> RankEnd | None:
        if assignment.started:
            return RankEnd(cause=Cause.LOST, detail="its agent came back without the task")
        if assignment.stop:
            return STOPPED_EARLY
        if self._condition.leaving:
            return RankEnd(cause=Cause.RETURNED, detail="its agent is stopping")
        if brief and brief.spec.gpus and self._gpus_owed(assignment, brief) > len(self._devices):
            return RankEnd(cause=Cause.RETURNED, detail="its agent came back with fewer GPUs")
        return None

    def _gpus_owed(self, assignment: Assignment, brief: JobDescriptor) -> int:
        """To all the ranks that the attempt has here."""
        return sum(brief.spec.gpus for it in self._wanted.values() if it.token == assignment.token)

    def _set_condition(self, now: float, **changes: object) -> None:
        if (condition := self._condition.model_copy(update=changes)) != self._condition:
            self._condition = condition
            self._reporter.tell_condition(condition, now)

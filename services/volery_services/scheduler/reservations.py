"""Keeps nodes for the tasks that do not fit, so that later ones cannot starve them.

A claim is the choice of nodes that a job waits for. It lasts from pass to pass, or the job would
chase whichever nodes looked emptiest and get none. A hold is what a claim means in one pass: when
its nodes will be free, and what others may have of them meanwhile.
"""

from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from volery.topology.selection import Selection
from volery_services.scheduler import resources
from volery_services.scheduler.finder import Finder
from volery_services.scheduler.fit import Fit, Kept, Plan
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.order import PATIENCE, PATIENCE_S, Order
from volery_services.scheduler.rooms import Basis, Rooms, Timeline

_HOLDS_PER_PASS = 8
_CLAIMS_KEPT = 256
_FIRST_REVIEW_S = 10.0
_HOSTS_COMPARED = 16


@dataclass(frozen=True)
class Claim:
    selection: Selection
    nodes: Counter[str]
    made_at: float
    reviews: int = 0
    """Each looks at twice as many hosts and stands twice as long, so one will stand long enough."""
    best_in: int | None = None
    """The topology's version, if a search chose these hosts while they were free."""
    patient_since: float | None = None
    """In turnovers."""


@dataclass(frozen=True)
class Hold:
    job: int
    kept: dict[str, Kept]
    until: float
    basis: Basis
    leeway_s: float
    """How far past `until` the time limit of a task may reach that should end in time."""
    trusts_guesses: bool
    """Whether a task with no time limit may pass if it should end in time."""


class Reservations:
    """For one pass. Holds are worked out only once a later task could take what they keep."""

    def __init__(
        self, ledger: Ledger, finder: Finder, order: Order, claims: dict[int, Claim]
    ) -> None:
        self.holds: list[Hold] = []
        self._state = ledger.state
        self._policy = ledger.rules.policy
        self._now = ledger.now
        self._finder = finder
        self._order = order
        self._claims = claims
        self._blocked: list[tuple[Job, int, Selection | None]] = []
        self._tries_left = _HOLDS_PER_PASS

    @property
    def is_behindhand(self) -> bool:
        return bool(self._blocked)

    @property
    def leave_nothing(self) -> bool:
        """Whether no later task could be placed, whatever it is like."""
        if self._policy.backfill or not self.holds:
            return False
        return sum(len(hold.kept) for hold in self.holds) >= len(self._state.open)

    def block(self, job: Job, task: int, taken: Selection | None = None) -> None:
        if self._tries_left:
            self._tries_left -= 1
            self._blocked.append((job, task, taken))

    def catch_up(self) -> None:
        blocked, self._blocked = self._blocked, []
        for job, task, taken in blocked:
            kept = {name: Kept(hold.job) for hold in self.holds for name in hold.kept}
            if len(kept) == len(self._state.nodes):
                self._tries_left = 0
                return
            fit = self._finder.fit_for(job, task, kept)
            if claim := self._claim(fit, taken):
                self.holds.append(self._hold(fit, claim))
            elif not self.holds:  # It waits for nothing, so it must not use up another's chance.
                self._tries_left += 1

    def kept_from(self, job: Job) -> Mapping[str, Kept]:
        barriers = []
        for hold in self.holds:
            if hold.job == job.id:
                break
            if not self._may_pass(job, hold):
                barriers.append(hold.kept)
        return barriers[0] if len(barriers) == 1 else ChainMap(*barriers) if barriers else {}

    def claimed_plan(self, job: Job, kept: Mapping[str, Kept]) -> Plan | None:
        """Spares a second search for the hosts that one has chosen already."""
        if (claim := self._claims.get(job.id)) and self._is_still_best(claim):
            fit = Fit(self._state, job, kept)
            return fit.plan(claim.selection, fit.now)
        return None

    def note(self, job: Job, plan: Plan) -> None:
        """Call for each task that is placed."""
        self._claims.pop(job.id, None)
        if self.holds and (kept := self.kept_from(job)):
            for name in filter(kept.__contains__, plan.nodes):
                resources.add(kept[name].spare, job.asked, -1)

    def _may_pass(self, job: Job, hold: Hold) -> bool:
        if not self._policy.backfill or job.spec.service:
            return False
        left_s, guess_s = (
            hold.until - self._now,
            self._state.usage_of(job.user).expected_s(job.limit_s),
        )
        should_end_in_time = guess_s is not None and guess_s <= left_s
        if job.limit_s is None:
            return should_end_in_time and hold.trusts_guesses
        return job.limit_s <= left_s + (hold.leeway_s if should_end_in_time else 0)

    def _claim(self, fit: Fit, taken: Selection | None) -> Claim | None:
        job, old = fit.job, self._claims.pop(fit.job.id, None)
        is_due = old and self._now >= old.made_at + _FIRST_REVIEW_S * 2**old.reviews
        claim = old if old and self._is_worth_keeping(old, fit) else None
        if taken and not (claim and self._is_still_best(claim)):
            version = self._finder.searches.topology.version
            claim = self._claim_on(taken, fit, 0, version) or claim
        elif is_due or not claim:
            claim = self._choose(fit, old.reviews + 1 if old and is_due else 0) or claim
        if claim is None:
            return None
        since = old.patient_since if old else None
        if since is None and self._order.has_been_patient(job):
            since = self._state.head.turnovers
        if len(self._claims) >= _CLAIMS_KEPT:
            del self._claims[next(iter(self._claims))]
        self._claims[job.id] = (
            claim if claim.patient_since == since else replace(claim, patient_since=since)
        )
        return self._claims[job.id]

    def _choose(self, fit: Fit, reviews: int) -> Claim | None:
        """The hosts that will be free soonest. If those are too far apart, the closest of all."""
        loads = self._state.loads
        usable = list(filter(fit.once_drained, self._state.nodes.values()))
        usable.sort(key=lambda node: loads[node.name].fullness)
        if not (enough := fit.enough(usable, fit.once_drained)):
            return None
        compared = usable[: 2 * len(enough) + (_HOSTS_COMPARED << reviews)]
        timeline = Timeline(self._state, {node.profile.host for node in compared}, self._now)
        soonest = self._finder.first_freed(fit, "soonest", compared, timeline.rooms, timeline)
        if soonest and (plan := fit.plan(soonest, fit.given(timeline.rooms))):
            return Claim(soonest, Counter(plan.nodes), self._now, reviews)
        selection = soonest or self._finder.choose(fit, "any", usable, fit.once_drained)
        return self._claim_on(selection, fit, reviews) if selection else None

    def _claim_on(
        self, selection: Selection, fit: Fit, reviews: int, best_in: int | None = None
    ) -> Claim | None:
        plan = fit.plan(selection, fit.once_drained)
        return Claim(selection, Counter(plan.nodes), self._now, reviews, best_in) if plan else None

    def _is_still_best(self, claim: Claim) -> bool:
        return claim.best_in == self._finder.searches.topology.version

    def _is_worth_keeping(self, claim: Claim, fit: Fit) -> bool:
        """Not if its nodes have left, nor if they are free and have turned out too far apart."""
        fell_short = self._finder.searches.last_shortfall((fit.job.needs, "now"))
        if fell_short and fit.plan(claim.selection, fit.now):
            return False
        nodes = self._state.nodes
        return all(n in nodes and fit.once_drained(nodes[n]) >= k for n, k in claim.nodes.items())

    def _hold(self, fit: Fit, claim: Claim) -> Hold:
        state, job = self._state, fit.job
        timeline = Timeline(state, claim.selection.ranks_on, self._now)
        slots = fit.given(timeline.rooms)
        for name, ranks in claim.nodes.items():
            while slots(state.nodes[name]) < ranks and next(timeline, None):
                pass
        timeline.settle()
        # Guesses may be wrong again and again, so a job that has waited on and on takes none.
        waited_s = self._now - job.queued.at
        since = state.head.turnovers if claim.patient_since is None else claim.patient_since
        is_open = self._policy.short and waited_s < PATIENCE_S
        is_sure = timeline.basis is Basis.LIMITS
        trusts_guesses = is_open and not is_sure and state.head.turnovers - since < PATIENCE
        leeway_s = waited_s if is_open and state.head.turnovers - since < 1 else 0
        rooms = timeline.rooms if is_sure or trusts_guesses else Rooms(state)
        kept = self._kept(fit, claim, rooms)
        return Hold(job.id, kept, timeline.at, timeline.basis, leeway_s, trusts_guesses)

    def _kept(self, fit: Fit, claim: Claim, rooms: Rooms) -> dict[str, Kept]:
        """`rooms` is what can be counted on when the job is due to start."""
        state, job = self._state, fit.job
        if not self._policy.backfill:
            return {name: Kept(job.id) for name, n in state.open.items() if fit.once_drained(n)}
        if job.spec.exclusive:
            return {n: Kept(job.id) for host in claim.selection.ranks_on for n in state.hosts[host]}
        for name, ranks in claim.nodes.items():
            rooms.charge(job, name, ranks)
        return {name: Kept(job.id, dict(rooms.free(name))) for name in claim.nodes}

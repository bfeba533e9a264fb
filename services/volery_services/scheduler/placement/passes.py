"""One pass over the queue: each task in turn gets a plan, or keeps nodes from those behind it.

A pass only proposes, so a dry run uses the same code.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from volery.topology.selection import Selection
from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.placement.fit import Fit, Kept, Plan
from volery_services.scheduler.placement.free_resources import Basis
from volery_services.scheduler.placement.holds import Hold
from volery_services.scheduler.placement.order import Order
from volery_services.scheduler.placement.reservations import Claims
from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger

_MOST_HOLDS = 8


class Pass:
    def __init__(self, ledger: Ledger, finder: Finder, claims: Claims, order: Order) -> None:
        self.finder = finder
        self.order = order
        self._ledger = ledger
        self._state = ledger.state
        self._backfills = ledger.rules.policy.backfill
        self._claims = claims
        self._holds: list[Hold] = []
        self._blocked: list[tuple[Job, int, Selection | None]] = []
        """Their holds are worked out only once a later task could take what they would keep."""
        self._holds_left = _MOST_HOLDS
        self._held: set[str] = set()
        self._shut: set[str] = set()
        self._misses = 0
        self._turns_begun: dict[str, str] = {}
        """For each node that takes one user at a time and was empty, the user who has got it."""

    @property
    def has_room(self) -> bool:
        """Whether any further task could be placed, whatever it is like."""
        return not self._state.open.keys() <= self._shut

    def propose(self, job: Job, task: int) -> Plan | None:
        outcome = None
        if self._is_worth_a_look(job):
            fit = self.fit_for(job, task)
            outcome = self._claims.plan_for(fit) or self.finder.find(fit, task)
        if isinstance(outcome, Plan):
            return outcome
        self._misses += 1
        self.block(job, task, outcome)
        return None

    def propose_alike(self, job: Job) -> Iterator[Plan]:
        """For the fresh tasks that follow one of the job's, each to be placed before the next."""
        if job.goes_anywhere and not (job.spec.service or job.spec.move_when_overloaded):
            fit = Fit(self._state, job, self.kept_from(job))
            while node := self.finder.preference.best(fit):
                yield Plan([node.name])

    def is_futile(self, job: Job) -> bool:
        """Whether its turn is known to bring neither a plan nor a hold."""
        return not self._holds_left and self.finder.preference.has_no_candidates(job)

    def block(self, job: Job, task: int, taken: Selection | None = None) -> None:
        if self._holds_left and self.finder.could_fit(job):
            self._holds_left -= 1
            self._blocked.append((job, task, taken))

    def keep(self, job: Job, nodes: Iterable[str]) -> None:
        """Whole nodes that are being cleared for the job, or the evicted would come back."""
        self._catch_up()
        kept = {name: Kept(job.id, user=job.user) for name in nodes}
        self._add(Hold(job.id, kept, self._ledger.now, Basis.LIMITS, 0, False))

    def note_placed(self, job: Job, plan: Plan) -> None:
        self._claims.drop(job)
        for name in plan.nodes:
            is_unclaimed = sharing.is_serial(self._state.nodes[name]) and name not in self._held
            if is_unclaimed and len(self._state.loads[name].ranks) == plan.nodes.count(name):
                self._turns_begun[name] = job.user
        if not self._held.isdisjoint(plan.nodes):
            kept = self.kept_from(job)
            for name in filter(kept.__contains__, plan.nodes):
                resources.add(kept[name].spare, job.asked, -1)

    def fit_for(self, job: Job, task: int) -> Fit:
        """With all that the tasks before it keep."""
        self._catch_up()
        return self.finder.fit_for(job, task, self.kept_from(job))

    def hold_of(self, job: Job) -> Hold | None:
        self._catch_up()
        return next((hold for hold in self._holds if hold.job == job.id), None)

    def kept_from(self, job: Job) -> Mapping[str, Kept]:
        barriers: dict[str, Kept] = {}
        expected_s = self._state.usage_of(job.user).expected_s(job.limit_s)
        for hold in self._holds:
            if hold.job == job.id:
                break
            if not (self._backfills and hold.lets_pass(job, expected_s, self._ledger.now)):
                barriers |= hold.kept  # Holds overlap only where a later one is stricter.
        for name in barriers.keys() & self._turns_begun.keys():
            # A user whose turn begins may fill the node. Otherwise two users who wait would
            # alternate after each task, and leave all its other CPUs idle.
            if barriers[name].user != job.user == self._turns_begun[name]:
                del barriers[name]
        return barriers

    def _add(self, hold: Hold) -> None:
        self._holds.append(hold)
        self._held.update(hold.kept)

    def _is_worth_a_look(self, job: Job) -> bool:
        """Cheap tests that spare a walk over the nodes, or the working out of holds."""
        if self._misses > _MOST_HOLDS and not resources.ranks_within(self._roomiest, job.asked):
            return False
        if not self.finder.could_fit(job):
            return False
        fit = Fit(self._state, job)
        return not self._blocked or fit.enough(self._state.open_for(job), fit.now) is not None

    @cached_property
    def _roomiest(self) -> resources.Amounts:
        """The most of each kind that any node has free. During a pass it can only fall."""
        most: dict[str, int] = {}
        for name in self._state.open:
            for kind, amount in self._state.loads[name].free.items():
                most[kind] = max(most.get(kind, 0), amount)
        return most

    def _catch_up(self) -> None:
        blocked, self._blocked = self._blocked, []
        for job, task, taken in blocked:
            kept = {name: Kept(hold.job) for hold in self._holds for name in hold.kept}
            if len(kept) == len(self._state.nodes):
                self._holds_left = 0
                return
            fit = self.finder.fit_for(job, task, kept)
            if claim := self._claims.renew(fit, taken, self.order.has_been_patient(job)):
                self._add(hold := Hold.of(self._ledger, fit, claim))
                self._shut.update(() if self._backfills else hold.kept.keys() - self._turns_begun)
            elif not self._holds:  # It waits for nothing, so it must not use up another's chance.
                self._holds_left += 1

"""One pass over the queue: each task in turn gets a plan, or keeps nodes from those behind it.

A pass only proposes, so a dry run uses the same code.
"""

from collections import ChainMap
from collections.abc import Mapping

from volery.topology.selection import Selection
from volery_services.scheduler import resources
from volery_services.scheduler.claims import Claims
from volery_services.scheduler.finder import Finder
from volery_services.scheduler.fit import Fit, Kept, Plan
from volery_services.scheduler.holds import Hold
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.order import Order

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

    @property
    def has_room(self) -> bool:
        """Whether any further task could be placed, whatever it is like."""
        shut = 0 if self._backfills else sum(len(hold.kept) for hold in self._holds)
        return len(self._state.open) > shut

    def propose(self, job: Job, task: int) -> Plan | None:
        if not self.finder.could_fit(job):
            return None
        outcome = None
        if not self._blocked or self._fits_unhindered(job):
            fit = self.fit_for(job, task)
            outcome = self._claims.plan_for(fit) or self.finder.find(fit, task)
        if isinstance(outcome, Plan):
            return outcome
        self.block(job, task, outcome)
        return None

    def block(self, job: Job, task: int, taken: Selection | None = None) -> None:
        if self._holds_left:
            self._holds_left -= 1
            self._blocked.append((job, task, taken))

    def note_placed(self, job: Job, plan: Plan) -> None:
        self._claims.drop(job)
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
        barriers = []
        for hold in self._holds:
            if hold.job == job.id:
                break
            expected_s = self._state.usage_of(job.user).expected_s(job.limit_s)
            if not (self._backfills and hold.lets_pass(job, expected_s, self._ledger.now)):
                barriers.append(hold.kept)
        return ChainMap(*barriers) if len(barriers) > 1 else next(iter(barriers), {})

    def _fits_unhindered(self, job: Job) -> bool:
        fit = Fit(self._state, job)
        return fit.enough(self._state.open_for(job), fit.now) is not None

    def _catch_up(self) -> None:
        blocked, self._blocked = self._blocked, []
        for job, task, taken in blocked:
            kept = {name: Kept(hold.job) for hold in self._holds for name in hold.kept}
            if len(kept) == len(self._state.nodes):
                self._holds_left = 0
                return
            fit = self.finder.fit_for(job, task, kept)
            if claim := self._claims.renew(fit, taken, self.order.has_been_patient(job)):
                self._holds.append(Hold.of(self._ledger, fit, claim))
            elif not self._holds:  # It waits for nothing, so it must not use up another's chance.
                self._holds_left += 1

"""A pass over the queue: in the policy's order, each task is placed or keeps nodes from others."""

import heapq
from collections.abc import Iterable, Set

from volery_services.scheduler import facts
from volery_services.scheduler.finder import Finder
from volery_services.scheduler.fit import Fit, Plan
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.order import Order, Standing
from volery_services.scheduler.preemption import Preemption
from volery_services.scheduler.queue import Queue, Turn
from volery_services.scheduler.reservations import Claim, Reservations
from volery_services.scheduler.searches import Searches

_PLACEMENTS_PER_PASS = 2_000
_PREEMPT_EVERY_S = 1.0
_PREEMPT_FOR_JOBS = 100


class Pass:
    """It only proposes, so a dry run can use it too."""

    def __init__(
        self, ledger: Ledger, finder: Finder, order: Order, claims: dict[int, Claim]
    ) -> None:
        self.finder = finder
        self.order = order
        self.reservations = Reservations(ledger, finder, order, claims)
        self._state = ledger.state

    def propose(self, job: Job, task: int) -> Plan | None:
        reservations = self.reservations
        if not self.finder.could_fit(job):
            return None
        if reservations.is_behindhand:
            unhindered = Fit(self._state, job)
            if not unhindered.enough(self._state.open_for(job), unhindered.now):
                reservations.block(job, task)
                return None
            reservations.catch_up()
        kept = reservations.kept_from(job)
        outcome = reservations.claimed_plan(job, kept) or self.finder.find(job, task, kept)
        if isinstance(outcome, Plan):
            return outcome
        reservations.block(job, task, outcome)
        return None

    def fit_for(self, job: Job, task: int) -> Fit:
        """With all that the tasks before it keep."""
        self.reservations.catch_up()
        return self.finder.fit_for(job, task, self.reservations.kept_from(job))


class Placement:
    def __init__(self, ledger: Ledger) -> None:
        self.searches = Searches()
        self.queue = Queue(ledger.state, ledger.rules.policy)
        self._ledger = ledger
        self._state = ledger.state
        self._finder = Finder(ledger, self.searches)
        self._claims: dict[int, Claim] = {}
        self._indulged = 0
        self._preempt_at = 0.0
        self.latest = Pass(ledger, self._finder, self._order(()), self._claims)
        ledger.observers += [self.queue.observe, self._finder.observe, self._observe]

    def run(self) -> bool:
        """Make one pass, and say whether it stopped short of the end."""
        state, now = self._state, self._ledger.now
        may_preempt = (
            bool(state.preemptible)
            and self._ledger.rules.policy.preempt
            and now >= self._preempt_at
        )
        if state.head.unaccounted or not (state.open or may_preempt):
            return False
        if may_preempt:
            self._preempt_at = now + _PREEMPT_EVERY_S
        turns = self.queue.heads(now)
        order = self._order(turn.job for turn in turns)
        self.latest = Pass(self._ledger, self._finder, order, self._claims)
        line = [(order.standing(turn.job), _reruns_first(turn), turn) for turn in turns]
        heapq.heapify(line)
        placed = 0
        while line and (may_preempt or (state.open and not self.latest.reservations.leave_nothing)):
            if placed >= _PLACEMENTS_PER_PASS:
                return True
            standing, _, turn = heapq.heappop(line)
            # What has been placed meanwhile may have lowered its standing, or used up its job.
            is_current = not placed or (
                self.queue.head(turn.lane) == turn and order.standing(turn.job) <= standing
            )
            if is_current and not self._serve(turn, standing):
                may_preempt = may_preempt and not self._preempt_for(turn)
                continue
            placed += is_current
            if following := self.queue.head(turn.lane):
                heapq.heappush(
                    line, (order.standing(following.job), _reruns_first(following), following)
                )
        return False

    def dry_pass(self, waiting: Iterable[Job]) -> Pass:
        """One that leaves no trace, and makes its searches at once."""
        finder = Finder(self._ledger, Searches(self.searches.topology, all_inline=True))
        return Pass(self._ledger, finder, self._order(waiting), dict(self._claims))

    def has_room(self, job: Job, barred: Set[str]) -> bool:
        return any(map(Fit(self._state, job, barred=barred).now, self._state.open.values()))

    def _order(self, waiting: Iterable[Job]) -> Order:
        return Order(self._state, self._ledger.rules, self._ledger.now, waiting, self._indulged)

    def _observe(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.Submitted):
            self._preempt_at = 0

    def _serve(self, turn: Turn, standing: Standing) -> bool:
        job, ledger = turn.job, self._ledger
        if not (plan := self.latest.propose(job, turn.task)):
            return False
        fixed_s = None if job.spec.grace is None else job.spec.grace.total_seconds()
        ledger.record(
            facts.Placed(
                job=job.id,
                task=turn.task,
                token=ledger.new_token(),
                nodes=plan.nodes,
                grace=ledger.rules.timing.grace(fixed_s),
                diameter_us=plan.diameter_us,
                measured_at=plan.measured_at,
            )
        )
        self.latest.reservations.note(job, plan)
        self.latest.order.recount(job, standing)
        self._indulged = self.latest.order.indulged
        return True

    def _preempt_for(self, turn: Turn) -> bool:
        if not self._finder.could_fit(turn.job) or not self._state.can_be_preempted_for(turn.job):
            return False
        tasks = sum(job.startable for job in self.queue.jobs_in(turn.lane, _PREEMPT_FOR_JOBS))
        preemption = Preemption(self._ledger, self.latest.fit_for(turn.job, turn.task))
        if is_coming := preemption.make_room(self._finder, tasks):
            self._claims.pop(turn.job.id, None)  # Other nodes may be free sooner now.
        return is_coming


def _reruns_first(turn: Turn) -> tuple[bool, int]:
    """It also tells apart the turns of one job, which stand alike."""
    return turn.task not in turn.job.setbacks, turn.task

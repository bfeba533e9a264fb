"""Takes the waiting tasks in the policy's order, and places them or makes room for them."""

import itertools
from collections.abc import Hashable, Iterable, Set

from volery_services.scheduler.lifecycle import attempts
from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.placement.fit import Fit, Plan
from volery_services.scheduler.placement.order import Order
from volery_services.scheduler.placement.passes import Pass
from volery_services.scheduler.placement.preemption import Preemption
from volery_services.scheduler.placement.queue import Queue, Turn
from volery_services.scheduler.placement.queue_iterator import Procession
from volery_services.scheduler.placement.reservations import Claims
from volery_services.scheduler.placement.searches import Searches
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Blame, Fault, Job
from volery_services.scheduler.state.ledger import Ledger

_PLACEMENTS_PER_PASS = 2_000
_OPEN_NODES_PER_EXTRA, _MOST_EXTRAS = 64, 31
"""Tasks that follow one of their job without a new look at the order: too few to tilt a share."""
_RECONSIDER_S = 1.0
"""How often to look for victims, and to make a pass when only the time has changed."""
_PREEMPT_FOR_JOBS = 100


class Placement:
    def __init__(self, ledger: Ledger) -> None:
        self.searches = Searches()
        self.queue = Queue(ledger.state, ledger.rules.policy)
        self._ledger = ledger
        self._state = ledger.state
        self._finder = Finder(ledger, self.searches)
        self._claims = Claims(ledger, self._finder)
        self._limits_version = ledger.state.head.directory.version
        self._preempt_at = 0.0
        self._clearing: dict[Hashable, set[str]] = {}
        """For the lane that preempts, the nodes where room is on its way."""
        self._rests_until = 0.0
        self._rests_on: object = None
        order = Order(ledger.state, ledger.rules, ledger.now, waiting=(), indulged=0)
        self.latest = Pass(ledger, self._finder, self._claims, order)
        ledger.observers += [self.queue.observe, self._finder.observe, self._observe]

    def run(self) -> bool:
        """Make one pass, and say whether it stopped short of the end."""
        state, now = self._state, self._ledger.now
        if self._limits_version != state.head.directory.version:
            self._limits_version = state.head.directory.version
            self.queue.heed_new_limits()
        may_preempt = self._is_time_to_preempt()
        if state.head.unaccounted or not (may_preempt or (state.open and self._has_news())):
            return False
        turns = self.queue.heads(now)
        order = self._order(turn.job for turn in turns)
        self.latest = Pass(self._ledger, self._finder, self._claims, order)
        self._rests_until = now + _RECONSIDER_S
        has_more = self._work_through(turns, may_preempt)
        self._rests_on = (self.searches.topology, self.searches.finished)
        return has_more

    def turns(self) -> list[Turn]:
        """The first task of each lane, in the order in which they would get room."""
        if self._state.head.unaccounted:
            return []
        turns = self.queue.heads(self._ledger.now)
        order = self._order(turn.job for turn in turns)
        return [place.turn for place in Procession(self.queue, order, turns, lambda _: False)]

    def dry_pass(self, waiting: Iterable[Job]) -> Pass:
        """One that leaves no trace, and makes its searches at once."""
        finder = self._finder.dry()
        claims = Claims(self._ledger, finder, known=self._claims)
        return Pass(self._ledger, finder, claims, self._order(waiting))

    def has_room(self, job: Job, barred: Set[str]) -> bool:
        return any(map(Fit(self._state, job, barred=barred).now, self._state.open.values()))

    def _has_news(self) -> bool:
        now, searched = self._ledger.now, (self.searches.topology, self.searches.finished)
        return (
            now >= self._rests_until or self.queue.has_come_due(now) or searched != self._rests_on
        )

    def _work_through(self, turns: list[Turn], may_preempt: bool) -> bool:
        def is_futile(job: Job) -> bool:
            return not may_preempt and latest.is_futile(job)

        latest, placed = self.latest, 0
        for place in (procession := Procession(self.queue, latest.order, turns, is_futile)):
            if placed >= _PLACEMENTS_PER_PASS or not (may_preempt or latest.has_room):
                break
            if count := self._serve(turn := place.turn):
                placed += count
                procession.note_served(place)
            else:
                may_preempt = may_preempt and not self._preempt_for(turn)
                if nodes := self._clearing.get(turn.lane):
                    latest.keep(turn.job, nodes)
        return placed >= _PLACEMENTS_PER_PASS

    def _serve(self, turn: Turn) -> int:
        """Place its task, and where room abounds some more of its job's. Says how many."""
        job, task, _ = turn
        if not (plan := self.latest.propose(job, task)):
            return 0
        self._commit(job, task, plan)
        more = min(len(self._state.open) // _OPEN_NODES_PER_EXTRA, _MOST_EXTRAS, job.startable)
        if more <= 0 or job.setbacks or self.queue.allowances.caps_of(job.user):
            return 1
        placed = 1
        for plan in itertools.islice(self.latest.propose_alike(job), more):
            self._commit(job, job.indices[job.cursor], plan)
            placed += 1
        return placed

    def _order(self, waiting: Iterable[Job]) -> Order:
        ledger = self._ledger
        return Order(ledger.state, ledger.rules, ledger.now, waiting, self.latest.order.indulged)

    def _commit(self, job: Job, task: int, plan: Plan) -> None:
        ledger = self._ledger
        ledger.record(
            facts.Placed(
                job=job.id,
                task=task,
                token=ledger.new_token(),
                nodes=plan.nodes,
                grace=ledger.rules.timing.grace(job.fixed_grace_s),
                diameter_us=plan.diameter_us,
                measured_at=plan.measured_at,
            )
        )
        self.latest.note_placed(job, plan)

    def _observe(self, fact: facts.Fact) -> None:
        self._rests_until = 0
        if isinstance(fact, facts.Submitted) and self._state.has_victims_for(fact.spec.priority):
            self._preempt_at = 0

    def _is_time_to_preempt(self) -> bool:
        if self._ledger.now < self._preempt_at:
            return False
        self._preempt_at, self._clearing = self._ledger.now + _RECONSIDER_S, {}
        return self._ledger.rules.policy.preempt and bool(self._state.preemptible)

    def _preempt_for(self, turn: Turn) -> bool:
        job = turn.job
        if not (self._state.has_victims_for(job.spec.priority) and self._finder.could_fit(job)):
            return False
        tasks = sum(alike.startable for alike in self.queue.jobs_in(turn.lane, _PREEMPT_FOR_JOBS))
        tasks = min(tasks, self.queue.allowances.tasks_left(job) or tasks)
        chosen = Preemption(self._state, self._finder, self.latest.fit_for(job, turn.task), tasks)
        for victim in chosen.victims.values():
            attempts.stop(self._ledger, victim, Blame(Fault.EVICTION, f"preempted by job {job.id}"))
        self._clearing = {turn.lane: chosen.nodes}
        return bool(chosen.nodes)

"""Places waiting tasks, oldest job first.

A task that does not fit is passed over. The first such task that could ever fit keeps a set of
nodes from all later ones, so that a stream of small jobs cannot starve a wide one.
"""

import bisect
import heapq
from collections import Counter
from collections.abc import Hashable, Set
from dataclasses import dataclass
from datetime import timedelta

from volery.topology.selection import Demand, Offer, Selection
from volery_services.scheduler import facts
from volery_services.scheduler.fit import Fit, Plan
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.nodes import Node
from volery_services.scheduler.queue import Queue, needs_of
from volery_services.scheduler.searches import Searches

_PLACEMENTS_PER_PASS = 2_000
_WAIT_FOR_ANOTHER_NODE_S = 30.0


@dataclass(frozen=True)
class _Reservation:
    job: int
    nodes: frozenset[str]
    selection: Selection
    best_in: int | None = None
    """The topology's version, if a search chose these hosts while they were free."""


class Placement:
    def __init__(self, ledger: Ledger) -> None:
        self.searches = Searches()
        self._ledger = ledger
        self._state = ledger.state
        self._queue = Queue(ledger.state)
        self._reservation: _Reservation | None = None
        self._explained: dict[Hashable, str] = {}
        ledger.observers.append(self._queue.observe)

    def run(self) -> bool:
        """Make one pass over the queue, and say whether it stopped short of the end."""
        self._explained.clear()
        heads = self._queue.heads(self._ledger.now)
        reserved: Set[str] = frozenset()
        placed = 0
        while heads and self._state.open and not self._state.head.unaccounted:
            if placed >= _PLACEMENTS_PER_PASS:
                return True
            ticket, lane = heapq.heappop(heads)
            job, task = self._state.jobs[ticket.job], self._queue.task_of(ticket)
            assert task is not None
            outcome = self._propose(job, task, reserved)
            if isinstance(outcome, Plan):
                self._commit(job, task, outcome)
                placed += 1
                if following := self._queue.head(lane):
                    heapq.heappush(heads, (following, lane))
            elif heads and not reserved:
                reserved = self._reserve(job, task, outcome)
        return False

    def has_room(self, job: Job, barred: Set[str]) -> bool:
        return any(map(Fit(self._state, job, barred).now, self._state.open.values()))

    def explain(self, job: Job) -> str:
        """Why a task of this job that is ready to run has not been placed."""
        if (needs := needs_of(job)) not in self._explained:
            self._explained[needs] = self._explain(job)
        shortfall = self.searches.last_shortfall((needs, "now"))
        return shortfall.reason if shortfall else self._explained[needs]

    def _propose(self, job: Job, task: int, reserved: Set[str]) -> Plan | Selection | None:
        """A plan, or else hosts that were chosen for the task but have been taken since."""
        if shunned := self._shunned(job, task):
            outcome = self._find(Fit(self._state, job, reserved | shunned), "elsewhere")
            if outcome or self._insists_on_another_node(job, task):
                return outcome
        return self._find(Fit(self._state, job, reserved), "now")

    def _find(self, fit: Fit, purpose: str) -> Plan | Selection | None:
        job, nodes = fit.job, self._state.open.values()
        if job.spec.rank_count == 1 and not job.spec.exclusive and job.spec.near is None:
            return next((Plan([node.name]) for node in nodes if fit.now(node)), None)
        held = self._held_for(job)
        if held and self._is_still_best(held) and (plan := fit.plan(held.selection, fit.now)):
            return plan
        selection = self._choose(fit, purpose, fit.offers(nodes, fit.now))
        return selection and (fit.plan(selection, fit.now) or selection)

    def _choose(self, fit: Fit, purpose: str, offers: list[Offer]) -> Selection | None:
        key = (needs_of(fit.job), purpose)
        if not (result := self.searches.take(key)) and fit.suffice(offers):
            self.searches.begin(key, offers, self._demand(fit.job), self._ledger.now)
            result = self.searches.take(key)
        return result if isinstance(result, Selection) else None

    def _commit(self, job: Job, task: int, plan: Plan) -> None:
        if self._held_for(job):
            self._reservation = None
        fixed_s = None if job.spec.grace is None else job.spec.grace.total_seconds()
        self._ledger.record(
            facts.Placed(
                job=job.id,
                task=task,
                token=self._ledger.new_token(),
                nodes=plan.nodes,
                grace=self._ledger.rules.timing.grace(fixed_s),
                diameter_us=plan.diameter_us,
                measured_at=plan.measured_at,
            )
        )

    def _held_for(self, job: Job) -> _Reservation | None:
        return self._reservation if self._reservation and self._reservation.job == job.id else None

    def _is_still_best(self, held: _Reservation) -> bool:
        return held.best_in == self.searches.topology.version

    def _is_worth_keeping(self, held: _Reservation, fit: Fit) -> bool:
        """Not if its nodes have left, nor if they are free and have turned out too far apart."""
        fell_short = self.searches.last_shortfall((needs_of(fit.job), "now"))
        if fell_short and fit.plan(held.selection, fit.now):
            return False
        return fit.plan(held.selection, fit.once_drained) is not None

    def _reserve(self, job: Job, task: int, taken: Selection | None) -> frozenset[str]:
        insists = self._insists_on_another_node(job, task)
        fit = Fit(self._state, job, self._shunned(job, task) if insists else frozenset())
        held = self._held_for(job)
        if held and (self._is_still_best(held) or not taken) and self._is_worth_keeping(held, fit):
            return held.nodes
        if held:
            self._reservation = None
        selection = taken or self._choose_to_wait_for(fit)
        if not selection or not (plan := fit.plan(selection, fit.once_drained)):
            return frozenset()
        whole_hosts = selection.ranks_on if job.spec.exclusive else ()
        nodes = frozenset(plan.nodes).union(*(self._state.hosts[host] for host in whole_hosts))
        best_in = self.searches.topology.version if taken else None
        self._reservation = _Reservation(job.id, nodes, selection, best_in)
        return nodes

    def _choose_to_wait_for(self, fit: Fit) -> Selection | None:
        """The emptiest hosts that will do. If those are too far apart, the closest of all."""
        offers = fit.offers(
            sorted(self._state.nodes.values(), key=self._fullness), fit.once_drained
        )
        if not fit.suffice(offers):
            return None
        enough = bisect.bisect_left(range(len(offers)), True, key=lambda n: fit.suffice(offers[:n]))
        return self._choose(fit, "emptiest", offers[:enough]) or self._choose(fit, "any", offers)

    def _fullness(self, node: Node) -> float:
        return self._state.loads[node.name].fullness

    def _shunned(self, job: Job, task: int) -> set[str]:
        shunned = set(dict(job.setbacks[task].failed_on)) if task in job.setbacks else set()
        if job.spec.move_when_overloaded:
            shunned |= {name for name, n in self._state.open.items() if n.condition.overloaded}
        return shunned

    def _insists_on_another_node(self, job: Job, task: int) -> bool:
        """A node that fails everything is always free, so a mere preference would not avoid it."""
        setback = job.setbacks.get(task)
        if not setback or self._ledger.now > setback.not_before + _WAIT_FOR_ANOTHER_NODE_S:
            return False
        fit = Fit(self._state, job, set(dict(setback.failed_on)))
        nodes = self._state.nodes.values()
        return bool(setback.failed_on) and fit.suffice(fit.offers(nodes, fit.once_drained))

    def _demand(self, job: Job) -> Demand:
        spec = job.spec
        return Demand(
            ranks=spec.rank_count,
            rank_cpus=spec.cpus,
            one_per_host=spec.nodes is not None,
            single_host=spec.single_host,
            exclusive=spec.exclusive,
            anywhere=spec.anywhere,
            within_us=None if spec.within is None else spec.within / timedelta(microseconds=1),
            near=self._hosts_of(spec.near),
        )

    def _hosts_of(self, near: int | str | None) -> tuple[str, ...]:
        if isinstance(near, str):
            return (self._state.host_named(near) or near,)
        if near is None or not (job := self._state.jobs.get(near)):
            return ()
        attempts = job.running.values() or job.history[-1:]
        return tuple(dict.fromkeys(rank.host for attempt in attempts for rank in attempt.ranks))

    def _explain(self, job: Job) -> str:
        state, held = self._state, self._reservation
        if not state.nodes:
            return "no node has joined the cluster"
        if waiting := len(state.head.unaccounted):
            return f"the log was restored, and {waiting} node(s) have yet to rejoin"
        is_behind = held and held.job < job.id and held.job in state.jobs
        fit = Fit(state, job, held.nodes if held and is_behind else frozenset())
        causes = Counter(fit.obstacle(node) or "free" for node in state.nodes.values())
        census = ", ".join(f"{count} {cause}" for cause, count in causes.most_common(5))
        unbarred = Fit(state, job)
        could_fit = fit.suffice(fit.offers(state.nodes.values(), unbarred.once_drained))
        verdict = "waiting for room" if could_fit else "no room even if all other jobs ended"
        return f"{verdict} (nodes: {census})"

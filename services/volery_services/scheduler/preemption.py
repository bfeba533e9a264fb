"""Makes room for a job by evicting preemptible tasks of lower priority, as few as will do."""

from collections import Counter
from collections.abc import Iterator

from volery_services.scheduler import attempts
from volery_services.scheduler.finder import Finder
from volery_services.scheduler.fit import Fit
from volery_services.scheduler.jobs import Attempt, Blame, Fault
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.nodes import Node
from volery_services.scheduler.rooms import Rooms


class Preemption:
    """For one job. Room that is on its way, from tasks that are stopping, is counted first."""

    def __init__(self, ledger: Ledger, fit: Fit) -> None:
        self._ledger = ledger
        self._state = state = ledger.state
        self._fit = fit
        running = [attempt for alike in state.preemptible.values() for attempt in alike.values()]
        self._leaving = [attempt for attempt in running if attempt.stopping]
        self._victims = sorted(filter(self._may_evict, running), key=self._worth)
        self._rooms = Rooms(state)
        self._slots = fit.given(self._rooms)
        for attempt in self._leaving:
            self._rooms.charge_for(attempt, -1)

    def make_room(self, finder: Finder, tasks: int) -> bool:
        """For so many tasks, or for one if it is a gang. Says whether room is on its way."""
        if not (self._victims or self._leaving):
            return False
        return (
            self._for_single_ranks(tasks)
            if self._fit.job.goes_anywhere
            else self._for_a_gang(finder)
        )

    def _for_single_ranks(self, tasks: int) -> bool:
        coming = sum(map(self._slots, self._nodes_of(*self._leaving)))
        for victim in self._victims:
            for node in self._nodes_of(victim) if coming < tasks and not victim.stopping else ():
                before = self._slots(node)
                self._clear(node, before + 1)
                coming += self._slots(node) - before
        return coming > 0

    def _for_a_gang(self, finder: Finder) -> bool:
        trial = Rooms(self._state)
        for attempt in self._leaving:
            trial.charge_for(attempt, -1)

        def freed() -> Iterator[str]:
            for victim in self._victims:
                trial.charge_for(victim, -1)
                yield from (node.name for node in self._nodes_of(victim))

        nodes = [*self._state.open.values(), *self._nodes_of(*self._leaving)]
        selection = finder.first_freed(self._fit, "by preempting", nodes, trial, freed())
        if not selection or not (plan := self._fit.plan(selection, self._fit.given(trial))):
            return False
        for name, ranks in Counter(plan.nodes).items():
            self._clear(self._state.nodes[name], ranks)
        return True

    def _clear(self, node: Node, ranks: int) -> None:
        """Evict until so many ranks fit, or evict nothing if they never would."""
        state, job = self._state, self._fit.job
        here = (a for name in state.hosts[node.profile.host] for a in state.attempts_on(name))
        chosen = {attempt.token: attempt for attempt in filter(self._may_evict, here)}
        for victim in chosen.values():
            self._rooms.charge_for(victim, -1)
        is_enough = self._slots(node) >= ranks
        for victim in sorted(chosen.values(), key=self._worth, reverse=True):
            self._rooms.charge_for(victim, +1)
            if is_enough and self._slots(node) < ranks:
                self._rooms.charge_for(victim, -1)
                attempts.stop(
                    self._ledger, victim, Blame(Fault.EVICTION, f"preempted by job {job.id}")
                )

    def _may_evict(self, attempt: Attempt) -> bool:
        spec = self._state.jobs[attempt.job].spec
        is_lower = spec.priority < self._fit.job.spec.priority
        return spec.preemptible and is_lower and not attempt.stopping

    def _worth(self, attempt: Attempt) -> tuple[int, float]:
        """Among equal priorities, the youngest has the least to lose."""
        return self._state.jobs[attempt.job].spec.priority, -attempt.placed_at

    def _nodes_of(self, *some: Attempt) -> list[Node]:
        names = dict.fromkeys(rank.node for a in some for rank in a.ranks if not rank.end)
        return [self._state.nodes[name] for name in names]

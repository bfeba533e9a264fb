"""Which preemptible tasks of lower priority to evict for a job: as few as will do."""

from collections import Counter
from collections.abc import Iterator

from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.placement.fit import Fit
from volery_services.scheduler.placement.free_resources import Rooms
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt
from volery_services.scheduler.state.nodes import Node


class Preemption:
    """It only chooses. Room that is on its way, from tasks that are stopping, is counted first."""

    def __init__(self, state: State, finder: Finder, fit: Fit, tasks: int) -> None:
        """For so many tasks like the one of `fit`, or for one if it is a gang."""
        self.victims: dict[str, Attempt] = {}
        self._state = state
        self._fit = fit
        running = [attempt for alike in state.preemptible.values() for attempt in alike.values()]
        self._leaving = [attempt for attempt in running if attempt.stopping]
        self._candidates = sorted(filter(self._may_evict, running), key=self._worth)
        self._rooms = self._once_they_have_left()
        self._slots = fit.given(self._rooms)
        self.nodes = (
            self._for_single_ranks(tasks) if fit.job.goes_anywhere else self._for_a_gang(finder)
        )
        """Where the job will have room. It is empty if evicting would not help."""

    def _for_single_ranks(self, tasks: int) -> set[str]:
        slots = {node.name: self._slots(node) for node in self._nodes_of(*self._leaving)}
        coming = sum(slots.values())
        for node in self._nodes_in_turn():
            if coming >= tasks:
                break
            for freed in self._nodes_of(*self._clear(node, self._slots(node) + 1)):
                coming -= slots.get(freed.name, 0)
                slots[freed.name] = self._slots(freed)
                coming += slots[freed.name]
        return {name for name, count in slots.items() if count}

    def _for_a_gang(self, finder: Finder) -> set[str]:
        trial = self._once_they_have_left()

        def freed() -> Iterator[str]:
            for candidate in self._candidates:
                trial.charge_for(candidate, -1)
                yield from (node.name for node in self._nodes_of(candidate))

        nodes = [*self._state.open.values(), *self._nodes_of(*self._leaving)]
        selection = finder.first_freed(self._fit, "by preempting", nodes, trial, freed())
        if not selection or not (plan := self._fit.plan(selection, self._fit.given(trial))):
            return set()
        for name, ranks in Counter(plan.nodes).items():
            self._clear(self._state.nodes[name], ranks)
        if self._fit.job.spec.exclusive:
            return {name for host in selection.ranks_on for name in self._state.hosts[host]}
        return set(plan.nodes)

    def _clear(self, node: Node, ranks: int) -> list[Attempt]:
        """Choose victims until so many ranks fit, or none if they never would."""
        state, chosen = self._state, []
        here = (a for name in state.hosts[node.profile.host] for a in state.attempts_on(name))
        candidates = {attempt.token: attempt for attempt in filter(self._may_evict, here)}
        for candidate in candidates.values():
            self._rooms.charge_for(candidate, -1)
        is_enough = self._slots(node) >= ranks
        for candidate in sorted(candidates.values(), key=self._worth, reverse=True):
            self._rooms.charge_for(candidate, +1)
            if is_enough and self._slots(node) < ranks:
                self._rooms.charge_for(candidate, -1)
                chosen.append(candidate)
        self.victims |= {victim.token: victim for victim in chosen}
        return chosen

    def _once_they_have_left(self) -> Rooms:
        rooms = Rooms(self._state)
        for attempt in self._leaving:
            rooms.charge_for(attempt, -1)
        return rooms

    def _may_evict(self, attempt: Attempt) -> bool:
        spec = self._state.jobs[attempt.job].spec
        is_lower = spec.preemptible and spec.priority < self._fit.job.spec.priority
        return is_lower and not attempt.stopping and attempt.token not in self.victims

    def _worth(self, attempt: Attempt) -> tuple[int, float]:
        """Among equal priorities, the youngest has the least to lose."""
        return self._state.jobs[attempt.job].spec.priority, -attempt.placed_at

    def _nodes_in_turn(self) -> Iterator[Node]:
        """A node comes once for each candidate on it, since each may make room for a rank."""
        return (node for candidate in self._candidates for node in self._nodes_of(candidate))

    def _nodes_of(self, *some: Attempt) -> list[Node]:
        names = dict.fromkeys(rank.node for a in some for rank in a.ranks if not rank.has_exited)
        return [self._state.nodes[name] for name in names]

"""When a task will start if the work ahead of it keeps its order and takes as long as expected."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from volery_services.scheduler.placement.fit import Census, Fit
from volery_services.scheduler.placement.free_resources import Basis, Timeline
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node

_MOST_STEPS = 200_000


@dataclass
class _Waiting:
    fit: Fit
    tasks: int
    census: Census


class _Line:
    """Jobs only ever leave it, so each node's search for a taker goes on from where it stopped."""

    def __init__(self, waiting: list[_Waiting]) -> None:
        self.steps = 0
        self._waiting = waiting
        self._front = 0
        self._reached: dict[str, int] = {}

    def first_for(self, node: Node) -> _Waiting | None:
        while not self._waiting[self._front].tasks:
            self._front += 1
        for at in range(max(self._reached.get(node.name, 0), self._front), len(self._waiting)):
            self.steps += 1
            self._reached[node.name] = at
            if self._waiting[at].tasks and self._waiting[at].fit.once_drained(node):
                return self._waiting[at]
        return None


def start_of(
    state: State, job: Job, ahead: Sequence[tuple[Job, int]], now: float
) -> tuple[float, Basis] | None:
    """Each node that comes free goes to the first job that could use it. Distances are ignored.

    None if services take its room for good, or if it would take too long to work out.
    """
    line = _Line([_Waiting(Fit(state, j), tasks, Census(j)) for j, tasks in (*ahead, (job, 1))])
    timeline, basis = Timeline(state, state.hosts, now), Basis.LIMITS
    hosts = (state.hosts[state.nodes[name].profile.host] for name in timeline)
    for freed in itertools.chain([state.open], hosts):
        offered = list(freed)
        while offered:
            if line.steps > _MOST_STEPS:
                return None
            if not (first := line.first_for(node := state.nodes[offered.pop()])):
                continue
            basis = max(basis, timeline.latest_basis)
            if first.census.count(node, first.fit.given(timeline.rooms)(node)):
                if first.fit.job is job:
                    return timeline.at, basis
                offered += first.census.nodes
                timeline.start(first.fit.job, first.census.places())
                first.tasks, first.census = first.tasks - 1, Census(first.fit.job)
    return None

"""Estimates when a task will start, if the work ahead keeps its order and runs as expected."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from volery_services.scheduler.placement.fit import Fit, SlotCounter
from volery_services.scheduler.placement.free_resources import Basis, Timeline
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node

_MOST_STEPS = 200_000


@dataclass
class _Waiting:
    job: Job
    tasks: int
    fit: Fit
    slots: SlotCounter


class _Backlog:
    """The waiting jobs in order. Jobs only leave, so each node's scan resumes where it stopped."""

    def __init__(self, state: State, jobs: Sequence[tuple[Job, int]]) -> None:
        self.steps = 0
        self._waiting = [
            _Waiting(job, tasks, Fit(state, job.requirements), SlotCounter(job.requirements))
            for job, tasks in jobs
        ]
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
    """Return the job's expected start and its basis. `ahead` has jobs with their task counts.

    Each node that comes free goes to the first job that could use it, ignoring distances. Return
    None if services would take the job's nodes, or if the estimate needs too many steps.
    """
    backlog = _Backlog(state, [*ahead, (job, 1)])
    timeline, basis = Timeline(state, state.hosts, now), Basis.LIMITS
    hosts = (state.hosts[state.nodes[name].profile.host] for name in timeline)
    for freed in itertools.chain([state.open], hosts):
        offered = list(freed)
        while offered:
            if backlog.steps > _MOST_STEPS:
                return None
            if not (first := backlog.first_for(node := state.nodes[offered.pop()])):
                continue
            basis = max(basis, timeline.latest_basis)
            if first.slots.count(node, first.fit.given(timeline.free)(node)):
                if first.job is job:
                    return timeline.at, basis
                offered += first.slots.nodes
                timeline.start(first.job, first.slots.places())
                first.tasks, first.slots = first.tasks - 1, SlotCounter(first.fit.needs)
    return None

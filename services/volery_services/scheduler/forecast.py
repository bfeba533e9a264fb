"""When a task will start if the work ahead of it keeps its order and takes as long as expected."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from volery_services.scheduler.fit import Census, Fit
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.rooms import Basis, Timeline
from volery_services.scheduler.state import State


@dataclass
class _Waiting:
    fit: Fit
    tasks: int
    census: Census


def start_of(
    state: State, job: Job, ahead: Sequence[tuple[Job, int]], now: float
) -> tuple[float, Basis] | None:
    """Each node that comes free goes to the first job that could use it. Distances are ignored."""
    line = [_Waiting(Fit(state, j), tasks, Census(j)) for j, tasks in (*ahead, (job, 1))]
    fits = {waiting.fit.job.needs: waiting.fit for waiting in line}.values()
    wanted = (node for node in state.nodes.values() if any(fit.once_drained(node) for fit in fits))
    timeline = Timeline(state, {node.profile.host for node in wanted}, now)
    hosts = (state.hosts[state.nodes[name].profile.host] for name in timeline)
    for freed in itertools.chain([state.open], hosts):
        offered = list(freed)
        while offered:
            node = state.nodes[offered.pop()]
            first = next((waiting for waiting in line if waiting.fit.once_drained(node)), None)
            if not first or not first.census.count(node, first.fit.given(timeline.rooms)(node)):
                continue
            if first.fit.job is job:
                return timeline.at, timeline.basis
            offered += first.census.nodes
            timeline.start(first.fit.job, first.census.places())
            first.tasks, first.census = first.tasks - 1, Census(first.fit.job)
            line = [waiting for waiting in line if waiting.tasks] if not first.tasks else line
    return None

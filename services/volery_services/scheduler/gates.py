"""Index-to-index dependencies: a task is blocked until its namesake in each parent completes."""

from collections.abc import Sequence

import numpy as np

from volery.status import JobState
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.tasks import BLOCKED, READY, Ending, Mask, Origin


def update(child: Job, parents: Sequence[Job], task: int | None) -> None:
    return _update_all(child, parents) if task is None else _update_one(child, parents, task)


def _update_one(child: Job, parents: Sequence[Job], task: int) -> None:
    position = child.indices.position(task)
    endings = [parent.ending_of(task) for parent in parents]
    for parent, ending in zip(parents, endings, strict=True):
        if ending and ending.state is not JobState.COMPLETED:
            return child.table.set(position, _doomed_by(parent))
    if all(endings):
        child.table.set(position, READY)
        child.advance(back_to=position)
    return None


def _update_all(child: Job, parents: Sequence[Job]) -> None:
    table = child.table
    cleared = table.having(child.size, BLOCKED)
    for parent in parents:
        completed = parent.table.ended_as(parent.size, lambda e: e.state is JobState.COMPLETED)
        doomed = _aligned(parent.settled() & ~completed, parent, child)
        table.set_all(doomed & table.having(child.size, BLOCKED), _doomed_by(parent))
        cleared &= _aligned(completed, parent, child)
    table.set_all(cleared, READY)
    child.advance(back_to=0)


def _aligned(of_parent: Mask, parent: Job, child: Job) -> Mask:
    of_child = np.zeros(child.size, np.bool_)
    for shared in child.indices.intersection(parent.indices).ranges:
        of_child[child.indices.places(shared)] = of_parent[parent.indices.places(shared)]
    return of_child


def _doomed_by(parent: Job) -> Ending:
    reason = f"its dependency, the same task of job {parent.id}, did not complete"
    return Ending(JobState.CANCELLED, reason, origin=Origin.PARENT)

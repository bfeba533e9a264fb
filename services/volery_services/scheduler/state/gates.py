"""Implements `after_each`: a task is blocked until the same task of every parent has completed."""

from collections.abc import Sequence

import numpy as np

from volery.messages.status import JobState
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.tasks import BLOCKED, READY, Ending, Mask, Origin


def update(child: Job, parents: Sequence[Job], task: int | None) -> None:
    """Unblock or cancel one blocked task of `child`, or all if `task` is None, as is due."""
    if task is None:
        return _update_all(child, parents)
    position = child.indices.position(task)
    endings = [parent.ending_of(task) for parent in parents]
    for parent, ending in zip(parents, endings, strict=True):
        if ending and ending.state is not JobState.COMPLETED:
            return child.table.set(position, _cancelled_by(parent))
    if all(endings):
        child.table.set(position, READY)
        child.advance(back_to=position)
    return None


def _update_all(child: Job, parents: Sequence[Job]) -> None:
    table = child.table
    cleared = table.having(child.size, BLOCKED)
    for parent in parents:
        completed, ended = _parent_progress(child, parent)
        table.set_all(ended & ~completed & table.having(child.size, BLOCKED), _cancelled_by(parent))
        cleared &= completed
    table.set_all(cleared, READY)
    child.advance(back_to=0)


def _parent_progress(child: Job, parent: Job) -> tuple[Mask, Mask]:
    """Return two masks over the child's tasks: those completed in the parent, and those ended."""
    marks = np.zeros(child.size, np.uint8)
    for shared in child.indices.intersection(parent.indices).ranges:
        known = np.frombuffer(parent.table.marks[parent.indices.places(shared)], np.uint8)
        marks[child.indices.places(shared)][: len(known)] = known
    completed = parent.table.marks_of(lambda ending: ending.state is JobState.COMPLETED)[marks]
    ended = parent.table.marks_of(lambda _: True)[marks]
    if parent.abandoned:
        ended[:] = True
        ended[[child.indices.position(t) for t in parent.running if t in child.indices]] = False
    return completed, ended


def _cancelled_by(parent: Job) -> Ending:
    reason = f"its dependency, the same task of job {parent.id}, did not complete"
    return Ending(JobState.CANCELLED, reason, origin=Origin.PARENT)

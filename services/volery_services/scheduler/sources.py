"""Tells the store which attempt's output a reader should get next."""

from volery.errors import VoleryError
from volery.protocol import Locate, Source
from volery_services.scheduler.jobs import Job

_TASKS_PER_LOOK = 2_000


def locate(job: Job, request: Locate) -> Source | None:
    """None when there is nothing further to read."""
    count = max(job.size, len(job.table))  # Replicas that were scaled away have output too.
    first = job.indices.position(request.task)
    if request.only_this_task and (request.task not in job.indices or first >= count):
        raise VoleryError("not_found", f"job {job.id} has no task {request.task}")
    stop = first + 1 if request.only_this_task else count
    if not request.follow or job.abandoned:  # What has never been placed has nothing to read.
        stop = min(stop, max(len(job.table), job.cursor))
    for position in range(first, stop):
        task = job.indices[position]
        resume_at = request.resume_at if task == request.task else None
        if request.attempt and not request.follow and not resume_at:
            _check_attempt(job, position, request.attempt, request.only_this_task or count == 1)
        if source := _source(job, position, resume_at or request.attempt, request.follow):
            return source
        if position - first >= _TASKS_PER_LOOK:  # The store asks again, and others get a turn.
            ranks = job.spec.rank_count
            return Source(task=task, attempt=0, token=None, ranks=ranks, over=True, last=True)
    return None


def _check_attempt(job: Job, position: int, number: int, must_exist: bool) -> None:
    task, finished = job.indices[position], job.table[position].attempt
    if must_exist and number > finished + (task in job.running):
        raise VoleryError("not_found", f"task {task} of job {job.id} has no attempt {number}")
    if number < finished and not any((a.task, a.number) == (task, number) for a in job.history):
        raise VoleryError("not_found", f"attempt {number} of task {task} is no longer kept")


def _source(job: Job, position: int, wanted: int | None, follow: bool) -> Source | None:
    """The task's latest attempt, or else the first that is still known from `wanted` on."""
    task, row = job.indices[position], job.table[position]
    running = job.running.get(task)
    task_ended = not running and bool(row.ending or job.abandoned or position >= job.size)
    latest = running.number if running else row.attempt

    def found(number: int, token: str | None, *, over: bool, output_bytes: int = 0) -> Source:
        return Source(
            task=task,
            attempt=number,
            token=token,
            ranks=job.spec.rank_count,
            over=over,
            last=task_ended and number == latest,
            output_bytes=output_bytes,
        )

    if (wanted or max(latest, 1)) > latest:
        return found(latest + 1, None, over=False) if follow and not task_ended else None
    for old in job.history if wanted else ():
        if old.task == task and old.number >= (wanted or 0):
            return found(old.number, old.token, over=True, output_bytes=old.output_bytes)
    if running and (wanted or latest) > row.attempt:
        return found(running.number, running.token, over=False)
    if row.ending and row.ending.exit_code == 0 and not row.output_bytes:
        return None  # Spares the store a look-up for each silent task of an array.
    return found(row.attempt, row.token, over=True, output_bytes=row.output_bytes)

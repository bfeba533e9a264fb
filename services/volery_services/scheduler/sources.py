"""Tells the store which attempt's output a reader should get next."""

from volery.errors import VoleryError
from volery.protocol import Locate, Source
from volery_services.scheduler.jobs import Job


def locate(job: Job, request: Locate) -> Source | None:
    """None when there is nothing further to read."""
    if request.only_this_task and not job.has_task(request.task):
        raise VoleryError("not_found", f"job {job.id} has no task {request.task}")
    first = job.indices.position(request.task)
    stop = first + 1 if request.only_this_task else job.size
    if not request.follow or job.abandoned:  # What has never been placed has nothing to read.
        stop = min(stop, max(len(job.table), job.cursor))
    for position in range(first, stop):
        attempt = request.attempt if job.indices[position] == request.task else None
        if source := _source(job, position, attempt, request.follow):
            return source
    return None


def _source(job: Job, position: int, wanted: int | None, follow: bool) -> Source | None:
    """The task's latest attempt, or else the first that is still known from `wanted` on."""
    task, row = job.indices[position], job.table[position]
    running = job.running.get(task)
    task_ended = not running and bool(row.ending or job.abandoned)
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

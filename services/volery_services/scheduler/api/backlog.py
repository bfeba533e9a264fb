"""Turns the jobs that users have enqueued into jobs, each user's in order and all users in turn."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import structlog
from pydantic import TypeAdapter
from pydantic_core import from_json

from volery.errors import VoleryError
from volery.messages import intake
from volery.messages.intake import EnqueuedJob, StoredBatch
from volery.messages.spec import JobSpec, Labels, Name
from volery.wire import decode
from volery_services.scheduler.api.inbox import FairQueue
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.lifecycle import admission
from volery_services.scheduler.state import facts

log = structlog.get_logger()

T = TypeVar("T")

_JOBS_PER_STEP = 1_000
_NAME, _TAGS = TypeAdapter[str](Name), TypeAdapter[dict[str, str]](Labels)


class Backlog(Generic[T]):
    """Holds the batches that were read from the intake, and the requests that wait for them.

    A request about a job that was just enqueued must find it. So it is parked until the stream has
    been read anew, and then queued behind its user's batches.
    """

    def __init__(self, scheduler: Scheduler, cpu_time: Callable[[], float]) -> None:
        self.next_sequence = 1
        """The sequence at which to go on reading the stream."""
        self._scheduler = scheduler
        self._queue = FairQueue[StoredBatch | T](cpu_time)
        self._queued: set[str] = set()
        self._untaken: OrderedDict[str, int] = OrderedDict()
        """The sequence of each queued batch that is in the stream, by its id."""
        self._parked: list[tuple[str, T]] = []
        for stored in itertools.chain(*scheduler.state.head.intake.carried.values()):
            self._put(stored)

    def __bool__(self) -> bool:
        return bool(self._queue)

    @property
    def parked(self) -> int:
        return len(self._parked)

    @property
    def taken_before(self) -> int:
        """All batches below this sequence are taken, and can be purged once the log has that."""
        return next(iter(self._untaken.values()), self.next_sequence)

    def add(self, stored: StoredBatch) -> None:
        self.next_sequence = stored.sequence + 1
        if not self._scheduler.state.head.intake.has_taken(stored.batch):
            self._untaken.setdefault(stored.batch.id, stored.sequence)
            self._put(stored)

    def rewind(self) -> None:
        """Read the stream from its start. No batch is queued or taken twice."""
        self.next_sequence = 1
        self._untaken.clear()

    def park(self, user: str, request: T) -> None:
        self._parked.append((user, request))

    def unpark(self, count: int) -> None:
        """Queue the first `count` parked requests, for which the stream has now been read."""
        for user, request in self._parked[:count]:
            self._queue.put(user, request)
        del self._parked[:count]

    def round(self) -> Iterator[T]:
        """Take a turn of each user's batches, and yield the requests that waited behind them."""
        room = _JOBS_PER_STEP
        for item in self._queue.round():
            if not isinstance(item, StoredBatch):
                yield item
            else:
                self._take(item)
                if (room := room - len(item.batch.jobs)) <= 0:
                    return

    def _put(self, stored: StoredBatch) -> None:
        if stored.batch.id not in self._queued:
            self._queued.add(stored.batch.id)
            self._queue.put(stored.batch.user, stored)

    def _take(self, stored: StoredBatch) -> None:
        ledger, (sequence, batch) = self._scheduler.ledger, stored
        self._queued.remove(batch.id)
        self._untaken.pop(batch.id, None)
        for index, job in enumerate(batch.jobs):
            try:
                ledger.state.head.directory.caller(batch.user)
                admission.submit(ledger, batch.user, _spec_of(job))
            except VoleryError as error:
                self._scheduler.note_job_changes()  # The feed keeps the order of the jobs.
                ledger.record(_refusal(batch.user, job, intake.seq_of(sequence, index), error))
        ledger.record(facts.Dequeued(user=batch.user, writer=batch.writer, number=batch.number))


def _spec_of(job: EnqueuedJob) -> JobSpec:
    try:
        spec = decode(JobSpec, job.payload)
    except VoleryError:
        raise
    except Exception:  # Otherwise this job would end one leader after another.
        log.exception("cannot check an enqueued job")
        raise VoleryError("internal", "the scheduler failed to check this job") from None
    if spec.key or not job.message_id:
        return spec
    if not _if_valid(_NAME, job.message_id):
        raise VoleryError("invalid", "Nats-Msg-Id: it is the job's key, and is too long for one")
    return spec.model_copy(update={"key": job.message_id})


def _refusal(user: str, job: EnqueuedJob, seq: int, error: VoleryError) -> facts.JobRefused:
    """Describe a refused job by whatever of its name, key and tags is valid."""
    given: object = None
    with contextlib.suppress(ValueError):
        given = from_json(job.payload)
    fields = given if isinstance(given, dict) else {}
    return facts.JobRefused(
        user=user,
        name=_if_valid(_NAME, fields.get("name")) or "",
        key=_if_valid(_NAME, fields.get("key") or job.message_id),
        tags=_if_valid(_TAGS, fields.get("tags")) or {},
        error=error.code,
        reason=error.message,
        seq=seq,
    )


def _if_valid(adapter: TypeAdapter[T], value: object) -> T | None:
    try:
        return adapter.validate_python(value)
    except ValueError:
        return None

"""The intake: the stream in which enqueued jobs wait until a scheduler takes them."""

from typing import Literal, NamedTuple

from volery import limits
from volery.wire import Base64Bytes, Message

STREAM = "VOLERY_INTAKE"
STORED_TOPIC = "enqueued"
"""The store publishes here after each write, so that the scheduler reads it at once."""
JOBS_PER_BATCH = 100


class Enqueued(Message):
    """JetStream's own acknowledgement. The job's id, or its refusal, follows in `changes`."""

    stream: str
    seq: int
    """It rises with each of a user's jobs, in the order in which they become jobs."""


class EnqueuedJob(NamedTuple):
    payload: Base64Bytes
    """The request as it was sent. Only the scheduler checks it."""
    message_id: str | None
    """The header `Nats-Msg-Id`, which is the key of a job that has none."""

    @property
    def weight(self) -> int:
        """The bytes that the job counts as in its user's backlog."""
        return max(len(self.payload) + len(self.message_id or ""), limits.KIB)


class EnqueuedBatch(Message):
    """One message of the stream: jobs of one user that arrived during one write."""

    format: Literal[1] = 1
    user: str
    writer: str
    """A random token for one term of the store."""
    number: int
    """It rises with each batch of this writer, even if the stream is lost and made anew."""
    jobs: list[EnqueuedJob]

    @property
    def id(self) -> str:
        return f"{self.writer}-{self.number}"


class StoredBatch(NamedTuple):
    sequence: int
    batch: EnqueuedBatch


def seq_of(sequence: int, index: int) -> int:
    """Return the number that acknowledges one job of the batch at this sequence."""
    return sequence * JOBS_PER_BATCH + index

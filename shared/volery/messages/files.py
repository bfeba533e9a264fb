"""What users and nodes say to the store about files. A chunk itself travels as bare bytes."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from volery import limits
from volery.messages import api
from volery.messages.protocol import Count, Token
from volery.messages.spec import Digest
from volery.wire import Base64Bytes, Message, Request

Chunks = Annotated[
    list[tuple[Digest, Annotated[int, Field(ge=1, le=limits.CHUNK_BYTES)]]],
    Field(min_length=1, max_length=limits.BLOB_CHUNKS),
]
"""Each chunk's digest and size."""


class BlobKind(StrEnum):
    SENT = "sent"
    """Files, lines or calls. Named by their digest."""
    RESULTS = "results"
    """Named by the rank's key."""
    CHECKPOINT = "checkpoint"
    """Named by the rank's key, the number of its commit and its digest."""


def is_small(chunks: list[tuple[str, int]]) -> bool:
    """Such a blob travels inside the messages about it, and is stored inside its record."""
    return len(chunks) == 1 and chunks[0][1] <= limits.SMALL_BLOB_BYTES


def checkpoint_name(rank_key: str, number: int, digest: str) -> str:
    return f"{rank_key}.{number}.{digest}"


def checkpoint_folder(shared: str, job: int, job_token: str, task: int) -> str:
    """Where a task's checkpoints lie, if its job keeps them in the shared folder."""
    return f"{shared}/volery-{job}-{job_token}/{task}"


class ForRank(Request):
    """A node names the rank that it acts for, and gets that rank's rights. A user names none."""

    token: SkipJsonSchema[Token | None] = None
    rank: SkipJsonSchema[Count] = 0


class Keep(ForRank):
    """Keep these chunks as one blob, if they are all there. Otherwise, say which are not."""

    kind: BlobKind = BlobKind.SENT
    number: Count = 0
    chunks: Chunks
    data: Base64Bytes | None = None
    """The whole blob, if it is small."""
    unasked: SkipJsonSchema[bool] = False
    """Nobody asked for these results, so they give way to those that somebody did ask for."""
    unasked_bytes: SkipJsonSchema[Count] = 0
    """Of a checkpoint: how much is unasked results. They may take a quarter of the free room."""


class Missing(Message):
    chunks: list[int]
    """The places of those that the store lacks. With none, the blob is kept."""


class Put(ForRank):
    """A line of its own, ahead of the bytes of a chunk."""

    digest: Digest


class Open(ForRank):
    kind: BlobKind
    name: Annotated[str, Field(max_length=128)]


class Contents(Message):
    chunks: Chunks
    data: Base64Bytes | None = None
    """The whole blob, if it is small."""
    places: list[int] = Field(default_factory=list)
    """Where each chunk lies in the store, as the distance from the one before."""


class Get(Open):
    """Answered with a newline and then the chunk, so that none can pass for an error."""

    number: Count


class ListResults(api.AboutJob, ForRank):
    task: Count | None = None
    cursor: tuple[Count, Count] = (0, 0)
    """The task and the rank to go on from."""
    checkpoint: bool = False
    """List each task's latest checkpoint in place of its results."""


class Result(Message):
    task: int
    rank: int
    name: Annotated[str, Field(pattern=r"^[0-9a-f]{16}\.[0-9]+(\.[0-9]+\.[0-9a-f]{64})?$")]
    size: int
    data: Base64Bytes | None = None
    """The whole blob, if it is small."""
    path: str | None = None
    """Of a checkpoint in the job's `checkpoint_dir`: the file that holds the blob."""


class ResultPage(Message):
    results: list[Result]
    gone: list[int]
    """The tasks whose results have expired or were discarded."""
    cursor: tuple[int, int] | None
    has_many_tasks: bool
    """It is an array or a service, so each task's results go in a folder of their own."""
    total_size: int
    """Of all that the store holds for the job."""


class Parent(Message):
    id: int
    version: str | None
    """Changes when its results do. None if only those of the dependant's own index count."""


class Parents(Message):
    """Those of a rank's parents whose results it is given."""

    parents: list[Parent]


class AboutTask(Request):
    job: int
    job_token: str
    task: Count


class TaskOutcome(Message):
    kept: list[str] | None
    """If the task has completed, the names of its last checkpoint. Any others can go."""

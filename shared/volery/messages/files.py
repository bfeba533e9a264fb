"""The messages that upload and download blobs: sent files, results and checkpoints.

A blob is a list of chunks. The chunks themselves travel as raw bytes.
"""

from enum import StrEnum
from typing import Annotated

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from volery import limits
from volery.messages import api
from volery.messages.protocol import Count, Token
from volery.messages.spec import Digest
from volery.wire import Base64Bytes, Message, Request

ChunkSize = Annotated[int, Field(ge=1, le=limits.OBJECT_BYTES)]
Chunks = Annotated[
    list[tuple[Digest, ChunkSize]], Field(min_length=1, max_length=limits.LISTED_CHUNKS)
]
"""Each chunk's digest and size."""


class BlobKind(StrEnum):
    SENT = "sent"
    """Files, lines or Python calls that were sent with a job. The name is their digest."""
    RESULTS = "results"
    """A rank's results. The name is the rank's key."""
    CHECKPOINT = "checkpoint"
    """A rank's checkpoint. The name is the rank's key, the commit number and the digest."""


def is_small(chunks: list[tuple[str, int]]) -> bool:
    """Return whether the blob is small enough to be inlined in messages and in its record."""
    return len(chunks) == 1 and chunks[0][1] <= limits.SMALL_BLOB_BYTES


def checkpoint_name(rank_key: str, number: int, digest: str) -> str:
    return f"{rank_key}.{number}.{digest}"


def checkpoint_folder(shared: str, job: int, job_token: str, task: int) -> str:
    """Return the folder for a task's checkpoints, inside its job's `checkpoint_dir`."""
    return f"{shared}/volery-{job}-{job_token}/{task}"


class ForRank(Request):
    """A request in which a node names a rank and gets that rank's rights. Users name none."""

    token: SkipJsonSchema[Token | None] = None
    rank: SkipJsonSchema[Count] = 0


class Keep(ForRank):
    """Stores these chunks as one blob if all are uploaded, or else lists the missing ones."""

    kind: BlobKind = BlobKind.SENT
    number: Count = 0
    """For a checkpoint, the number of its commit."""
    chunks: Chunks
    data: Base64Bytes | None = None
    """The whole blob, if it is small."""
    is_list: bool = False
    """These chunks hold the list of the blob's own chunks, which are numbered after them."""
    unasked: SkipJsonSchema[bool] = False
    """The job did not ask for these results, so they are evicted before any that were."""
    unasked_bytes: SkipJsonSchema[Count] = 0
    """The bytes of a checkpoint that are such results. They get a quarter of free space."""


class Missing(Message):
    chunks: list[int]
    """The indices of the chunks still to upload. If it is empty, the blob is stored."""
    more_bytes: int = 0
    """The size of further missing chunks, which a later reply names."""
    has_bucket: bool = False
    """The chunks may be sent straight to an object store, with `sign-put`."""


class Put(ForRank):
    """The header of an upload. A newline and the chunk's bytes follow it."""

    digest: Digest


class AskRoute(ForRank):
    size: Annotated[int, Field(ge=0, le=limits.AMOUNT)] = 0
    """The size of a blob that is about to be sent. It is refused if it could never fit."""


class Route(Message):
    probe: str | None
    """With an object store, a signed address that shows whether the caller can reach it."""


class SignPut(Put):
    """Asks where to upload a chunk in the object store."""

    size: ChunkSize


class Address(Message):
    """A signed address for one HTTP request."""

    url: str | None = None
    """None if the chunk is stored already, or for `sign-get` if it is not in the object store."""
    headers: dict[str, str] = Field(default_factory=dict)
    """The headers to send with the request."""
    receipt: str = ""
    """Pass this to `put-done` once the upload has succeeded."""


class PutDone(Put):
    receipt: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Open(ForRank):
    kind: BlobKind
    name: Annotated[str, Field(max_length=128)]


class Contents(Message):
    """The chunks of a blob, each as its digest and size."""

    chunks: Chunks
    data: Base64Bytes | None = None
    """The whole blob, if it is small."""
    places: list[int] = Field(default_factory=list)
    """Each chunk's position in the store, as an offset from the previous chunk's."""
    is_list: bool = False
    """These chunks hold the list of the blob's own chunks, which are numbered after them."""
    has_bucket: bool = False
    """The chunks may be read straight from an object store, with `sign-get`."""


class AboutChunk(Open):
    number: Count


class Get(AboutChunk):
    """Asks for up to 512 KiB of a chunk. The reply is a newline, unlike an error, and the bytes."""

    offset: Annotated[int, Field(ge=0, lt=limits.OBJECT_BYTES)] = 0


class ListResults(api.AboutJob, ForRank):
    task: Count | None = None
    cursor: tuple[Count, Count] = (0, 0)
    """The task and the rank at which the page starts."""
    checkpoint: bool = False
    """List each task's latest checkpoint in place of its results."""


class Result(Message):
    """The blob with one rank's results or checkpoint. Pass `name` to `open` and `get`."""

    task: int
    rank: int
    name: Annotated[str, Field(pattern=r"^[0-9a-f]{16}\.[0-9]+(\.[0-9]+\.[0-9a-f]{64})?$")]
    size: int
    data: Base64Bytes | None = None
    """The whole blob, if it is small."""
    path: str | None = None
    """The file that holds the blob, for a checkpoint in the job's `checkpoint_dir`."""


class ResultPage(Message):
    results: list[Result]
    gone: list[int]
    """The tasks whose results have expired or were discarded."""
    cursor: tuple[int, int] | None
    has_many_tasks: bool
    """The job is an array or a service, so each task's results get their own folder."""
    total_size: int
    """The bytes that the store holds for the whole job."""


class ReadResult(api.AboutJob):
    """Asks for a page of one result file, or of the names of the files in a folder."""

    task: Count = 0
    rank: Count = 0
    path: Annotated[str, Field(max_length=4096)] = ""
    """The path among the task's results. By default it is their top folder."""
    cursor: Annotated[str, Field(pattern=r"^[0-9a-f]{16}-[0-9]{1,15}$")] | None = None


class ResultFile(Message):
    path: str
    size: int


class ResultContents(Message):
    """Send `cursor` back for the next page; it is null on the last."""

    data: Base64Bytes | None
    """The next bytes of the file, or None if the path is a folder."""
    files: list[ResultFile] | None
    """The next files in the folder and below it, or None if the path is a file."""
    size: int
    """The bytes of the whole file, or of all files in the folder."""
    cursor: str | None


class ReadEach(api.AboutJob):
    """Asks for one small file from the results of each task."""

    file: Annotated[str, Field(max_length=4096)] | None = None
    """The file's path. By default it is `result.json`, or else a task's only `.json` file."""
    cursor: tuple[Count, Count] = (0, 0)
    """The task and the rank at which the page starts."""


class TaskFile(Message):
    """The file that one rank has left, or why there is none."""

    task: int
    rank: int
    path: str = ""
    data: Base64Bytes | None = None
    problem: str = ""


class TaskFilePage(Message):
    """Tasks that left no results are not listed."""

    files: list[TaskFile]
    cursor: tuple[int, int] | None


class Parent(Message):
    id: int
    version: str | None
    """Changes with the parent's results. None if the task gets only its own index's."""


class Parents(Message):
    """The parent jobs whose results a rank may read."""

    parents: list[Parent]


class AboutTask(Request):
    job: int
    job_token: str
    task: Count


class TaskOutcome(Message):
    kept: list[str] | None
    """Once the task has completed, the blobs of its last checkpoint. Others can be deleted."""

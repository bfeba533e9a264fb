"""The requests and replies of `volery.api.<user>.<verb>`.

`submit` and `plan` take a `JobSpec`, and `graph` a `Graph`.
"""

from typing import Annotated

from pydantic import Field

from volery import limits
from volery.messages.spec import JobId, Name, Ranges, Replicas
from volery.messages.status import Endpoint, JobState, JobStatus, LogChunk, NodeState, NodeStatus
from volery.units import Duration
from volery.wire import Message, Request

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
PageSize = Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)]
Patience = Annotated[float, Field(ge=0, le=limits.LONG_POLL_S)]


class Done(Message):
    """The reply that has nothing to add."""


class Submitted(Message):
    id: int


class SubmittedGraph(Message):
    ids: list[int]
    """In the order of the request's jobs."""


class AboutJob(Request):
    id: JobId


class Cancel(AboutJob):
    tasks: Ranges | None = None
    """Only these tasks of an array."""


class Retry(AboutJob):
    key: Name | None = None
    """A resend with the same key starts nothing more."""


class Wait(AboutJob):
    """Answered with the job's status once it has ended, or after `wait_s`."""

    wait_s: Patience = 10


class Scale(AboutJob):
    replicas: Replicas


class Endpoints(Message):
    endpoints: list[Endpoint]


class ListJobs(Request):
    user: Name | None = None
    states: frozenset[JobState] = frozenset()
    search: Name | None = None
    """A job's id, its user, or a part of its name in any case."""
    limit: PageSize = limits.PAGE_ITEMS
    cursor: JobId | None = None


class JobPage(Message):
    """Newest first. Send `cursor` back for the next page; it is null on the last."""

    jobs: list[JobStatus]
    cursor: int | None


class ListNodes(Request):
    states: frozenset[NodeState] = frozenset()
    search: Name | None = None
    """A part of a node's name, host, address or `label=value`, in any case."""
    limit: PageSize = limits.PAGE_ITEMS
    cursor: Name | None = None


class NodePage(Message):
    nodes: list[NodeStatus]
    cursor: str | None


class AboutNode(Request):
    node: Name


class Drain(AboutNode):
    deadline: Duration | None = None
    """Evict what still runs after this long. Without it, the work is waited for."""
    reason: Name | None = None


class LogCursor(Message):
    """Where a reader has got to. Send it back as it came."""

    task: Count
    attempt: Count | None = None
    sequence: Count = 1
    offsets: dict[str, Count] = Field(default_factory=dict)


class ReadLogs(AboutJob):
    task: Count | None = None
    rank: Count | None = None
    attempt: Annotated[Count, Field(ge=1)] | None = None
    """The attempt to read, by default the latest. Following goes on to those after it."""
    follow: bool = False
    wait_s: Patience = 10
    cursor: LogCursor | None = None


class LogPage(Message):
    """`cursor` is null once everything has been read."""

    chunks: list[LogChunk]
    cursor: LogCursor | None

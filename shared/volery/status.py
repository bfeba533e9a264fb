"""What the cluster says about jobs and nodes. Times are Unix seconds."""

from enum import StrEnum
from typing import Literal

from volery.wire import Blob, Message

StreamName = Literal["stdout", "stderr"]


class JobState(StrEnum):
    """The state of a job or of one of its tasks."""

    QUEUED = "queued"
    SCHEDULED = "scheduled"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (JobState.COMPLETED, JobState.FAILED, JobState.CANCELLED)


class NodeState(StrEnum):
    AVAILABLE = "available"
    BUSY = "busy"
    DRAINING = "draining"
    UNREACHABLE = "unreachable"
    FAILED = "failed"
    MAINTENANCE = "maintenance"


class AttemptStatus(Message):
    task: int
    attempt: int
    state: JobState
    reason: str
    exit_code: int | None = None
    nodes: list[str]
    placed_at: float
    ended_at: float | None = None
    cpu_s: float | None = None
    peak_memory_bytes: int | None = None


class JobStatus(Message):
    id: int
    name: str
    user: str
    state: JobState
    reason: str
    exit_code: int | None = None
    tasks: dict[JobState, int]
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    hosts: list[str] = []  # noqa: RUF012
    """Of the latest attempt, or of all replicas. This and the rest are empty in a list of jobs."""
    diameter_us: float | None = None
    measured_at: float | None = None
    """When the oldest of the distances behind `diameter_us` was measured."""
    in_scratch: bool = False
    """Whether it started in its scratch folder because the node lacks the submitter's."""
    attempts: list[AttemptStatus] = []  # noqa: RUF012
    """The latest attempts, oldest first."""


class NodeStatus(Message):
    name: str
    host: str
    address: str
    state: NodeState
    reason: str
    cpus: float
    cpus_used: float
    memory_bytes: int
    memory_bytes_used: int
    ranks: int
    labels: dict[str, str]


class Endpoint(Message):
    """Where a healthy replica of a service listens, if it binds `$VOLERY_PORT`."""

    task: int
    node: str
    address: str
    port: int


class LogChunk(Message):
    task: int
    attempt: int
    rank: int
    stream: StreamName
    data: Blob

"""What the cluster says about jobs and nodes. Times are Unix seconds."""

from enum import StrEnum
from typing import Literal

from volery.wire import Base64Bytes, Message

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
    from_checkpoint: bool = False
    """Whether it started from a checkpoint."""
    input_bytes: int = 0
    """How much of its standard input it had read when it ended."""


class FailedTask(Message):
    task: int
    entry: str | None = None
    """The start of its line, if the job has a task for each line."""


class Failures(Message):
    """The tasks of an array that failed of one cause."""

    reason: str
    exit_code: int | None = None
    count: int
    first: list[FailedTask]
    """The first few of them, by index."""


class JobStatus(Message):
    id: int
    name: str
    """Empty, as reasons and failures are, for those who may not see the job."""
    user: str
    state: JobState
    reason: str
    waits_for_store: bool = False
    """True if a task has exited, and the store is full or away so that its files must wait."""
    exit_code: int | None = None
    tasks: dict[JobState, int]
    """How many are in each state."""
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    speedup: float | None = None
    """Of an array or a gang that has ended: how many times as fast as on one worker it was."""
    efficiency: float | None = None
    """The speed-up for each worker, from 0 to 1."""
    hosts: list[str] = []
    """Of the latest attempt, or of all replicas. This and the rest are empty in a list of jobs."""
    diameter_us: float | None = None
    measured_at: float | None = None
    """When the oldest of the distances behind `diameter_us` was measured."""
    in_scratch: bool = False
    """Whether it started in its scratch folder: it sent files, or the node lacks its folder."""
    attempts: list[AttemptStatus] = []
    """The latest attempts, oldest first."""
    failures: list[Failures] = []
    """The commonest causes, most tasks first."""


class NodeGroup(Message):
    """The nodes that are alike for a job: `free`, or ruled out by the same cause."""

    cause: str
    count: int
    names: list[str]
    """The first few of them."""


class JobAhead(Message):
    id: int
    name: str
    user: str
    waiting: int
    """How many of its tasks."""
    cause: str
    """Why it goes first."""


class Explanation(Message):
    """Why a job waits, or what would become of one if it were submitted now."""

    state: JobState
    reason: str
    starts_on: list[str] = []
    """For a plan, the nodes on which its first task would start at once."""
    nodes: list[NodeGroup] = []
    ahead: list[JobAhead] = []
    """The first few of the `jobs_ahead` that want the same nodes and go first."""
    jobs_ahead: int = 0
    expected_start: float | None = None
    """If the order stays as it is."""
    expectation: str = ""
    """What `expected_start` rests on, or why there is none."""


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
    gpus: int = 0
    gpus_used: int = 0
    disk_bytes: int = 0
    disk_bytes_used: int = 0
    bandwidth: int = 0
    """In bits a second."""
    bandwidth_used: int = 0
    resources: dict[str, int] = {}
    resources_used: dict[str, int] = {}
    ranks: int
    labels: dict[str, str]
    data: list[str] = []
    limited_by: str = "watched"
    """What holds jobs to their memory: `cgroup v2`, `cgroup v1`, or the agent, `watched`."""
    isolation: str = "none"
    """What keeps jobs from the agent and from each other: `accounts`, `landlock` or `none`."""
    sharing: str = ""
    """Whose jobs it takes, and whether those of different users may run side by side."""
    features: list[str] = []
    """What its agent can do that one of release 0.1.0 cannot."""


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
    data: Base64Bytes
    missing_bytes: int = 0
    """If not 0, so much output is missing here, and `data` is only a line that says so."""

"""The status of jobs and nodes, as users see it. Times are Unix seconds."""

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
    """One run of one task."""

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
    paused_s: float = 0
    """How long the attempt was paused because its node was cut off. In a gang, the longest."""
    from_checkpoint: bool = False
    """Whether the attempt started from a checkpoint."""
    input_bytes: int = 0
    """How many bytes of standard input the attempt had read when it ended."""
    stopped_as: Literal["preempted", "evicted"] | None = None
    """Set if another job or the node needed its room. Its `state` is then `cancelled`."""


class FailedTask(Message):
    task: int
    entry: str | None = None
    """The start of the task's line and parameters, if it has any."""


class Failures(Message):
    """The tasks of an array that failed for the same reason."""

    reason: str
    exit_code: int | None = None
    count: int
    first: list[FailedTask]
    """The first few of those tasks, by index."""


class Asked(Message):
    """The job's request. `cpus`, `memory_bytes` and `gpus` are for each of a task's ranks."""

    ranks: int
    one_per_host: bool
    """Each rank needs a host of its own, as with `--nodes`."""
    cpus: float
    memory_bytes: int
    gpus: int
    priority: int
    time_s: float | None
    disk_bytes: int = 0
    pool: str | None = None
    max_running: int | None = None
    preemptible: bool = False


class TaskStatus(Message):
    """One task of an array, or one replica of a service."""

    task: int
    state: JobState
    reason: str
    exit_code: int | None = None
    attempts: int
    """How many attempts it has had, counting one that runs."""
    host: str | None = None
    """The host of its latest attempt, or of that attempt's first rank."""
    parameters: dict[str, str] = {}
    """Its parameters, and its line as `line`. Lines and rows that are in the store are left out."""


class JobStatus(Message):
    id: int
    name: str
    """Empty, like `key`, `tags` and `failures`, unless the caller may read the job."""
    key: str | None = None
    tags: dict[str, str] = {}
    user: str
    team: str | None = None
    state: JobState
    reason: str
    waits_for_store: bool = False
    """A task has exited, but its files must wait because the store is full or unreachable."""
    exit_code: int | None = None
    is_plain_exit: bool = False
    """The job has ended, and its `reason` says no more than its `exit_code` does."""
    tasks: dict[JobState, int]
    """How many tasks are in each state."""
    gpus: int = 0
    """The GPUs of one task, over all its ranks."""
    held_by: str | None = None
    """The user who holds the job back, until `release`."""
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    speedup: float | None = None
    """For an ended array or gang without GPUs, how many times faster than on one worker it ran."""
    efficiency: float | None = None
    """`speedup` divided by the number of workers, from 0 to 1."""
    hosts: list[str] = []
    """The first 1,000 of its `host_count` hosts. `jobs` omits this and what follows."""
    host_count: int = 0
    """Those of the latest attempt, of all an array's tasks, or of the replicas that run."""
    asked: Asked | None = None
    command: list[str] | None = None
    """Shortened with `…` if it is long. None unless the caller may read the job."""
    image: str | None = None
    """The container image, as it was named. None unless the caller may read the job."""
    image_digest: str | None = None
    """The digest of the image that all its tasks run, once a node has looked that up."""
    diameter_us: float | None = None
    """The longest round trip between two of the latest attempt's hosts."""
    measured_at: float | None = None
    """When the oldest of the distances behind `diameter_us` was measured."""
    in_scratch: bool = False
    """The job started in scratch, because it sent files or the node lacks its directory."""
    attempts: list[AttemptStatus] = []
    """The latest attempts, oldest first."""
    failures: list[Failures] = []
    """For an array, the most common reasons for failure, the most frequent first."""


class JobEnd(Message):
    """How a job ended, as it is told to the jobs that run after it."""

    id: int
    name: str
    state: JobState
    exit_code: int | None
    reason: str


class NodeGroup(Message):
    """Nodes that are `free` for a job, or that cannot take it for the same `cause`."""

    cause: str
    count: int
    names: list[str]
    """The names of the first few of those nodes."""


class JobAhead(Message):
    """A job that is ahead in the queue."""

    id: int
    name: str
    user: str
    waiting: int
    """How many of its tasks are queued."""
    cause: str
    """Why it is ahead."""


class Explanation(Message):
    """Why a job waits, or what would become of one if it were submitted now."""

    state: JobState
    reason: str
    is_blocked: bool = False
    """The job waits for something other than room, such as another job or its user's limit."""
    starts_on: list[str] = []
    """For `plan`, the nodes on which the job's first task would start at once."""
    nodes: list[NodeGroup] = []
    ahead: list[JobAhead] = []
    """The first few of the `jobs_ahead`: jobs that want the same nodes and go first."""
    jobs_ahead: int = 0
    expected_start: float | None = None
    """When the job should start, if the queue's order does not change."""
    expectation: str = ""
    """What `expected_start` is based on, or why there is none."""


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
    """In bits per second."""
    bandwidth_used: int = 0
    resources: dict[str, int] = {}
    """The node's named resources, such as licences, and how many of each it has."""
    resources_used: dict[str, int] = {}
    ranks: int
    """How many ranks are placed on the node."""
    labels: dict[str, str]
    data: list[str] = []
    """The data sets that the node holds."""
    pool: str = "default"
    team: str | None = None
    """The team for which the node is reserved."""
    lend: bool = False
    """Whether other teams' preemptible jobs may borrow the node from `team`."""
    limited_by: str = "watched"
    """What enforces memory limits: `cgroup v2`, `cgroup v1`, or `watched` (by the agent)."""
    isolation: str = "none"
    """What isolates jobs from the agent and each other: `accounts`, `landlock` or `none`."""
    sharing: str = ""
    """Whose jobs the node takes, and whether different users' jobs may run at the same time."""
    features: list[str] = []
    """What the node's agent can do that an agent of release 0.1.0 cannot."""
    image_problem: str = ""
    """Why the node cannot run images, or else cannot pass GPUs into them."""
    committee: list[str] = []
    """The nodes whose word lets this one run on while the head is away."""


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
    """If not 0, this many bytes of output are missing here, and `data` only says so."""

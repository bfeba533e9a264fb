"""The replies of `describe` and `node`: one job or node, with all that surrounds it."""

from volery.messages.status import AttemptStatus, JobState, JobStatus, NodeStatus
from volery.wire import Message


class Relative(Message):
    """A job that another waits for, or that waits for it."""

    id: int
    relation: str
    """The option that ties the two, such as `after_any`."""
    name: str | None = None
    """This and `state` are None if the job is no longer kept."""
    state: JobState | None = None


class Asked(Message):
    """What each of a task's `ranks` takes."""

    ranks: int
    one_per_host: bool
    cpus: float
    memory_bytes: int
    gpus: int
    priority: int
    time_s: float | None


class JobDescription(Message):
    at: float
    status: JobStatus
    asked: Asked
    command: list[str] | None
    """With `…` wherever it is cut short. Only for those who may read the job's output."""
    parents: list[Relative]
    parent_count: int
    children: list[Relative]
    child_count: int
    attempts: list[AttemptStatus]
    """The latest that have ended, and then the first of those that run."""
    hosts: list[str]
    """Where it runs, or else where it ran last."""
    can_retry: bool


class Work(Message):
    """What one job runs on a node."""

    job: int
    name: str
    user: str
    ranks: int
    cpus: float
    since: float


class NodeDescription(Message):
    at: float
    status: NodeStatus
    is_held: bool
    """It is drained or quarantined, which `resume` undoes."""
    work: list[Work]

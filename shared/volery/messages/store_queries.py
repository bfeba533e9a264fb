"""What the store asks the scheduler: who may read what, and what is still needed."""

from typing import ClassVar, NamedTuple

from volery.messages import subjects
from volery.messages.files import BlobKind, Parent
from volery.wire import Message


class Query(Message):
    topic: ClassVar[str]

    @property
    def subject(self) -> str:
        return subjects.internal(self.topic)


class OnBehalf(Query):
    """Its subject names who caused it, so that it waits in a line of theirs and delays no other."""

    cause: ClassVar[str] = "user"
    """The field that has the name."""

    @property
    def subject(self) -> str:
        return subjects.internal(f"{self.topic}.{subjects.token(getattr(self, self.cause))}")


class Locate(OnBehalf):
    """Where a job's output is, from task `task` on."""

    topic = "locate"
    user: str
    job: int
    task: int
    only_this_task: bool
    attempt: int | None
    """The attempt that the user asked for, of every task."""
    resume_at: int | None
    """The attempt of `task` that the reader has come to."""
    rank: int | None
    follow: bool


class OutputSource(Message):
    """One attempt's output. `token` is None if there is nothing to read, or not yet."""

    user: str = ""
    task: int
    attempt: int
    token: str | None
    ranks: int
    over: bool
    last: bool
    """No attempt of the task will follow."""
    output_bytes: int = 0
    counts_other_ranks: bool = False
    """One rank was asked for, but only the sum over all is known."""


class Located(Message):
    sources: list[OutputSource]
    """In order. A reader leaves each but the last for the next task. Empty at the job's end."""


class CheckRank(OnBehalf):
    """Whether this rank is placed on this node."""

    topic = "vouch"
    cause = "node"
    node: str
    token: str
    rank: int


class Grant(Message):
    """What a node may read and write for a rank."""

    user: str
    job: int
    job_token: str
    task: int
    sent: list[str]
    parents: list[Parent]


class FindJob(OnBehalf):
    """Refused unless the user owns the job or is an admin."""

    topic = "job"
    user: str
    job: int


class FoundJob(Message):
    token: str


class FindQuotas(Query):
    topic = "quotas"
    users: list[str]


class Quotas(Message):
    sizes: list[int | None]
    """For each user, their limit on storage if they have one."""


class FindResults(OnBehalf):
    topic = "results"
    user: str
    job: int
    task: int
    only_this_task: bool
    checkpoint: bool = False


class FoundResults(Message):
    owner: str
    job_token: str
    ranks: int
    has_many_tasks: bool
    is_needed: bool
    """The job, or one that depends on it, has not ended."""
    attempts: list[tuple[int, str]]
    """Tasks that have results, each with the token of its last attempt."""
    next_task: int | None
    checkpoints: list[tuple[int, list[str]]] = []
    """If those were asked for: tasks, each with the names of its latest checkpoint, by rank."""
    checkpoint_dir: str | None = None


class BlobOwner(NamedTuple):
    """A blob in the store. What was sent belongs to no one job."""

    user: str
    kind: BlobKind
    name: str
    job: int = 0
    job_token: str = ""
    task: int = 0
    unasked: bool = False
    """Results that nobody asked for."""

    @property
    def key(self) -> tuple[str, BlobKind, str]:
        return self.user, self.kind, self.name


class ReviewBlobs(Query):
    topic = "review"
    claims: list[BlobOwner]


class BlobReview(Message):
    needed_until: list[float | None]
    """When the last job to need each claim ended: None if one has not, 0 if there is none."""


class Completed(Query):
    topic = "completed"
    job: int
    job_token: str
    task: int

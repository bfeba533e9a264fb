"""The request and reply of the verb `usage`. Days are those of UTC."""

from datetime import date

from volery.messages.spec import Name
from volery.wire import Message, Request


class AskUsage(Request):
    since: date | None = None
    """By default, so that the period has 30 days."""
    until: date | None = None
    """The period's last day, by default today."""
    user: Name | None = None
    """By default everyone for an admin, and otherwise oneself."""
    cursor: Name | None = None


class UserUsage(Message):
    """The first three times are of what was reserved, whether or not the job used it."""

    user: str
    cpu_s: float
    gpu_s: float
    memory_gib_s: float
    cpu_used_s: float
    """What the processes of the ranks that ended in the period really took."""
    jobs: int
    """Submitted."""
    tasks_completed: int
    tasks_failed: int


class Usage(Message):
    since: date
    until: date
    users: list[UserUsage]
    cursor: str | None = None


class AskStorage(Request):
    user: Name | None = None
    """By default everyone for an admin, and otherwise oneself."""
    cursor: Name | None = None


class UserStorage(Message):
    user: str
    files_bytes: int
    """Sent files, results and checkpoints."""
    quota_bytes: int
    """The most that those may take."""
    output_bytes: int


class Storage(Message):
    users: list[UserStorage]
    cursor: str | None = None

"""The requests and replies of the verbs `usage` and `storage`. Days are in UTC."""

from datetime import date

from volery.messages.spec import Name
from volery.wire import Message, Request


class AskUsage(Request):
    since: date | None = None
    """The first day of the period. By default the period is 30 days long."""
    until: date | None = None
    """The last day of the period, by default today."""
    user: Name | None = None
    """Only this user. By default an admin gets all users, and others get themselves."""
    cursor: Name | None = None


class UserUsage(Message):
    """One user's totals. `cpu_s`, `gpu_s` and `memory_gib_s` count what was reserved."""

    user: str
    cpu_s: float
    gpu_s: float
    memory_gib_s: float
    cpu_used_s: float
    """The CPU time actually used by the ranks that ended in the period."""
    jobs: int
    """How many jobs were submitted in the period."""
    tasks_completed: int
    tasks_failed: int


class Usage(Message):
    since: date
    until: date
    users: list[UserUsage]
    cursor: str | None = None


class AskStorage(Request):
    user: Name | None = None
    """Only this user. By default an admin gets all users, and others get themselves."""
    cursor: Name | None = None


class UserStorage(Message):
    user: str
    files_bytes: int
    """The size of the user's sent files, results and checkpoints."""
    quota_bytes: int
    """The limit on `files_bytes`."""
    output_bytes: int


class Storage(Message):
    users: list[UserStorage]
    cursor: str | None = None

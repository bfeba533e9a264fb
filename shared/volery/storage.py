"""The request and reply of the verb `storage`: what users have in the store."""

from volery.spec import Name
from volery.wire import Message, Request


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

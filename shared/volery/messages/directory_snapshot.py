"""The directory as the services copy it. It has password hashes, so only services can read it."""

from pydantic import Field

from volery.messages.directory import MemberKind
from volery.messages.protocol import OneWay
from volery.messages.store_queries import Query
from volery.wire import Message


class ReadDirectory(Query):
    topic = "roll"
    known: str | None = None
    """The version that the caller has. If it is current, the reply lists no logins."""
    start: int = 0


class Login(Message):
    kind: MemberKind
    name: str
    password_hash: str | None = Field(repr=False)
    """None if the user or node was revoked."""
    changed_at: float
    """When the hash was set or revoked. It only rises, so stale entries can be detected."""


class DirectorySnapshot(Message):
    """One page of all users and nodes that were ever added, which omits the first admin."""

    version: str
    logins: list[Login]
    next_start: int | None = None
    """The `start` of the next page, or None on the last page."""
    rates: dict[str, float] = Field(default_factory=dict)
    """The requests per second allowed to each user who has a limit of their own."""
    default_rate: float | None = None
    admins: frozenset[str] = frozenset()


class CheckHost(Query):
    """Asks whether the node may report for this host. If not, the reply is `denied`."""

    topic = "host"
    node: str
    host: str


class DirectoryChanged(OneWay):
    kind = "roll-changed"

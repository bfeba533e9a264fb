"""The directory as services see it, hashes included. It never leaves the services' account."""

from pydantic import Field

from volery.messages.directory import MemberKind
from volery.messages.protocol import OneWay
from volery.messages.store_queries import Query
from volery.wire import Message


class ReadDirectory(Query):
    topic = "roll"
    known: str | None = None
    """If this is still the version, the answer has no logins."""
    start: int = 0


class Login(Message):
    kind: MemberKind
    name: str
    password_hash: str | None = Field(repr=False)
    """None once revoked."""
    changed_at: float
    """When the hash was last set or revoked. It only rises, so it tells an older log's word."""


class DirectorySnapshot(Message):
    """All who were ever added. The first admin is not among them."""

    version: str
    logins: list[Login]
    next_start: int | None = None
    rates: dict[str, float] = Field(default_factory=dict)
    """The requests a second of the users who have a limit of their own."""
    default_rate: float | None = None
    admins: frozenset[str] = frozenset()


class CheckHost(Query):
    """Whether this node may speak for this host. If not, the answer is `denied`."""

    topic = "host"
    node: str
    host: str


class DirectoryChanged(OneWay):
    kind = "roll-changed"

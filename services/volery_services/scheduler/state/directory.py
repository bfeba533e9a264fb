"""The users and nodes as the scheduler holds them. These classes are also the snapshot's format."""

from dataclasses import dataclass, field
from typing import NamedTuple

from volery.errors import VoleryError
from volery.messages.directory import Limits, Member, MemberKind

UNLISTED = 1
"""The number of users who are not listed. The first admin has 0, and the others follow."""


@dataclass(frozen=True, slots=True)
class Entry:
    member: Member
    password_hash: str | None = field(repr=False)
    """None for the first admin. It is kept after a revocation, to know a late resend by."""
    changed_at: float = 0
    """When it was given its hash, or revoked."""
    number: int = 0
    """Tells the user's jobs from all others' on a node. It stays with the name."""


class Caller(NamedTuple):
    name: str
    is_admin: bool

    def may_see(self, owner: str) -> bool:
        return self.is_admin or self.name == owner


@dataclass(slots=True)
class Directory:
    """A name that the bus lets in and that is not listed is an ordinary user, or any node."""

    first_admin: str | None = None
    """Named by the leader's configuration, so that no change here can lock everybody out."""
    defaults: Limits = field(default_factory=Limits)
    users: dict[str, Entry] = field(default_factory=dict)
    nodes: dict[str, Entry] = field(default_factory=dict)
    version: int = 0
    last_number: int = 0
    """The highest user number that was given out or skipped. Release 0.1.0 did not store it."""

    @property
    def next_number(self) -> int:
        return max(self.last_number, UNLISTED + len(self.users)) + 1

    def of_kind(self, kind: MemberKind) -> dict[str, Entry]:
        return self.users if kind == "user" else self.nodes

    def user(self, name: str) -> Member:
        member = entry.member if (entry := self.users.get(name)) else Member(kind="user", name=name)
        if name == self.first_admin:
            return member.model_copy(update={"admin": True, "revoked_at": None})
        return member

    def caller(self, name: str) -> Caller:
        """The bus shuts a revoked user out too, but a moment later."""
        if self.has_revoked("user", name):
            raise VoleryError("denied", f"user {name} has been revoked")
        entry = self.users.get(name)
        return Caller(name, name == self.first_admin or bool(entry and entry.member.admin))

    def account_of(self, user: str) -> str | None:
        return entry.member.account if (entry := self.users.get(user)) else None

    def number_of(self, user: str) -> int:
        if user == self.first_admin:
            return 0
        return entry.number if (entry := self.users.get(user)) else UNLISTED

    def is_personal_to(self, user: str) -> bool:
        """Whether the cluster is this user's alone: nobody and no node was ever added."""
        return user == self.first_admin and not self.nodes and self.users.keys() <= {user}

    def limits_of(self, user: str) -> Limits:
        entry = self.users.get(user)
        return entry.member.limits.over(self.defaults) if entry else self.defaults

    def rate_of(self, user: str) -> float | None:
        own = entry.member.limits.requests_per_s if (entry := self.users.get(user)) else None
        return own or self.defaults.requests_per_s

    def has_revoked(self, kind: MemberKind, name: str) -> bool:
        if kind == "user" and name == self.first_admin:
            return False
        entry = self.of_kind(kind).get(name)
        return entry is not None and entry.member.revoked_at is not None

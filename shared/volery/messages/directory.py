"""Who is on the bus and what they may use: the requests and replies of the admins' verbs."""

from typing import Annotated, Literal

from pydantic import Field

from volery import limits
from volery.messages.spec import Name, Priority
from volery.units import Bytes, StoredSize
from volery.wire import Message, Request

MemberKind = Literal["user", "node"]
UserName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
PasswordHash = Annotated[str, Field(pattern=r"^\$2[ab]\$04\$[./A-Za-z0-9]{53}$")]
"""bcrypt. Passwords are random, and a higher cost would only let a stranger keep the bus busy."""
Account = Annotated[
    str, Field(pattern=r"^([A-Za-z_][A-Za-z0-9_.@-]{0,63}|[0-9]{1,10}(:[0-9]{1,10})?)$")
]
"""A Unix account: a name, `UID` or `UID:GID`."""
_Whole = Annotated[int, Field(ge=0, lt=1 << 48)]


class Limits(Message):
    """None is no limit. Among a user's own limits, it leaves the cluster's default in force."""

    cpus: float | None = None
    """In use at once, like `memory` and `gpus`."""
    memory: StoredSize | None = None
    gpus: int | None = None
    priority: int | None = None
    """The highest that a job may have."""
    storage: StoredSize | None = None
    """Sent files, results and checkpoints in the store. By default it is `file_quota`."""
    queued_jobs: int | None = None
    """Jobs that have not ended. An array is one."""
    requests_per_s: float | None = None
    """To each service."""

    def changed_by(self, changes: "Limits") -> "Limits":
        """With each field that `changes` was given, even as None."""
        return self.model_copy(update={f: getattr(changes, f) for f in changes.model_fields_set})

    def over(self, defaults: "Limits") -> "Limits":
        return defaults.model_copy(update={f: value for f, value in self if value is not None})


class NewLimits(Limits):
    """Limits in a request. Those that are stored are not held to these bounds again."""

    cpus: Annotated[float, Field(ge=0, le=limits.CPUS * limits.TOPOLOGY_NODES)] | None = None
    memory: Bytes | None = None
    gpus: _Whole | None = None
    priority: Priority | None = None
    storage: Bytes | None = None
    queued_jobs: _Whole | None = None
    requests_per_s: Annotated[float, Field(ge=1, le=1e9)] | None = None


class Member(Message):
    """A user or a node in the directory."""

    kind: MemberKind
    name: str
    admin: bool = False
    account: str | None = None
    limits: Limits = Limits()
    """A user's own, without the defaults."""
    host: str | None = None
    """The only host that a node may claim."""
    added_at: float | None = None
    """None for the first admin, and for a name that was revoked without being listed."""
    revoked_at: float | None = None


class Identity(Message):
    """The answer to `whoami`."""

    name: str
    admin: bool
    account: str | None
    limits: Limits
    """Those in force, defaults included."""
    now: float
    """By the scheduler's clock, which starts each term from the wall clock of its host."""


class WhoAmI(Request):
    pass


class AddUser(Request):
    """A resend is known by its hash."""

    user: UserName
    password_hash: PasswordHash = Field(repr=False)
    """By bcrypt at cost 4, of a random password that the caller has made."""
    admin: bool = False
    account: Account | None = None
    limits: NewLimits = NewLimits()
    inherit: bool = False
    """Needed if jobs are kept under the name, since they become the new holder's."""


class SetUser(Request):
    """Only the fields that are sent change, also within `limits`."""

    user: UserName
    password_hash: PasswordHash | None = Field(default=None, repr=False)
    admin: bool | None = None
    account: Account | None = None
    limits: NewLimits = NewLimits()


class RevokeUser(Request):
    user: UserName
    unlisted: bool = False
    """Even if the directory lacks the name: after a restore, the bus may know more than it."""


class SetDefaults(Request):
    """Only the limits that are sent change."""

    limits: NewLimits


class AddNode(Request):
    node: Name
    password_hash: PasswordHash = Field(repr=False)
    host: Name | None = None
    replace: bool = False
    """Give a node that exists a new password."""


class RevokeNode(Request):
    node: Name
    unlisted: bool = False


class ListMembers(Request):
    kind: MemberKind
    cursor: Name | None = None


class MemberPage(Message):
    """By name. Send `cursor` back for the next page; it is null on the last."""

    members: list[Member]
    defaults: Limits
    cursor: str | None

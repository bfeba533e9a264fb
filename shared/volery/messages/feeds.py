"""The requests and replies of the two feeds: each user's job changes, and the audit."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from volery import limits
from volery.messages.api import PageSize, WaitSeconds
from volery.messages.spec import Name
from volery.messages.status import JobState
from volery.wire import Message, Request

Cursor = Annotated[str, Field(pattern=r"^[0-9]{1,18}$")]
UnixTime = Annotated[float, Field(ge=0, lt=1e11)]


class ReadChanges(Request):
    """With neither `cursor` nor `since`, the feed starts at the oldest change that is kept."""

    cursor: Cursor | None = None
    """Read on after this. The error `expired` means that changes since then are lost."""
    since: UnixTime | None = None
    """Start at this time, in place of a cursor."""
    wait_s: WaitSeconds = 10
    """How long to wait if there is no change yet."""
    limit: PageSize = limits.PAGE_ITEMS

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.cursor is not None and self.since is not None:
            raise ValueError("since: cannot be combined with cursor")
        return self


class Change(Message):
    """A job entered a state, or a job that was enqueued or scheduled was `refused`."""

    cursor: str
    """Reads on after this change."""
    at: float
    id: int | None
    """None if the job was refused."""
    name: str
    key: str | None
    tags: dict[str, str]
    state: JobState | Literal["refused"]
    reason: str
    exit_code: int | None
    error: str | None = None
    """For a refusal, the error's code."""
    seq: int | None = None
    """For a refusal of an enqueued job, the `seq` with which that was acknowledged."""

    @property
    def ended(self) -> bool:
        return self.state == "refused" or self.state.ended


class ChangePage(Message):
    """Changes, oldest first. `cursor` reads on after them, and is never null."""

    changes: list[Change]
    cursor: str


class ReadAudit(Request):
    since: UnixTime = 0
    user: Name | None = None
    """Only what this user did."""
    cursor: Cursor | None = None


class AuditEntry(Message):
    at: float
    user: str
    """Who acted: a user, or `volery-cluster` for the cluster itself."""
    action: str
    """The verb, or else `join` or `restore`."""
    target: str
    """What it acted on, such as `job 12` or `user bob`."""
    details: str
    """A job's name, or the request's other fields as JSON, without passwords and secrets."""


class AuditPage(Message):
    """Entries, oldest first. Send `cursor` back for the next page; it is null on the last."""

    entries: list[AuditEntry]
    cursor: str | None
    incomplete_until: float | None
    """Set if entries that were asked for have been dropped for room: the time of the latest."""

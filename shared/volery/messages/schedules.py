"""The requests and replies about schedules, which submit a job again and again."""

from typing import Literal, Self

from pydantic import Field, model_validator

from volery.messages.spec import DEPENDENCY_FIELDS, JobSpec, Name
from volery.wire import Message, Request

Overlap = Literal["skip", "allow"]

TAG = "schedule"
"""Each job of a schedule has this tag, with the schedule's name."""
TICK_VARIABLE = "VOLERY_TICK"

_FOR_ONE_JOB_ONLY = ("key", "begin", "stdin", *DEPENDENCY_FIELDS)


class AboutSchedule(Request):
    schedule: Name
    """The schedule's name. Each user has their own."""


class ChooseSchedule(AboutSchedule):
    user: Name | None = None
    """Whose schedule it is, by default the caller's. Only an admin may name another user."""


class AddSchedule(AboutSchedule):
    """Adds a schedule. Sending the same one again changes nothing."""

    cron: Name
    """Minute, hour, day, month and weekday, as in a crontab. A sixth field first is the second."""
    timezone: Name = "UTC"
    """A name such as `Europe/Paris`."""
    overlap: Overlap = "skip"
    """Whether a tick makes a job while that of an earlier one has not ended."""
    job: JobSpec = Field(repr=False)
    replace: bool = False
    """Replace a different schedule of this name."""

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        for field in _FOR_ONE_JOB_ONLY:
            if getattr(self.job, field):
                raise ValueError(f"{field}: a schedule's job cannot have it")
        return self


class ListSchedules(Request):
    cursor: tuple[Name, Name] | None = None


class ScheduleStatus(Message):
    name: str
    user: str
    command: str
    """The start of its job's command line, for people to read."""
    cron: str
    timezone: str
    overlap: Overlap
    next_at: float | None
    """The time of the next tick, or None while the schedule is paused."""
    last_job: int | None
    last_tick: str
    """What the latest tick did, or nothing if there has been none."""
    warning: str | None = None
    """In the reply to `add-schedule`, why its job fits no present node."""


class SchedulePage(Message):
    """Schedules by user and name. Only admins see other users'."""

    schedules: list[ScheduleStatus]
    cursor: tuple[str, str] | None

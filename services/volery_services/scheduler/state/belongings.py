"""What users keep in the scheduler besides jobs: secrets and schedules. Snapshots store them."""

from dataclasses import dataclass

from volery.messages.schedules import Overlap
from volery.messages.stored_job import StoredJob
from volery.wire import Base64Bytes


@dataclass(frozen=True, slots=True)
class Secret:
    sealed: Base64Bytes
    set_at: float


@dataclass(frozen=True, slots=True)
class Schedule:
    cron: str
    timezone: str
    overlap: Overlap
    spec: StoredJob
    next_at: float | None
    """The time of the next tick, or None while the schedule is paused."""
    last_job: int | None = None
    last_tick: str = ""

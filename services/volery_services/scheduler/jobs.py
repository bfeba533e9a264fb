"""A job as the scheduler holds it. These classes are also the snapshot's format."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from volery import limits
from volery.indices import Indices
from volery.protocol import RankEnd, RankStart, rank_key
from volery.spec import JobSpec
from volery.status import JobState
from volery.timing import Grace
from volery_services.scheduler.tasks import Ending, TaskTable

_ONE_TASK = Indices([range(1)])
_REPLICAS = Indices([range(limits.REPLICAS)])


class Fault(StrEnum):
    """Whose doing the end of an attempt was, which decides the budget that pays for it."""

    TASK = "task"
    NODE = "node"
    EVICTION = "eviction"
    NOBODY = "nobody"
    """It was cancelled, or never started."""


class Blame(NamedTuple):
    fault: Fault
    reason: str
    exit_code: int | None = None


@dataclass(slots=True)
class Rank:
    node: str
    host: str
    start: RankStart | None = None
    healthy: bool = False
    end: RankEnd | None = None


@dataclass(slots=True)
class Attempt:
    job: int
    task: int
    number: int
    token: str
    placed_at: float
    grace: Grace
    ranks: list[Rank]
    diameter_us: float | None = None
    measured_at: float | None = None
    stopping: Blame | None = None
    ended_at: float | None = None
    outcome: Ending | None = None

    def key(self, rank: int) -> str:
        return rank_key(self.token, rank)

    @property
    def has_started(self) -> bool:
        return any(rank.start for rank in self.ranks)

    @property
    def is_over(self) -> bool:
        return all(rank.end for rank in self.ranks)

    @property
    def output_bytes(self) -> int:
        return sum(rank.end.output_bytes for rank in self.ranks if rank.end)


@dataclass(frozen=True, slots=True)
class Setback:
    """The record of a task that has needed another attempt."""

    reason: str = ""
    failures: int = 0
    losses: int = 0
    not_before: float = 0
    failed_on: tuple[tuple[str, float], ...] = ()
    """The nodes where it failed lately, and when."""


@dataclass
class Job:
    """A task that waits for its first attempt takes no memory: `cursor` walks over those."""

    id: int
    token: str
    user: str
    spec: JobSpec
    submitted_at: float
    size: int
    awaited: set[int] = field(default_factory=set)
    """The parents that have yet to end."""
    cursor: int = 0
    running: dict[int, Attempt] = field(default_factory=dict)
    setbacks: dict[int, Setback] = field(default_factory=dict)
    table: TaskTable = field(default_factory=TaskTable)
    history: list[Attempt] = field(default_factory=list)
    abandoned: Ending | None = None
    """The ending of every task that has none of its own and is not running."""
    started_at: float | None = None
    ended_at: float | None = None

    @cached_property
    def indices(self) -> Indices:
        return indices_of(self.spec)

    @property
    def next_fresh(self) -> int | None:
        """The next task that has never been placed."""
        return self.indices[self.cursor] if self.cursor < self.size and not self.abandoned else None

    def advance(self) -> None:
        while (task := self.next_fresh) is not None and (
            task in self.running or task in self.setbacks or self.table[self.cursor].ending
        ):
            self.cursor += 1

    def has_task(self, task: int) -> bool:
        return task in self.indices and self.indices.position(task) < self.size

    def waits_to_rerun(self, task: int) -> bool:
        return task in self.setbacks and task not in self.running

    @property
    def is_finished(self) -> bool:
        exhausted = self.table.ended == self.size and not self.spec.service
        return not self.running and (exhausted or self.abandoned is not None)

    @property
    def idle_tasks(self) -> int:
        """Tasks that have no ending of their own and no attempt."""
        placed = sum(map(self.has_task, self.running)) if self.spec.service else len(self.running)
        return self.size - self.table.ended - placed

    def endings(self) -> Counter[Ending]:
        endings = Counter(dict(zip(self.table.endings, self.table.counts, strict=True)))
        if self.abandoned and (self.idle_tasks or not self.size):
            endings[self.abandoned] += self.idle_tasks
        return endings

    @property
    def state(self) -> JobState:
        if self.ended_at is not None:
            states = {ending.state for ending in self.endings()}
            if self.abandoned and self.abandoned.state in states:
                return self.abandoned.state
            return next((s for s in _WORST_FIRST if s in states), JobState.COMPLETED)
        if not self.running:
            return JobState.QUEUED
        under_way = self.table.ended or any(a.has_started for a in self.running.values())
        return JobState.RUNNING if under_way else JobState.SCHEDULED


_WORST_FIRST = (JobState.FAILED, JobState.CANCELLED)


def indices_of(spec: JobSpec) -> Indices:
    if spec.service:
        return _REPLICAS
    return Indices.parse(spec.array) if spec.array else _ONE_TASK


def size_of(spec: JobSpec) -> int:
    if spec.service:
        return 1 if spec.replicas is None else spec.replicas
    return len(indices_of(spec))

"""A job as the scheduler holds it. These classes are also the snapshot's format."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from volery.indices import Indices
from volery.messages.features import Feature, needed_by
from volery.messages.protocol import RankEnd, RankReady, RankStart, Rendezvous, Storing, rank_key
from volery.messages.status import JobState
from volery.messages.stored_job import JobFields, StoredJob
from volery.messages.timing import Grace
from volery_services.scheduler.state import resources
from volery_services.scheduler.state.effort import Effort
from volery_services.scheduler.state.tasks import Ending, Origin, TaskTable

_ONE_TASK = Indices([range(1)])
_REPLICAS = Indices([range(1 << 31)])  # A stored service is not held to the present limit.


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
    cost: float
    """What it counts for in its user's share, in CPUs."""
    ready: RankReady | None = None
    commits: dict[int, str] = field(default_factory=dict)
    """The refs of its checkpoints that other ranks have yet to commit, by number."""
    start: RankStart | None = None
    healthy: bool = False
    storing: Storing | None = None
    end: RankEnd | None = None

    @property
    def has_exited(self) -> bool:
        return bool(self.end or self.storing)


@dataclass(slots=True)
class Attempt:
    job: int
    task: int
    number: int
    token: str
    placed_at: float
    grace: Grace
    ranks: list[Rank]
    seated_at: float | None
    """When it got its room. None while it waits in a node's line."""
    was_sent_ahead: bool = False
    diameter_us: float | None = None
    measured_at: float | None = None
    restores: list[str] | None = None
    """The checkpoint that it starts from."""
    whole: int = 0
    """The number of its own latest checkpoint that counts."""
    first_commit_at: float | None = None
    note: str = ""
    """What earlier attempts had made and this one had to start without."""
    muster: Rendezvous | None = None
    departed: int | None = None
    """The first rank to end."""
    stopping: Blame | None = None
    cancelled: Ending | None = None
    ended_at: float | None = None
    outcome: Ending | None = None

    def key(self, rank: int) -> str:
        return rank_key(self.token, rank)

    def seated_s(self, now: float) -> float:
        return 0 if self.seated_at is None else now - self.seated_at

    @property
    def has_started(self) -> bool:
        return any(rank.start for rank in self.ranks)

    @property
    def is_failed_gang(self) -> bool:
        """Whether its ranks are being stopped for a fault, so that none can complete the task."""
        is_faulty = self.stopping is not None and self.stopping.fault is not Fault.NOBODY
        return is_faulty and len(self.ranks) > 1

    @property
    def is_over(self) -> bool:
        return all(rank.end for rank in self.ranks)

    @property
    def ends(self) -> list[RankEnd]:
        return [rank.end for rank in self.ranks if rank.end]

    @property
    def output_bytes(self) -> int:
        return sum(end.output_bytes for end in self.ends)


@dataclass(frozen=True, slots=True)
class Setback:
    """The record of a task that has needed another attempt."""

    reason: str = ""
    failures: int = 0
    losses: int = 0
    not_before: float = 0
    failed_on: tuple[tuple[str, float], ...] = ()
    """The nodes where it failed lately, and when."""


class Moment(NamedTuple):
    """On both of the clocks by which waiting is measured."""

    at: float
    turnovers: float


@dataclass
class Job:
    """A task that waits for its first attempt has no object: `cursor` walks over those."""

    id: int
    token: str
    user: str
    spec: StoredJob
    submitted_at: float
    size: int
    queued: Moment
    """When it became ready for a node, or last was given one."""
    awaited: set[int] = field(default_factory=set)
    """The parents that have yet to end."""
    cursor: int = 0
    """The position of the first task that is ready."""
    running: dict[int, Attempt] = field(default_factory=dict)
    lined_up: int = 0
    """How many of those were sent ahead, and have no seat yet."""
    storing: set[int] = field(default_factory=set)
    """The tasks whose ranks have all exited, and that hold no room while files are stored."""
    setbacks: dict[int, Setback] = field(default_factory=dict)
    table: TaskTable = field(default_factory=TaskTable)
    history: list[Attempt] = field(default_factory=list)
    checkpoints: dict[int, list[list[str]]] = field(default_factory=dict)
    """By task, its latest checkpoints, oldest first, each with a ref for each committing rank."""
    restart_notes: dict[int, str] = field(default_factory=dict)
    """By task, the note for its later attempts."""
    checkpoints_have_results: bool = False
    effort: Effort | None = None
    has_results: bool = False
    retry_key: str | None = None
    abandoned: Ending | None = None
    """The ending of every task that has none of its own and is not running."""
    started_at: float | None = None
    ended_at: float | None = None

    @cached_property
    def indices(self) -> Indices:
        return indices_of(self.spec)

    @cached_property
    def asked(self) -> resources.Amounts:
        return resources.asked_by(self.spec)

    @cached_property
    def parents(self) -> frozenset[int]:
        return frozenset(self.spec.parents)

    @cached_property
    def special(self) -> frozenset[str]:
        return frozenset(filter(resources.is_special, self.asked))

    @cached_property
    def features(self) -> frozenset[Feature]:
        """What an agent must support to run it."""
        # A job that 0.1.0 stored has been running on agents of that release, and may go on.
        needed = needed_by(self.spec) if self.spec.named_placeholders else set()
        if self.checkpoints_have_results:
            needed.add(Feature.CHECKPOINTS)
        return frozenset(needed)

    @cached_property
    def needs(self) -> Hashable:
        """Equal for jobs that fit in exactly the same places."""
        spec = self.spec
        return (
            frozenset(self.asked.items()),
            (frozenset(spec.require.items()), spec.require_data, spec.prefer_data, self.features),
            (spec.ranks, spec.nodes, spec.single_host, spec.exclusive),
            (spec.within, spec.near, spec.anywhere),
            spec.service and self.id,
            self.user,
        )

    @cached_property
    def limit_s(self) -> float | None:
        return self.spec.time.total_seconds() if self.spec.time and not self.spec.service else None

    @cached_property
    def fixed_grace_s(self) -> float | None:
        return None if self.spec.grace is None else self.spec.grace.total_seconds()

    @property
    def seats(self) -> int:
        return len(self.running) - self.lined_up - len(self.storing)

    def seated(self) -> Iterator[Attempt]:
        return (attempt for attempt in self.running.values() if attempt.seated_at is not None)

    @property
    def name(self) -> str:
        spec = self.spec
        return spec.name or ("script" if spec.script else os.path.basename(spec.command[0])[:64])

    @cached_property
    def width(self) -> float:
        """The CPUs of one task."""
        return self.spec.cpus * self.spec.rank_count

    @cached_property
    def goes_anywhere(self) -> bool:
        """Whether distances mean nothing to it."""
        return self.spec.rank_count == 1 and not self.spec.exclusive and self.spec.near is None

    @property
    def startable(self) -> int:
        """How many tasks would start if there were room."""
        ready = 0 if self.awaited or self.abandoned else self.idle_tasks - self.table.blocked
        return min(ready, (self.spec.max_running or self.size) - len(self.running))

    @property
    def next_fresh(self) -> int | None:
        """The next task that is ready and has had no setback."""
        return self.indices[self.cursor] if self.cursor < self.size and not self.abandoned else None

    def fresh(self) -> Iterator[int]:
        """That task, and those like it that follow."""
        position = self.cursor
        while position < self.size:
            yield self.indices[position]
            position = self.table.first_ready(position + 1)

    @property
    def is_throttled(self) -> bool:
        return self.spec.max_running is not None and len(self.running) >= self.spec.max_running

    def advance(self, back_to: int | None = None) -> None:
        start = self.cursor if back_to is None else min(self.cursor, back_to)
        self.cursor = self.table.first_ready(start)

    def ending_of(self, task: int) -> Ending | None:
        own = self.table[self.indices.position(task)].ending
        return own or (None if task in self.running else self.abandoned)

    def has_task(self, task: int) -> bool:
        return task in self.indices and self.indices.position(task) < self.size

    def waits_for_room(self, now: float) -> bool:
        """Whether that is all that one of its tasks waits for."""
        reruns = (setback for task, setback in self.setbacks.items() if task not in self.running)
        is_ready = self.next_fresh is not None or any(s.not_before <= now for s in reruns)
        return is_ready and self.startable > 0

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

    @property
    def queued_tasks(self) -> int:
        """As users count them: also those that wait on a node."""
        return self.lined_up + (0 if self.abandoned else self.idle_tasks)

    def endings(self) -> Counter[Ending]:
        endings = Counter(
            {tally.ending: tally.count for tally in self.table.tallies if tally.count}
        )
        if self.abandoned and (self.idle_tasks or not self.size):
            endings[self.abandoned] += self.idle_tasks
        return endings

    @property
    def state(self) -> JobState:
        if self.ended_at is not None:
            return self._outcome
        if not self.running:
            return JobState.QUEUED
        under_way = self.table.ended or any(a.has_started for a in self.running.values())
        return JobState.RUNNING if under_way else JobState.SCHEDULED

    def note_checkpointed_results(self) -> None:
        self.checkpoints_have_results = True
        for derived in ("features", "needs"):
            vars(self).pop(derived, None)

    def reopen(self) -> None:
        self.abandoned = self.ended_at = None
        vars(self).pop("_outcome", None)

    @cached_property
    def _outcome(self) -> JobState:
        """Kept, since a list of the jobs in one state asks every job."""
        states = {ending.state for ending in self.endings()}
        was_stopped = self.abandoned and self.abandoned.origin is not Origin.MAX_FAILS
        if was_stopped and JobState.CANCELLED in states:
            return JobState.CANCELLED
        return next((s for s in _WORST_FIRST if s in states), JobState.COMPLETED)


_WORST_FIRST = (JobState.FAILED, JobState.CANCELLED)


def indices_of(spec: JobFields) -> Indices:
    if spec.service:
        return _REPLICAS
    if spec.line_count:
        return Indices([range(spec.line_count)])
    return Indices.from_stored(spec.array) if spec.array else _ONE_TASK


def size_of(spec: JobFields) -> int:
    if spec.service:
        return 1 if spec.replicas is None else spec.replicas
    return len(indices_of(spec))

"""A job and its tasks. Snapshots store their fields, under the alias if there is one."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import Field

from volery.indices import Indices
from volery.messages.features import Feature
from volery.messages.status import JobEnd, JobState
from volery.messages.stored_job import JobFields, StoredJob
from volery_services.scheduler.state import naming
from volery_services.scheduler.state.attempt import Attempt, RetryState
from volery_services.scheduler.state.directory import Caller
from volery_services.scheduler.state.requirements import Requirements
from volery_services.scheduler.state.revisions import Revision, Updates
from volery_services.scheduler.state.tasks import Ending, Origin, TaskTable

_ONE_TASK = Indices([range(1)])
_REPLICAS = Indices([range(1 << 31)])  # A stored service is not held to the present limit.


@dataclass(slots=True)
class SpeedupMeter:
    """Measures a job's parallel speed-up. Its workers are an array's tasks or a gang's ranks."""

    work_s: float = 0
    """The time that a single worker would have needed for the completed work."""
    active_s: float = 0
    """The total time, until `at`, during which at least one task of the job was placed."""
    at: float = 0
    workers: int = 0
    most_workers: int = 0

    @property
    def speedup(self) -> float | None:
        if not (self.work_s and self.active_s):
            return None
        return round(min(self.work_s / self.active_s, self.most_workers), 3)

    @property
    def efficiency(self) -> float | None:
        return self.speedup and round(self.speedup / self.most_workers, 3)

    def set_workers(self, workers: int, at: float) -> None:
        self.active_s += at - self.at if self.workers else 0
        self.workers, self.most_workers, self.at = workers, max(self.most_workers, workers), at


class WaitClocks(NamedTuple):
    """A point in time on both clocks that measure waiting: wall time and `Head.virtual_time`."""

    at: float
    virtual_time: float


@dataclass
class Job:
    """A job and its tasks. Only a placed task has an object; `table` describes all the others."""

    id: int
    token: str
    user: str
    spec: StoredJob
    submitted_at: float
    size: int
    queued: WaitClocks
    """When the job became ready to run, or when it last had a task placed."""
    awaited: set[int] = field(default_factory=set)
    """The parents that have yet to end."""
    cursor: int = 0
    """The position in `table` of the first task that is ready."""
    running: dict[int, Attempt] = field(default_factory=dict)
    prefetched: Annotated[int, Field(alias="lined_up")] = 0
    """The number of attempts in `running` that wait in a prefetch queue."""
    storing: set[int] = field(default_factory=set)
    """The tasks whose ranks have all exited, and are only storing their files."""
    reruns: Annotated[dict[int, RetryState], Field(alias="setbacks")] = field(default_factory=dict)
    """The retry state of each task that has been requeued and has not ended."""
    table: TaskTable = field(default_factory=TaskTable)
    history: list[Attempt] = field(default_factory=list)
    checkpoints: dict[int, list[list[str]]] = field(default_factory=dict)
    """Each task's latest checkpoints, oldest first. A checkpoint has a ref per committing rank."""
    restart_notes: dict[int, str] = field(default_factory=dict)
    """For each task, the `Attempt.note` that its next attempt gets."""
    checkpoints_have_results: bool = False
    effort: SpeedupMeter | None = None
    has_results: bool = False
    retry_key: str | None = None
    abandoned: Ending | None = None
    """Set once no more tasks will be placed. It is the ending of all tasks that still waited."""
    started_at: float | None = None
    ended_at: float | None = None
    begins_at: float | None = None
    """The time that `begin` names, until that has come."""
    previous_end: JobEnd | None = None
    """How the job had ended when it was last retried."""
    lost_inputs: str | None = None
    """The digest of its `inputs`, if they were dropped for room after it had ended."""
    team: str | None = None
    """Its user's team. An ended job stays with the team that it ended in."""
    has_moved: bool = False
    """Whether it has changed teams. Only the team that it was submitted in may ever read it."""
    held_by: str | None = None
    updates: Updates | None = None
    image_digests: dict[str, str] | None = None
    """The pinned digest of each image that its specs name. A service's update may name another."""

    @cached_property
    def indices(self) -> Indices:
        return indices_of(self.spec)

    @cached_property
    def parents(self) -> frozenset[int]:
        return frozenset(self.spec.parents)

    @cached_property
    def requirements(self) -> Requirements:
        return self.requirements_under(self.spec)

    def requirements_under(self, spec: StoredJob) -> Requirements:
        features = {Feature.CHECKPOINTS} if self.checkpoints_have_results else set()
        if self.revision or self.was_retimed:
            features.add(Feature.UPDATES)
        return Requirements.of(self.id, self.user, self.team, spec, features)

    @property
    def revision(self) -> int:
        return self.updates.revision if self.updates else 0

    @property
    def was_retimed(self) -> bool:
        return self.updates is not None and self.updates.was_retimed

    @property
    def earlier(self) -> Mapping[int, Revision]:
        """The earlier revisions that some of its tasks still run."""
        return self.updates.earlier if self.updates else {}

    def spec_at(self, revision: int) -> StoredJob:
        """Return the spec of a revision that is current, or that some task still runs."""
        earlier = self.updates and self.updates.earlier.get(revision)
        return earlier.spec if earlier else self.spec

    def requirements_at(self, revision: int) -> Requirements:
        spec = self.spec_at(revision)
        return self.requirements if spec is self.spec else self.requirements_under(spec)

    @property
    def specs_in_use(self) -> list[StoredJob]:
        """Every spec that its tasks run or may come to run."""
        fallback = [self.updates.fallback] if self.updates and self.updates.fallback else []
        return [self.spec, *fallback, *(revision.spec for revision in self.earlier.values())]

    def digest_of(self, image: str | None) -> str | None:
        return self.image_digests.get(image) if self.image_digests and image else None

    def pin_image(self, image: str, digest: str) -> None:
        """Pin an image, and forget the digests of those that the job no longer names."""
        named = {spec.image for spec in self.specs_in_use}
        kept = {name: it for name, it in (self.image_digests or {}).items() if name in named}
        self.image_digests = kept | {image: digest}

    def replace_spec(self, spec: StoredJob) -> None:
        self.spec = spec
        for cached in ("requirements", "limit_s", "width", "name"):
            vars(self).pop(cached, None)

    @cached_property
    def limit_s(self) -> float | None:
        return self.spec.time.total_seconds() if self.spec.time and not self.spec.service else None

    @cached_property
    def fixed_grace_s(self) -> float | None:
        return None if self.spec.grace is None else self.spec.grace.total_seconds()

    @property
    def allocated_tasks(self) -> int:
        """The number of tasks that hold resources on nodes."""
        return len(self.running) - self.prefetched - len(self.storing)

    def allocated(self) -> Iterator[Attempt]:
        return (attempt for attempt in self.running.values() if attempt.allocated_at is not None)

    @cached_property
    def name(self) -> str:
        return naming.name_of(self.spec)

    @cached_property
    def width(self) -> float:
        """The CPUs that one task uses, over all its ranks."""
        return self.spec.cpus * self.spec.rank_count

    @property
    def is_held_back(self) -> bool:
        """Whether the whole job waits for its parents, its `begin`, or a release."""
        return bool(self.awaited or self.held_by) or self.begins_at is not None

    @property
    def startable(self) -> int:
        """The number of tasks that would start now if there were room."""
        ready = 0 if self.is_held_back or self.abandoned else self.idle_tasks - self.table.blocked
        return min(ready, (self.spec.max_running or self.size) - len(self.running))

    @property
    def next_fresh(self) -> int | None:
        """The index of the next ready task that is not a rerun, or None if there is none."""
        return self.indices[self.cursor] if self.cursor < self.size and not self.abandoned else None

    def fresh(self) -> Iterator[int]:
        """Yield the indices of all ready tasks that are not reruns, in order."""
        position = self.cursor
        while position < self.size:
            yield self.indices[position]
            position = self.table.first_ready(position + 1)

    @property
    def is_throttled(self) -> bool:
        return self.spec.max_running is not None and len(self.running) >= self.spec.max_running

    def advance(self, back_to: int | None = None) -> None:
        """Move `cursor` to the first ready task. Pass the position of one that became ready."""
        start = self.cursor if back_to is None else min(self.cursor, back_to)
        self.cursor = self.table.first_ready(start)

    def ending_of(self, task: int) -> Ending | None:
        own = self.table[self.indices.position(task)].ending
        return own or (None if task in self.running else self.abandoned)

    def has_tags(self, tags: dict[str, str]) -> bool:
        return tags.items() <= self.spec.tags.items()

    def has_task(self, task: int) -> bool:
        return task in self.indices and self.indices.position(task) < self.size

    def waits_for_room(self, now: float) -> bool:
        """Return whether some task lacks nothing but free resources in order to start."""
        reruns = (retry for task, retry in self.reruns.items() if task not in self.running)
        is_ready = self.next_fresh is not None or any(s.not_before <= now for s in reruns)
        return is_ready and self.startable > 0

    def waits_to_rerun(self, task: int) -> bool:
        return task in self.reruns and task not in self.running

    @property
    def is_finished(self) -> bool:
        exhausted = self.table.ended == self.size and not self.spec.service
        return not self.running and (exhausted or self.abandoned is not None)

    @property
    def idle_tasks(self) -> int:
        """The number of tasks that have neither an ending of their own nor a current attempt."""
        placed = sum(map(self.has_task, self.running)) if self.spec.service else len(self.running)
        return self.size - self.table.ended - placed

    @property
    def queued_tasks(self) -> int:
        """The number of tasks that users see as queued, which includes prefetched ones."""
        return self.prefetched + (0 if self.abandoned else self.idle_tasks)

    def endings(self) -> Counter[Ending]:
        endings = Counter({it.ending: it.count for it in self.table.tallies if it.count})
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
        """Record that a checkpoint holds results, so that only agents with that feature qualify."""
        self.checkpoints_have_results = True
        vars(self).pop("requirements", None)

    def is_readable_by(self, caller: Caller) -> bool:
        is_shared = self.team is not None and self.team == caller.reads_team and not self.has_moved
        return is_shared or caller.may_act_for(self.user)

    def move_to(self, team: str | None) -> None:
        self.team, self.has_moved = team, self.has_moved or team != self.team
        vars(self).pop("requirements", None)

    def reopen(self) -> None:
        self.abandoned = self.ended_at = None
        vars(self).pop("_outcome", None)

    @cached_property
    def _outcome(self) -> JobState:
        """The final state of an ended job. It is cached because filtered lists ask every job."""
        states = {ending.state for ending in self.endings()}
        was_stopped = self.abandoned and self.abandoned.origin is not Origin.MAX_FAILS
        if was_stopped and JobState.CANCELLED in states:
            return JobState.CANCELLED
        return next((s for s in _WORST_FIRST if s in states), JobState.COMPLETED)


_WORST_FIRST = (JobState.FAILED, JobState.CANCELLED)


def indices_of(spec: JobFields) -> Indices:
    if spec.service:
        return _REPLICAS
    if size := spec.sweep_size:
        return Indices([range(size)])
    return Indices.from_stored(spec.array) if spec.array else _ONE_TASK


def size_of(spec: JobFields) -> int:
    if spec.service:
        return 1 if spec.replicas is None else spec.replicas
    return len(indices_of(spec))

"""A job as the log stores it and as agents receive it.

These models check types and nothing else. The limits are in `JobSpec`, which applies them once, at
admission, so a job that one release accepted can be read by every later one. A default here is
what jobs that were stored without the field have always meant, so it must never change.
"""

import functools
import hashlib
from datetime import timedelta
from typing import Literal

from pydantic import Field

from volery import parameters
from volery.parameters import TaskValues
from volery.placeholders import Placeholders
from volery.units import Rate, Size, StoredDuration, StoredRate, StoredSize
from volery.wire import Base64Bytes, Message


class LineList(Message):
    digest: str
    count: int
    columns: tuple[str, ...] = ()


class JobFields(Message):
    """The fields that a submitted job and a stored job share. `JobSpec` documents them."""

    command: tuple[str, ...] = ()
    script: str | None = None
    script_path: str | None = None
    name: str | None = None
    key: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    copy_of: int | None = None

    env: dict[str, str] = Field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    cwd: str | None = None
    submit_dir: str | None = None
    submit_path: str | None = None
    umask: int | None = None
    locale: dict[str, str] = Field(default_factory=dict)
    stdin: bool = False
    pty: bool = False
    output: str | None = None
    whole_output: bool = False

    inputs: dict[str, Base64Bytes] = Field(default_factory=dict)
    files: str | None = None
    file_attributes: str | None = None
    packages: str | None = None
    project_dir: str | None = None
    image: str | None = None
    image_secret: str | None = None
    entrypoint: str | None = None
    calls: str | None = None
    results: tuple[str, ...] = ()
    no_results: bool = False
    checkpoint_by: Literal["all", "first"] | None = None
    checkpoint_dir: str | None = None

    cpus: float = 1
    memory: StoredSize = Size(0)
    gpus: int = 0
    disk: StoredSize = Size(0)
    bandwidth: StoredRate = Rate(0)
    resource: dict[str, int] = Field(default_factory=dict)
    pool: str | None = None
    require: dict[str, str] = Field(default_factory=dict)
    conditions: tuple[str, ...] = ()
    node: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    require_data: tuple[str, ...] = ()
    prefer_data: tuple[str, ...] = ()

    priority: int = 0
    preemptible: bool = False

    hold: bool = False
    begin: str | None = None
    time: StoredDuration | None = None
    warn_signal: str | None = None
    warn_before: StoredDuration = timedelta(seconds=60)
    kill_wait: StoredDuration = timedelta(seconds=10)

    retries: int = 0
    requeues: int = 5
    on_disconnect: Literal["pause", "continue"] | None = None
    grace: StoredDuration | None = None

    array: str | None = None
    each_line: tuple[str, ...] = ()
    each_row: tuple[dict[str, str], ...] = ()
    stored_lines: LineList | None = None
    grid: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    max_running: int | None = None
    max_fails: int | None = None
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    after_failure: tuple[int, ...] = ()
    after_each: tuple[int, ...] = ()

    ranks: int | None = None
    nodes: int | None = None
    launch: Literal["each", "first"] = "each"
    single_host: bool = False
    exclusive: bool = False
    anywhere: bool = False
    within: StoredDuration | None = None
    near: int | str | None = None

    service: bool = False
    replicas: int | None = None
    health_command: str | None = None
    health_interval: StoredDuration = timedelta(seconds=5)
    health_start: StoredDuration = timedelta(seconds=60)
    move_when_overloaded: bool = False

    @property
    def line_count(self) -> int:
        """How many lines or rows the job has."""
        inlined = self.each_line or self.each_row
        return self.stored_lines.count if self.stored_lines else len(inlined)

    @property
    def sweep_size(self) -> int:
        """How many tasks the lines or rows and the grid make, or 0 if there are none of those."""
        if not self.grid:
            return self.line_count
        return (self.line_count or 1) * parameters.grid_size(self.grid)

    @property
    def columns(self) -> tuple[str, ...]:
        if self.stored_lines:
            return self.stored_lines.columns
        return tuple(self.each_row[0]) if self.each_row else ()

    @property
    def placeholders(self) -> Placeholders:
        return Placeholders(has_lines=self.has_lines, parameters=self.parameter_names)

    @property
    def has_lines(self) -> bool:
        return bool(self.line_count and not self.columns)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return (*self.columns, *self.grid)

    def line_number_of(self, task: int) -> int:
        """Return which line or row a task gets. With a grid, several tasks get each."""
        return task // parameters.grid_size(self.grid)

    def values_of(self, task: int, stored: str | None = None) -> TaskValues:
        """Return a task's line and parameters. What is in the store needs its `stored` line.

        Raise `ValueError` if that should be a row, and is not.
        """
        line, row = None, {}
        if self.each_line:
            line = self.each_line[self.line_number_of(task)]
        elif self.each_row:
            row = self.each_row[self.line_number_of(task)]
        elif stored is not None and self.columns:
            row = parameters.row_from_line(self.columns, stored)
        else:
            line = stored
        return TaskValues(task, line, row | parameters.combination(self.grid, task))

    @property
    def has_environment(self) -> bool:
        """Whether the node builds a virtual environment for the job."""
        return self.packages is not None or self.project_dir is not None

    @property
    def secret_names(self) -> tuple[str, ...]:
        """The secrets that the job needs: those for its tasks, and the login to its registry."""
        return (*self.secrets, self.image_secret) if self.image_secret else self.secrets

    @property
    def brings_files(self) -> bool:
        """Whether the job comes with files, and so starts in its scratch folder."""
        return bool(self.files or self.inputs)

    @property
    def input_bytes(self) -> int:
        return sum(map(len, self.inputs.values()))

    @property
    def inputs_digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.inputs.items())).encode()).hexdigest()[:32]

    @property
    def is_array(self) -> bool:
        return bool(self.array or self.line_count or self.grid)

    @property
    def awaited(self) -> set[int]:
        """The parent jobs that must end before any task of this job starts."""
        return {*self.after, *self.after_any, *self.after_failure}

    @property
    def parents(self) -> set[int]:
        return self.awaited.union(self.after_each)

    @property
    def millicpus(self) -> int:
        return round(self.cpus * 1000)

    @property
    def rank_count(self) -> int:
        return self.nodes or self.ranks or 1

    @property
    def is_gang(self) -> bool:
        """Whether ranks start at a rendezvous. That includes `--ranks 1` and `--nodes 1`."""
        return bool(self.nodes or self.ranks) or self.launch == "first"

    @property
    def committing_ranks(self) -> int:
        """How many ranks, counted from rank 0, must commit to make a checkpoint."""
        return 1 if (self.checkpoint_by or self.launch) == "first" else self.rank_count

    @property
    def pauses_when_cut_off(self) -> bool:
        return self.on_disconnect == "pause" if self.on_disconnect else not self.service


class StoredJob(JobFields):
    named_placeholders: bool = False
    """Whether `{task}`, `{line}` and `{{}}` are filled in. In jobs from 0.1.0 they are not."""

    @property
    def placeholders(self) -> Placeholders:
        return super().placeholders if self.named_placeholders else Placeholders.only_braces()

    @classmethod
    def of(cls, accepted: JobFields) -> "StoredJob":
        return _blank().model_copy(update=vars(accepted) | {"named_placeholders": True})


@functools.cache
def _blank() -> StoredJob:
    """Return a job to copy, since `model_construct` would take a third of a submit's time."""
    return StoredJob.model_construct()

"""`JobSpec`, the job that a user submits, and its validation. Fields are named like the flags."""

import itertools
import os
import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from volery import limits, parameters
from volery.messages import checks, image_names
from volery.messages.stored_job import JobFields, LineList
from volery.submitter import LOCALE_VARIABLE
from volery.times import canonical_begin
from volery.units import Bandwidth, Bytes, Duration, Rate, Rtt, Size, TimeLimit
from volery.wire import Base64Bytes, Request

Text = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    AfterValidator(checks.plain_text),
]
Name = Annotated[
    str, Field(min_length=1, max_length=limits.NAME_CHARACTERS), AfterValidator(checks.plain_text)
]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
"""The name of a user, a team or a pool."""
Folder = Annotated[Text, AfterValidator(checks.absolute)]
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
Cpus = Annotated[
    float, Field(gt=0, le=limits.CPUS, strict=True), AfterValidator(checks.in_thousandths)
]
JobId = Annotated[int, Field(ge=1, lt=1 << 63, strict=True)]
Labels = Annotated[dict[Name, Name], Field(max_length=limits.LABELS)]
Span = Annotated[Duration, AfterValidator(checks.positive)]
Ranks = Annotated[int, Field(ge=1, le=limits.RANKS_PER_TASK, strict=True)]
Replicas = Annotated[int, Field(ge=0, le=limits.REPLICAS, strict=True)]
Retries = Annotated[int, Field(ge=0, le=limits.RETRIES, strict=True)]
Parents = Annotated[tuple[JobId, ...], Field(max_length=limits.DEPENDENCIES)]
Ranges = Annotated[
    str,
    BeforeValidator(checks.number_as_text, json_schema_input_type=str | int),
    AfterValidator(checks.canonical_indices),
]
Tasks = Annotated[int, Field(ge=1, le=limits.TASKS_PER_JOB, strict=True)]
Gpus = Annotated[int, Field(ge=0, le=limits.GPUS, strict=True)]
Priority = Annotated[int, Field(ge=-limits.PRIORITY, le=limits.PRIORITY, strict=True)]
Counters = Annotated[
    dict[Name, Annotated[int, Field(ge=0, lt=1 << 48, strict=True)]],
    Field(max_length=limits.LABELS),
]
DataSets = Annotated[tuple[Name, ...], Field(max_length=limits.LABELS)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Umask = Annotated[int, Field(ge=0, le=0o777, strict=True)]
Locale = Annotated[
    dict[Annotated[str, Field(pattern=f"^({LOCALE_VARIABLE.pattern})$")], Name],
    Field(max_length=limits.LABELS),
]
ResultPaths = Annotated[
    tuple[Annotated[Text, AfterValidator(checks.inside_start_folder)], ...],
    Field(max_length=limits.RESULT_PATHS),
]

Conditions = Annotated[
    tuple[Annotated[Name, AfterValidator(checks.canonical_condition)], ...],
    Field(max_length=limits.LABELS),
]
NodeNames = Annotated[tuple[Name, ...], Field(max_length=limits.LABELS)]
ParameterValue = Annotated[
    str,
    BeforeValidator(parameters.as_text, json_schema_input_type=str | float | bool),
    AfterValidator(checks.plain_text),
    AfterValidator(checks.fits_an_argument),
]
Grid = dict[Name, Annotated[tuple[ParameterValue, ...], AfterValidator(checks.not_empty)]]
Row = Annotated[dict[Name, ParameterValue], Field(min_length=1)]

InputFiles = Annotated[
    dict[Annotated[Text, AfterValidator(checks.file_path)], Base64Bytes],
    Field(max_length=limits.INPUT_FILES),
    AfterValidator(checks.no_file_is_a_folder),
]
SecretName = Annotated[Name, AfterValidator(checks.secret_name)]
Image = Annotated[Text, AfterValidator(image_names.checked)]
Begin = Annotated[str, PlainValidator(canonical_begin, json_schema_input_type=str | float)]

DEPENDENCY_FIELDS = ("after", "after_any", "after_failure", "after_each")

_LISTS_OF_TASKS = ("array", "each_line", "each_row", "stored_lines")
_MAKE_AN_ARRAY = (*_LISTS_OF_TASKS, "grid")
_NOT_FOR_SERVICES = (
    *("stdin", *_MAKE_AN_ARRAY, "after_each", "max_running", "max_fails"),
    *("ranks", "nodes", "retries", "preemptible"),
)
_NOT_FOR_TERMINALS = ("stdin", "output", "service", "calls", *_MAKE_AN_ARRAY)
_CONFLICTS = (
    ("results", "no_results"),
    ("inputs", "cwd"),
    ("ranks", "nodes"),
    ("nodes", "single_host"),
    ("anywhere", "within"),
    ("anywhere", "near"),
    *itertools.combinations(_LISTS_OF_TASKS, 2),
    ("array", "grid"),
    ("packages", "project_dir"),
    *(("pty", other) for other in _NOT_FOR_TERMINALS),
    *(("service", other) for other in _NOT_FOR_SERVICES),
)
_NEEDS = (
    ("replicas", "service"),
    ("health_command", "service"),
    ("move_when_overloaded", "service"),
    ("warn_signal", "time"),
    ("image_secret", "image"),
)
_NOT_FOR_IMAGES = {"packages": "requirements", "project_dir": "project", "calls": "Python calls"}
"""The fields that rest on the node's own Python, each with the name by which users know it."""


class StoredLines(Request, LineList):
    """A list of lines that is too long to inline in its job, and is a blob in the store."""

    digest: Digest
    count: Tasks
    columns: tuple[Name, ...] = ()
    """If given, the lines replace `each_row`: each is a JSON array with a text for each column."""


class JobSpec(Request, JobFields):
    """A job: what to run, what it needs, where it may go, and what to do when it fails."""

    command: tuple[Text, ...] = ()
    """The program and its arguments; with `script`, the arguments alone. No shell reads them."""
    script: Text | None = None
    """The text of a script to run. Without a `#!` line, /bin/sh runs it."""
    script_path: Text | None = None
    """The path at which the script appears to the task, relative to `files` or `submit_dir`."""
    name: Name | None = None
    key: Name | None = None
    """An idempotency key. A repeat gives the same job, and a different job is a `conflict`."""
    tags: Labels = Field(default_factory=dict)
    """Your own names and values. They come with each change, and filter `jobs` and `cancel`."""
    copy_of: JobId | None = None
    """The job that this is a copy of. If it was edited, the Python clients give it a new key."""

    env: dict[VariableName, Text] = Field(default_factory=dict)
    secrets: Annotated[tuple[SecretName, ...], Field(max_length=limits.SECRETS_PER_JOB)] = ()
    """The names of your secrets that each task gets as environment variables."""
    cwd: Folder | None = None
    """The directory to start in. If the node lacks it, the job fails."""
    submit_dir: Folder | None = None
    """The directory to start in if the node has it. Otherwise the job starts in scratch."""
    submit_path: Text | None = None
    """Prepended to the node's PATH when the job starts in `submit_dir` or `cwd`."""
    umask: Umask | None = None
    """The task's umask, by default the agent's."""
    locale: Locale = Field(default_factory=dict)
    """`LANG`, `LC_*` and `TZ`. A locale that the node lacks is replaced by `C.UTF-8`."""
    stdin: bool = False
    """Rank 0 of each task reads what is sent with `input`. Otherwise its input is empty."""
    pty: bool = False
    """Rank 0 runs in a terminal, to which its user attaches."""
    output: Text | None = None
    """A file on the node to which stdout and stderr go, instead of to the store."""
    whole_output: bool = False
    """Never cut the output, and make the task wait if it outruns a reader who follows it."""

    inputs: InputFiles = Field(default_factory=dict)
    """Small files, by their paths in the scratch directory, in which the job then starts."""
    files: Digest | None = None
    """The digest of a blob of sent files. The job starts in a copy of them."""
    file_attributes: Digest | None = None
    """The digest of a blob that lists the modes and times of `files`, without contents."""
    packages: Text | None = None
    """The text of a requirements file. The job runs in a virtual environment built from it."""
    project_dir: Annotated[Text, AfterValidator(checks.inside_start_folder)] | None = None
    """The job runs in the environment of the uv project at this path among `files` or `inputs`."""
    image: Image | None = None
    """The container image to run in: a name in a registry, or `oci:DIRECTORY[:TAG]` on the node."""
    image_secret: SecretName | None = None
    """The name of your secret that holds `USER:PASSWORD` for the image's registry."""
    entrypoint: Text | None = None
    """A program that replaces the image's entry point and command, or "" for no entry point."""
    calls: Digest | None = None
    """The digest of a blob of Python calls, which the tasks read at `$VOLERY_CALLS`."""
    results: ResultPaths = ()
    """Paths or patterns in the start directory that are kept as results."""
    no_results: bool = False
    """Do not keep the files that the task writes to a temporary start directory."""
    checkpoint_by: Literal["all", "first"] | None = None
    """Which ranks must commit a checkpoint for it to count. By default, those that run."""
    checkpoint_dir: Folder | None = None
    """A directory that all nodes share, which holds the checkpoints instead of the store."""

    cpus: Cpus = 1
    memory: Bytes = Size(0)
    gpus: Gpus = 0
    disk: Bytes = Size(0)
    bandwidth: Bandwidth = Rate(0)
    resource: Counters = Field(default_factory=dict)
    """How many of each of the node's named resources a rank takes."""
    pool: Identifier | None = None
    """Only the nodes of this pool. By default, those of any pool."""
    require: Labels = Field(default_factory=dict)
    """Only nodes that have exactly these labels."""
    conditions: Conditions = ()
    """Only nodes whose labels meet these, such as `gpu.model=a100|h100` or `gpu.memory>=40G`."""
    node: NodeNames = ()
    """Only these nodes, or the nodes on these hosts."""
    exclude: NodeNames = ()
    """Never these nodes, nor the nodes on these hosts."""
    require_data: DataSets = ()
    """Only nodes that hold all of these data sets."""
    prefer_data: DataSets = ()
    """Prefer the nodes that hold these data sets, or else the hosts nearest to them."""

    priority: Priority = 0
    preemptible: bool = False
    """The job may be evicted to make room for one of higher priority."""

    hold: bool = False
    """Start no task until `release`."""
    begin: Begin | None = None
    """The earliest start: a delay such as `+10m`, ISO 8601 with an offset, or Unix seconds."""
    time: Annotated[TimeLimit, AfterValidator(checks.positive)] | None = None
    warn_signal: Annotated[str, AfterValidator(checks.catchable_signal)] | None = None
    warn_before: Duration = timedelta(seconds=60)
    kill_wait: Duration = timedelta(seconds=10)
    """The time between TERM and KILL."""

    retries: Retries = 0
    """How many times to rerun a task after its own failure."""
    requeues: Retries = 5
    """How many times to rerun a task after losing a node. With 0, not even after eviction."""
    on_disconnect: Literal["pause", "continue"] | None = None
    grace: Duration | None = None
    """How long to wait for a silent node. The default is a tenth of the attempt's age."""

    array: Ranges | None = None
    """A task for each index. As in Slurm, `%4` at the end sets `max_running`."""
    each_line: tuple[Text, ...] = ()
    """A task for each of these lines, counted from 0."""
    each_row: tuple[Row, ...] = ()
    """A task for each of these rows of parameters, which all have the same names."""
    stored_lines: StoredLines | None = None
    """Replaces `each_line` or `each_row` when the list was uploaded to the store."""
    grid: Grid = Field(default_factory=dict)
    """A task for each combination of these parameters' values, and for each line or row."""
    max_running: Tasks | None = None
    max_fails: Annotated[int, Field(ge=0, le=limits.TASKS_PER_JOB, strict=True)] | None = None
    """Once more tasks than this have failed, the others are cancelled."""
    after: Parents = ()
    after_any: Parents = ()
    after_failure: Parents = ()
    after_each: Parents = ()
    """Each task waits for the task with the same index in these jobs to complete."""

    ranks: Ranks | None = None
    nodes: Ranks | None = None
    launch: Literal["each", "first"] = "each"
    """With `first`, the command runs on rank 0 alone, and may start processes on the others."""
    single_host: bool = False
    exclusive: bool = False
    anywhere: bool = False
    within: Rtt | None = None
    near: JobId | Name | None = None
    """Run close to this job (an id) or this host (a name)."""

    service: bool = False
    replicas: Replicas | None = None
    health_command: Text | None = None
    """A shell command that runs beside each replica, and exits 0 while it is healthy."""
    health_interval: Span = timedelta(seconds=5)
    health_start: Duration = timedelta(seconds=60)
    """How long a replica may take to become healthy before failed checks count."""
    move_when_overloaded: bool = False

    @model_validator(mode="before")
    @classmethod
    def _split_max_running_from_array(cls, fields: Any) -> Any:
        array = fields.get("array") if isinstance(fields, dict) else None
        if not isinstance(array, str) or "%" not in array:
            return fields
        ranges, _, most = array.partition("%")
        if not re.fullmatch(r"\s*[1-9][0-9]{0,7}\s*", most):
            raise ValueError("array: expected the most to run at once after the %, as in 0-15%4")
        if fields.get("max_running") not in (None, int(most)):
            raise ValueError("array: its % cannot be combined with max_running")
        return fields | {"array": ranges, "max_running": int(most)}

    @model_validator(mode="before")
    @classmethod
    def _requeue_no_terminal(cls, fields: Any) -> Any:
        """A new shell in the place of a lost one would take keys that were meant for the old."""
        has_pty = isinstance(fields, dict) and fields.get("pty")
        return {"requeues": 0} | fields if has_pty else fields

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.script == "":
            raise ValueError("script: it is empty")
        if self.image or self.entrypoint is not None:
            self._check_image()
        elif self.script is None and not (self.command and self.command[0]):
            raise ValueError("command: a job needs a program to run, or a script")
        for field, other in _CONFLICTS:
            if getattr(self, field) and getattr(self, other):
                raise ValueError(f"{other}: cannot be combined with {field}")
        for field, other in _NEEDS:
            if getattr(self, field) and not getattr(self, other):
                raise ValueError(f"{field}: needs {other} too")
        if self.secrets and (both := sorted(self.env.keys() & self.secrets)):
            raise ValueError(f"secrets: {both[0]} is in env too, where it is no secret")
        if self.project_dir and not self.brings_files:
            raise ValueError("project_dir: the project must be among the job's files or inputs")
        if both := sorted({*self.node} & {*self.exclude}):
            raise ValueError(f"exclude: {both[0]} is also a node that the job asks for")
        if self.is_array:
            self._check_parameters()
            self._check_placeholders()
        return self

    def _check_image(self) -> None:
        if not self.image:
            raise ValueError("entrypoint: needs image too")
        for field, name in _NOT_FOR_IMAGES.items():
            if getattr(self, field) is not None:
                cause = "the node's Python would be used, and not the image's"
                raise ValueError(f"image: cannot be combined with {name}, since {cause}")
        if self.entrypoint == "" and self.script is None and not self.command:
            raise ValueError("command: without an entry point, a job needs a program to run")
        if self.image_secret and self.image.startswith(image_names.LAYOUT):
            raise ValueError("image_secret: an image in a directory needs no login")
        if self.cwd and not os.path.normpath(self.cwd).strip("/"):
            raise ValueError("cwd: the node's / cannot be mounted in an image")

    def _check_parameters(self) -> None:
        for number, row in enumerate(self.each_row, start=1):
            if odd := sorted(row.keys() ^ self.each_row[0].keys()):
                raise ValueError(f"each_row: only one of row 1 and row {number} has {odd[0]!r:.64}")
        field = "grid" if self.grid else "each_row"
        try:
            parameters.check_names([*self.parameter_names, *["line"] * self.has_lines])
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
        if self.sweep_size > limits.TASKS_PER_JOB:
            cause = f"{self.sweep_size:,} tasks are over the limit of {limits.TASKS_PER_JOB:,}"
            raise ValueError(f"{field}: {cause}")

    def _check_placeholders(self) -> None:
        try:
            program = [self.entrypoint] if self.entrypoint and not self.script else []
            self.placeholders.check_command([*program, *self.command])
        except ValueError as error:
            raise ValueError(f"command: {error}") from None
        if self.has_lines and "{line}" in (self.output or ""):
            raise ValueError("output: a line could name any file; use {task} in place of {line}")

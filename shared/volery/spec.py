"""What a user submits. Each field is named after its command-line flag."""

import os
import re
import signal
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from volery import limits
from volery.indices import Indices
from volery.units import Bytes, Duration, Rtt, Size, TimeLimit
from volery.wire import Request

_UNDECODED = re.compile("[\ud800-\udfff]")


def _plain_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    if _UNDECODED.search(text):
        raise ValueError("must be valid UTF-8")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("must be an absolute path")
    return path


def _in_thousandths(cpus: float) -> float:
    if round(cpus, 3) != cpus:
        raise ValueError("must be a multiple of 0.001")
    return cpus


def _positive(span: timedelta) -> timedelta:
    if not span:
        raise ValueError("must be longer than zero")
    return span


def _catchable_signal(name: str) -> str:
    name = "SIG" + name.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError("expected the name of a signal that can be caught, such as USR1")
    return name


def _canonical_indices(text: str) -> str:
    return str(Indices.parse(text))


Text = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    AfterValidator(_plain_text),
]
Name = Annotated[
    str, Field(min_length=1, max_length=limits.NAME_CHARACTERS), AfterValidator(_plain_text)
]
Folder = Annotated[Text, AfterValidator(_absolute)]
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
Cpus = Annotated[float, Field(gt=0, le=limits.CPUS, strict=True), AfterValidator(_in_thousandths)]
JobId = Annotated[int, Field(ge=1, lt=1 << 63, strict=True)]
Labels = Annotated[dict[Name, Name], Field(max_length=limits.LABELS)]
Span = Annotated[Duration, AfterValidator(_positive)]
Ranks = Annotated[int, Field(ge=1, le=limits.RANKS_PER_TASK, strict=True)]
Replicas = Annotated[int, Field(ge=0, le=limits.REPLICAS, strict=True)]
Retries = Annotated[int, Field(ge=0, le=limits.RETRIES, strict=True)]
Parents = Annotated[tuple[JobId, ...], Field(max_length=limits.DEPENDENCIES)]

_CONFLICTS = (
    ("ranks", "nodes"),
    ("nodes", "single_host"),
    ("anywhere", "within"),
    ("anywhere", "near"),
    ("service", "array"),
    ("service", "ranks"),
    ("service", "nodes"),
    ("service", "retries"),
)
_NEEDS = (
    ("replicas", "service"),
    ("health_command", "service"),
    ("move_when_overloaded", "service"),
    ("warn_signal", "time"),
)


class JobSpec(Request):
    """A job: what to run, what it needs, where it may go, and what to do when it fails."""

    command: tuple[Text, ...] = ()
    """The program and its arguments; with `script`, the arguments alone. No shell reads them."""
    script: Text | None = None
    """The text of a script to run. Without a `#!` line, /bin/sh runs it."""
    name: Name | None = None
    key: Name | None = None
    """A resend by the same user with the same key gives the same job."""

    env: dict[VariableName, Text] = Field(default_factory=dict)
    cwd: Folder | None = None
    """The folder to start in. If the node lacks it, the job fails."""
    submit_dir: Folder | None = None
    """The folder to start in if the node has it; otherwise the job starts in its scratch folder."""
    submit_path: Text | None = None
    """Put ahead of the node's PATH when the job starts in `submit_dir` or `cwd`."""
    output: Text | None = None
    """A file on the node that takes stdout and stderr in place of the store."""

    cpus: Cpus = 1
    memory: Bytes = Size(0)
    require: Labels = Field(default_factory=dict)

    time: Annotated[TimeLimit, AfterValidator(_positive)] | None = None
    warn_signal: Annotated[str, AfterValidator(_catchable_signal)] | None = None
    warn_before: Duration = timedelta(seconds=60)
    kill_wait: Duration = timedelta(seconds=10)
    """The time between TERM and KILL."""

    retries: Retries = 0
    """Further attempts after the task's own failures."""
    requeues: Retries = 5
    """Further attempts after lost nodes. With 0, not even an eviction starts the task again."""
    on_disconnect: Literal["pause", "continue"] | None = None
    grace: Duration | None = None
    """How long a silent node is waited for, in place of a tenth of the attempt's age."""

    array: Annotated[str, AfterValidator(_canonical_indices)] | None = None
    after: Parents = ()
    after_any: Parents = ()
    after_failure: Parents = ()

    ranks: Ranks | None = None
    nodes: Ranks | None = None
    single_host: bool = False
    exclusive: bool = False
    anywhere: bool = False
    within: Rtt | None = None
    near: JobId | Name | None = None
    """A job's id or a host's name."""

    service: bool = False
    replicas: Replicas | None = None
    health_command: Text | None = None
    """A shell command, run beside each replica, that exits 0 while the replica is healthy."""
    health_interval: Span = timedelta(seconds=5)
    health_start: Duration = timedelta(seconds=60)
    """How long a replica may take to become healthy before failed checks count."""
    move_when_overloaded: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.script == "":
            raise ValueError("script: it is empty")
        if self.script is None and not (self.command and self.command[0]):
            raise ValueError("command: a job needs a program to run, or a script")
        for field, other in _CONFLICTS:
            if getattr(self, field) and getattr(self, other):
                raise ValueError(f"{other}: cannot be combined with {field}")
        for field, other in _NEEDS:
            if getattr(self, field) and not getattr(self, other):
                raise ValueError(f"{field}: needs {other} too")
        return self

    @property
    def millicpus(self) -> int:
        return round(self.cpus * 1000)

    @property
    def rank_count(self) -> int:
        return self.nodes or self.ranks or 1

    @property
    def pauses_when_cut_off(self) -> bool:
        return self.on_disconnect == "pause" if self.on_disconnect else not self.service

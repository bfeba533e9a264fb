"""The flags that describe a job, which `submit`, `run` and `plan` share."""

import contextlib
import csv
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from volery import shorthands
from volery.errors import VoleryError
from volery.messages.spec import DEPENDENCY_FIELDS
from volery_services.cli.flags import flag_of, pairs

Command = TypeVar("Command", bound=Callable[..., None])

_NOT_INHERITED = ("VOLERY_", "SLURM_", "CUDA_VISIBLE_DEVICES")

FLAGS: dict[str, tuple[Any, str, str]] = {
    "name": (str, "TEXT", "A name to show in lists."),
    "key": (str, "TEXT", "Idempotency key: submitting it again gives the same job."),
    "tags": (list[str], "K=V", "A tag, by which to list and cancel jobs."),
    "env": (list[str], "K[=V]", "Set an environment variable, or pass on your own."),
    "env_file": (list[str], "FILE", "Set the variables in this dotenv file."),
    "inherit_env": (bool, "", "Pass on all your environment variables."),
    "secrets": (list[str], "NAME", "Set this variable to your secret of that name."),
    "cwd": (str, "DIR", "Start in this directory, or fail if the node lacks it."),
    "pty": (bool, "", "Give it a terminal, as for a shell or a debugger. It is not requeued."),
    "output": (str, "FILE", "Write the output to a file on the node."),
    "send": (list[str], "PATH", "Copy this file or directory to where the job starts."),
    "requirements": (str, "FILE", "Run in a virtual environment with these packages."),
    "project": (str, "DIR", "Send this project, and run in the environment of its uv.lock."),
    "image": (str, "REF", "Run in this container image, from a registry or oci:DIR[:TAG]."),
    "image_secret": (str, "NAME", "Your secret with USER:PASSWORD for the image's registry."),
    "entrypoint": (str, "PROGRAM", "Run this in place of the image's entry point; '' for none."),
    "results": (list[str], "PATH", "Keep this path or pattern in the start directory as results."),
    "no_results": (bool, "", "Do not keep files written to a temporary start directory."),
    "checkpoint_by": (str, "all|first", "Which ranks commit a checkpoint. Default: all that run."),
    "checkpoint_dir": (str, "DIR", "Keep checkpoints in this shared directory, not in the store."),
    "cpus": (float, "N", "CPUs for each rank, such as 0.5. Default 1."),
    "memory": (str, "SIZE", "Memory for each rank: 512M, 2.5G."),
    "gpus": (int, "N", "GPUs for each rank."),
    "disk": (str, "SIZE", "Scratch disk for each rank: 20G."),
    "bandwidth": (str, "RATE", "Network bandwidth for each rank: 500Mbit, 125MB/s."),
    "resource": (list[str], "NAME=N", "N of a node's named resource, for each rank."),
    "pool": (str, "NAME", "Only the nodes of this pool. Default: those of any."),
    "require": (list[str], "K=V", "Only nodes with this label. Also K=A,B, K!=V and 'K>=40G'."),
    "node": (list[str], "NAMES", "Only these nodes or hosts."),
    "exclude": (list[str], "NAMES", "Never these nodes or hosts."),
    "require_data": (list[str], "NAME", "Only nodes that hold this data set."),
    "prefer_data": (list[str], "NAME", "Prefer nodes that hold this data set, or are near it."),
    "priority": (int, "N", "From -1000 to 1000; higher goes first. Default 0."),
    "preemptible": (bool, "", "Let a job of higher priority evict it."),
    "hold": (bool, "", "Queue it, but start nothing until `volery release`."),
    "begin": (str, "WHEN", "Start no sooner than this: +10m, 16:00, 2030-01-31T16:00."),
    "time": (str, "TIME", "Time limit: 90s, 2h, 1-12:00:00. 30 is 30m."),
    "warn_signal": (str, "NAME", "A signal to send before the time limit: USR1."),
    "warn_before": (str, "TIME", "When to send --warn-signal. Default: 60s before the limit."),
    "kill_wait": (str, "TIME", "Delay from TERM to KILL, also for leftovers. Default 10s."),
    "retries": (int, "N", "Reruns after a task's own failure. Default 0."),
    "requeues": (int, "N", "Reruns after lost nodes. Default 5."),
    "no_requeue": (bool, "", "The same as --requeues 0."),
    "on_disconnect": (str, "pause|continue", "What tasks do while their node is cut off."),
    "grace": (str, "TIME", "How long to wait for a silent node."),
    "array": (str, "RANGE", "A task for each index: 0-15, 1,4-8:2, or 0-99%4 for 4 at once."),
    "each_line": (str, "FILE", "A task for each line, which {line} or {} stands for."),
    "each_row": (str, "FILE", "A task for each row of a CSV file. {NAME} stands for a column."),
    "grid": (list[str], "NAME=A,B", "A task for each combination. {NAME} stands for a value."),
    "max_running": (int, "N", "The most tasks to run at once."),
    "max_fails": (int, "N", "Cancel the other tasks once more than N have failed."),
    "after": (list[str], "IDS", "Start once these jobs have completed."),
    "after_any": (list[str], "IDS", "Start once these jobs have ended."),
    "after_failure": (list[str], "IDS", "Start once these jobs have failed."),
    "after_each": (list[str], "IDS", "Start each task once its index in these jobs completes."),
    "ranks": (int, "N", "Start N processes together, on close hosts."),
    "nodes": (int, "N", "Start one process on each of N close hosts."),
    "launch": (str, "each|first", "Run the command on each rank, or only the first, as for MPI."),
    "single_host": (bool, "", "Put all ranks on one host."),
    "exclusive": (bool, "", "Reserve whole, idle hosts."),
    "within": (str, "RTT", "The longest round trip between any two of its hosts: 2ms."),
    "near": (str, "HOST|ID", "Run close to this host or job."),
    "anywhere": (bool, "", "Ignore network distances when placing it."),
    "service": (bool, "", "Keep it running until cancelled."),
    "replicas": (int, "N", "Instances of a service, spread over the hosts."),
    "health_command": (str, "SHELL", "A command that exits 0 while a replica is healthy."),
    "health_interval": (str, "TIME", "Time between health checks. Default 5s."),
    "health_start": (str, "TIME", "Time for a new replica to become healthy. Default 60s."),
    "move_when_overloaded": (bool, "", "Move replicas off overloaded nodes."),
}
"""Each flag's type, placeholder and help, by the name of its field."""

_PAIR_FLAGS = ("tags", "resource", "grid")


def with_flags(names: Iterable[str]) -> Callable[[Command], Command]:
    """Add these `FLAGS` to a command's signature, so that typer passes them to its `**flags`."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        shared = [_parameter(name, *FLAGS[name]) for name in names]
        command.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
        return command

    return decorate


def with_job_flags(command: Command) -> Command:
    return with_flags(FLAGS)(command)


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def fields_from(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the flags to arguments of `Client.submit`."""
    fields = shorthands.spelled_out(given(flags), None)
    for name in fields.keys() & _PAIR_FLAGS:
        fields[name] = pairs(flag_of(name), fields[name])
    for name in fields.keys() & DEPENDENCY_FIELDS:
        fields[name] = _ids(name, fields[name])
    if "resource" in fields:
        fields["resource"] = {name: _number(count) for name, count in fields["resource"].items()}
    if "near" in fields:
        fields["near"] = _number(fields["near"])
    if "grid" in fields:
        fields["grid"] = {name: _values(name, text) for name, text in fields["grid"].items()}
    for name in fields.keys() & {"node", "exclude"}:
        fields[name] = [word.strip() for text in fields[name] for word in text.split(",")]
    for name in ("each_line", "each_row"):
        if fields.get(name) == "-":
            fields[name] = "/dev/stdin"
    if fields.pop("inherit_env", False):
        ours = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        ours = {name: ours[name] for name in ours if name not in fields.get("secrets", ())}
        fields["env"] = ours | fields.get("env", {})
    if fields.pop("no_requeue", False) and fields.setdefault("requeues", 0):
        raise VoleryError("invalid", "no_requeue: cannot be combined with requeues")
    return fields


def _parameter(name: str, kind: Any, placeholder: str, text: str) -> inspect.Parameter:
    option = typer.Option(
        flag_of(name),
        metavar=placeholder or None,
        help=f"{text} Repeatable." if kind == list[str] else text,
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _ids(flag: str, texts: list[str]) -> list[int | str]:
    """Parse job ids that are joined by commas or spaces, as workflow tools give them."""
    words = dict.fromkeys(" ".join(texts).replace(",", " ").split())
    if stray := next((word for word in words if not word.isdecimal()), None):
        raise VoleryError("invalid", f"{flag}: expected the ids of jobs, not {stray!r:.64}")
    return [_number(word) for word in words]


def _values(name: str, text: str) -> list[str]:
    """Split the values of a `--grid` as a row of CSV, so that quotes can keep a comma in one."""
    with contextlib.suppress(csv.Error):
        values = next(csv.reader([text], skipinitialspace=True, strict=True))
        if values and values.count("") <= text.count('""'):
            return values
    remedy = "put double quotes around one that is empty or has a comma"
    raise VoleryError("invalid", f"grid: expected {name}=A,B, not {text!r:.64}; {remedy}")


def _number(text: str) -> int | str:
    """Convert a whole number, and leave other text for the job's model to validate."""
    return int(text) if re.fullmatch(r"-?[0-9]{1,30}", text) else text

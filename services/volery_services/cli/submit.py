"""`volery submit` and `volery run`: from flags to a job's spec."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from volery import limits
from volery.blocking import Client
from volery.errors import VoleryError
from volery.spec import JobSpec
from volery.wire import build
from volery_services.cli.flags import named_as_flags, pairs

app = typer.Typer()

_THE_NODES_OWN = ("VOLERY_", "SLURM_", "CUDA_VISIBLE_DEVICES")
_NOT_FIELDS = {"context", "inherit_env", "no_requeue"}


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def _job(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND | SCRIPT [ARGUMENTS]")],
    name: Annotated[str | None, _flag("TEXT", "A name to show in lists.")] = None,
    key: Annotated[str | None, _flag("TEXT", "Submitting it again gives the same job.")] = None,
    env: Annotated[list[str] | None, _flag("K=V", "Set a variable. Repeatable.")] = None,
    inherit_env: Annotated[bool, _switch("--inherit-env", "Pass on all your variables.")] = False,
    cwd: Annotated[str | None, _flag("DIR", "Start here, or fail if the node lacks it.")] = None,
    output: Annotated[str | None, _flag("FILE", "Write the output to a file on the node.")] = None,
    cpus: Annotated[float | None, _flag("N", "CPUs for each rank, such as 0.5. Default 1.")] = None,
    memory: Annotated[str | None, _flag("SIZE", "Memory for each rank: 512M, 2.5G.")] = None,
    require: Annotated[list[str] | None, _flag("K=V", "Only nodes with this label.")] = None,
    time: Annotated[
        str | None, _flag("TIME", "Time limit: 90s, 2h, 1-12:00:00. 30 is 30m.")
    ] = None,
    warn_signal: Annotated[str | None, _flag("NAME", "Sent before the time limit: USR1.")] = None,
    warn_before: Annotated[str | None, _flag("TIME", "How long before. Default 60s.")] = None,
    kill_wait: Annotated[str | None, _flag("TIME", "From TERM to KILL. Default 10s.")] = None,
    retries: Annotated[int | None, _flag("N", "Reruns after its own failure. Default 0.")] = None,
    requeues: Annotated[int | None, _flag("N", "Reruns after lost nodes. Default 5.")] = None,
    no_requeue: Annotated[bool, _switch("--no-requeue", "The same as --requeues 0.")] = False,
    on_disconnect: Annotated[str | None, _flag("pause|continue", "On a cut-off node.")] = None,
    grace: Annotated[str | None, _flag("TIME", "How long to wait for a silent node.")] = None,
    array: Annotated[str | None, _flag("RANGE", "A task for each index: 0-15, 1,4-8:2.")] = None,
    after: Annotated[list[int] | None, _flag("ID", "Once this job has completed.")] = None,
    after_any: Annotated[list[int] | None, _flag("ID", "Once this job has ended.")] = None,
    after_failure: Annotated[list[int] | None, _flag("ID", "Once this job has failed.")] = None,
    ranks: Annotated[int | None, _flag("N", "N processes together, on close hosts.")] = None,
    nodes: Annotated[int | None, _flag("N", "One process on each of N close hosts.")] = None,
    single_host: Annotated[bool, _switch("--single-host", "All ranks on one host.")] = False,
    exclusive: Annotated[bool, _switch("--exclusive", "Reserve whole, idle hosts.")] = False,
    within: Annotated[str | None, _flag("RTT", "The most between any two hosts: 2ms.")] = None,
    near: Annotated[str | None, _flag("HOST|ID", "Close to this host or job.")] = None,
    anywhere: Annotated[bool, _switch("--anywhere", "Ignore distances.")] = False,
    service: Annotated[bool, _switch("--service", "Keep it running until cancelled.")] = False,
    replicas: Annotated[int | None, _flag("N", "Instances, each on its own host.")] = None,
    health_command: Annotated[str | None, _flag("SHELL", "Exits 0 while one is healthy.")] = None,
    health_interval: Annotated[str | None, _flag("TIME", "Between checks. Default 5s.")] = None,
    health_start: Annotated[str | None, _flag("TIME", "To become healthy. Default 60s.")] = None,
    move_when_overloaded: Annotated[
        bool, _switch("--move-when-overloaded", "Move replicas off overloaded nodes.")
    ] = False,
) -> None:
    flags = {flag: value for flag, value in locals().items() if value is not None}
    with named_as_flags(context.params.keys() - {"command"}):
        spec = _spec_from(flags)
    if context.info_name == "run":
        from volery_services.cli.run import run_in_foreground

        raise typer.Exit(run_in_foreground(spec))
    with Client() as client:
        print(client.submit(spec))


for _name, _help in {
    "run": "Run a job, stream its output, and exit with its code.",
    "submit": "Queue a command, or a copy of a script, and print the job's id.",
}.items():
    app.command(_name, help=_help, context_settings={"allow_interspersed_args": False})(_job)


def _spec_from(flags: dict[str, Any]) -> JobSpec:
    fields = {flag: value for flag, value in flags.items() if flag not in _NOT_FIELDS}
    inherited = os.environ.items() if flags["inherit_env"] else ()
    fields["env"] = {
        name: value for name, value in inherited if not name.startswith(_THE_NODES_OWN)
    }
    fields["env"] |= pairs("--env", flags.get("env"))
    fields["require"] = pairs("--require", flags.get("require"))
    if flags["no_requeue"]:
        if flags.get("requeues"):
            raise VoleryError("invalid", "no_requeue: cannot be combined with requeues")
        fields["requeues"] = 0
    if "cwd" in flags:
        fields["cwd"] = os.path.abspath(flags["cwd"])
    if flags.get("near", "").isdecimal():
        fields["near"] = int(flags["near"])
    return build(JobSpec, **fields | _script_fields(flags["command"], flags.get("name")))


def _script_fields(command: list[str], name: str | None) -> dict[str, object]:
    """A first argument that is a file, with no `--` before it, is a script to be copied."""
    path = Path(command[0])
    if sys.argv[-len(command) - 1] == "--":
        return {}
    if not path.is_file():
        if shutil.which(command[0]):
            return {}
        raise VoleryError("invalid", f"there is no script {path}; put -- before a command")
    if (size := path.stat().st_size) > limits.JOB_BYTES:
        message = f"{path} has {size:,} bytes, over the limit of {limits.JOB_BYTES:,}"
        raise VoleryError("too_large", f"{message}; put -- before a program")
    try:
        script = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        message = f"the script {path} is not UTF-8 text; put -- before a program"
        raise VoleryError("invalid", message) from None
    if path.suffix == ".py" and not script.startswith("#!"):
        script = f"#!/usr/bin/env python3\n{script}"
    return {"script": script, "command": command[1:], "name": name or path.name}

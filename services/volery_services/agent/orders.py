"""Works out exactly what a keeper is to run for an assignment."""

import os
import signal
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from volery.protocol import Assignment, Brief, RankStart
from volery.spec import JobSpec
from volery.wire import Message
from volery_services.agent.settings import AgentSettings

Order = dict[str, Any]
"""Plain data for `marshal`, as `keeper.rank` reads it."""

MARKER = "VOLERY_MARKER"
"""Set to a value that only one order has, so that its strays can be told from all else."""

SCRATCH = "scratch"
SCRIPT = "script"

_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ"),
)


class HealthCheck(Message):
    command: str
    interval_s: float
    start_s: float


class Record(Message):
    """What a later agent needs to adopt the rank. It is stored with the order."""

    format: int = 1
    assignment: Assignment
    start: RankStart
    launched_at: float
    pauses: bool
    is_replica: bool = False
    health_check: HealthCheck | None = None


def for_rank(
    assignment: Assignment, brief: Brief, settings: AgentSettings, folder: Path, now: float
) -> tuple[Order, Record]:
    """Also writes the job's script, if it has one, into the keeper's `folder`."""
    spec, scratch = brief.spec, folder / SCRATCH
    cwd = spec.cwd or (spec.submit_dir if os.path.isdir(spec.submit_dir or "") else None)
    port = _free_port(settings.profile.address) if spec.service else None
    env = _environment(spec, shares_files=cwd is not None) | {
        "VOLERY_JOB_ID": str(brief.id),
        "VOLERY_TASK_ID": str(assignment.task),
        "VOLERY_ATTEMPT": str(assignment.attempt),
        "VOLERY_NODE": settings.name,
        "VOLERY_RANK": str(assignment.rank),
        "VOLERY_RANKS": str(spec.rank_count),
        "VOLERY_SCRATCH": str(scratch),
        **({"VOLERY_ADDRESS": settings.profile.address, "VOLERY_PORT": str(port)} if port else {}),
    }
    record = Record(
        assignment=assignment,
        start=RankStart(in_scratch=cwd is None and spec.submit_dir is not None, port=port),
        launched_at=now,
        pauses=spec.pauses_when_cut_off,
        is_replica=spec.service,
        health_check=_health_check(spec),
    )
    argv = [_for_task(argument, spec, assignment) for argument in spec.command]
    program = argv[0] if spec.script is None else _install_script(spec.script, folder / SCRIPT)
    output = spec.output and _for_task(spec.output, spec, assignment)
    has_file_to_itself = (
        spec.rank_count == 1 and not spec.service and (not spec.array or output != spec.output)
    )
    order = _order(argv, env, cwd or str(scratch), assignment.key, settings) | {
        "program": program,
        "argv": argv if spec.script is None else [str(folder / SCRIPT), *argv],
        "output": output,
        "truncate": has_file_to_itself and assignment.attempt == 1,
        "deadlines": _deadlines(spec),
        "warn_signal": int(signal.Signals[spec.warn_signal]) if spec.warn_signal else 0,
        "record": record.model_dump_json(),
    }
    return order, record


def for_check(
    command: str, beside: Order | None, timeout_s: float, marker: str, settings: AgentSettings
) -> Order:
    """A health command, in the surroundings of the rank that it checks, or else of the node."""
    env = beside["env"] if beside else _node_environment() | {"VOLERY_NODE": settings.name}
    order = _order(
        ["/bin/sh", "-c", command], env, beside["cwd"] if beside else "/", marker, settings
    )
    return order | {"deadlines": {"kill_wait_s": 0, "time_limit_s": timeout_s}, "output_cap": 4096}


def _order(
    argv: list[str], env: Mapping[str, str], cwd: str, marker: str, settings: AgentSettings
) -> Order:
    return {
        "program": argv[0] if argv else "",
        "argv": argv,
        "env": {**env, "PWD": cwd, MARKER: marker},
        "cwd": cwd,
        "output": None,
        "output_cap": int(settings.output_cap),
        "warn_signal": 0,
        "abandon_after_s": settings.abandon_after_s,
    }


def _node_environment() -> dict[str, str]:
    """A few of the agent's variables. The rest may hold its secrets."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def _environment(spec: JobSpec, *, shares_files: bool) -> dict[str, str]:
    env = _node_environment()
    if shares_files and spec.submit_path:
        env["PATH"] = os.pathsep.join((spec.submit_path, env.get("PATH", os.defpath)))
    return env | spec.env


def _for_task(text: str, spec: JobSpec, assignment: Assignment) -> str:
    return text.replace("{}", str(assignment.task)) if spec.array else text


def _install_script(script: str, path: Path) -> str:
    """Write the script and return the name to blame if it will not start."""
    text = script if script.startswith("#!") else f"#!/bin/sh\n{script}"
    path.write_text(text, encoding="utf-8")
    path.chmod(0o700)
    return "the script's interpreter " + text.partition("\n")[0].removeprefix("#!").strip()


def _deadlines(spec: JobSpec) -> dict[str, float]:
    deadlines = {"kill_wait_s": spec.kill_wait.total_seconds()}
    if spec.time:
        deadlines["time_limit_s"] = spec.time.total_seconds()
        if spec.warn_signal:
            # A signal in the first moments would arrive before the program had set its handler.
            before = spec.warn_before if spec.warn_before < spec.time else spec.time / 2
            deadlines["warn_after_s"] = (spec.time - before).total_seconds()
    return deadlines


def _health_check(spec: JobSpec) -> HealthCheck | None:
    if not spec.health_command:
        return None
    return HealthCheck(
        command=spec.health_command,
        interval_s=spec.health_interval.total_seconds(),
        start_s=spec.health_start.total_seconds(),
    )


def _free_port(address: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
        trial.bind(("", 0))
        port: int = trial.getsockname()[1]
        return port

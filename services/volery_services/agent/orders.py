"""Works out exactly what a keeper is to run for an assignment."""

import functools
import math
import os
import signal
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.protocol import Assignment, Gang, RankStart
from volery.spec import JobSpec
from volery.wire import Message
from volery_services.agent import gpus, launchers, layout, mpi
from volery_services.agent.effects import Launch
from volery_services.agent.errands import Errand, Share
from volery_services.agent.files.porter import Prepared
from volery_services.agent.settings import AgentSettings
from volery_services.agent.slot import Order
from volery_services.agent.strays import MARKER
from volery_services.agent.tenant import AGENT, Tenant

_OWN_PROGRAMS = sysconfig.get_path("scripts")
"""Last on a task's PATH, so that it finds `volery` however the agent was started."""

_EXPANDED_CHARACTERS = 2 * limits.MIB
_MOST_PROCESSES = 1 << 22
_LEAST_MEMORY_BYTES = 32 * limits.MIB  # The keeper must fit in too, as it starts the rank.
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
    devices: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    gang: Gang | None = None
    has_idle_peers: bool = False
    is_replica: bool = False
    health_check: HealthCheck | None = None
    followers: tuple[Assignment, ...] = ()


class Setting(NamedTuple):
    """What has been made ready for one rank."""

    folder: Path
    prepared: Prepared | None
    meeting: launchers.Meeting | None
    service_port: int | None
    tenant: Tenant
    has_submit_dir: bool

    @property
    def ports(self) -> tuple[int, ...]:
        own = (self.service_port,) if self.service_port else ()
        return own + (self.meeting.ports if self.meeting else ())


def for_rank(
    launch: Launch, setting: Setting, settings: AgentSettings, now: float
) -> tuple[Order, Record]:
    """Also writes the job's script, and its gang's files, into the keeper's folder.

    Raises `VoleryError` if the job cannot start as it is.
    """
    assignment, spec = launch.assignment, launch.brief.spec
    folder, prepared, meeting, port, tenant, has_submit_dir = setting
    cwd = spec.cwd or (spec.submit_dir if has_submit_dir else None)
    stored_entry = prepared.entry if prepared else None
    entry = spec.each_line[assignment.task] if spec.each_line else stored_entry
    env = _environment(launch, setting, shares_files=cwd is not None)
    env |= _identity(launch, setting, settings) | ({} if entry is None else {"VOLERY_ENTRY": entry})
    if meeting:
        if obstacle := launchers.unreachable_peer(meeting.gang):
            raise VoleryError("invalid", obstacle)
        launchers.write_files(meeting.gang, spec, folder, tenant)
        env = launchers.introduce(meeting, spec, env, folder, settings.interface, cwd is None)
    record = Record(
        assignment=assignment,
        start=RankStart(in_scratch=cwd is None and spec.submit_dir is not None, port=port),
        launched_at=now,
        pauses=spec.pauses_when_cut_off,
        devices=launch.devices,
        ports=setting.ports,
        gang=meeting and meeting.gang,
        has_idle_peers=spec.launch == "first" and spec.rank_count > 1,
        is_replica=spec.service,
        health_check=_health_check(spec),
        followers=launch.followers,
    )
    cwd = cwd or f"{folder}/{layout.SCRATCH}"
    order = {
        "id": assignment.key,
        "env": {**env, "PWD": cwd},
        "cwd": cwd,
        "ids": tenant.ids,
        "walls": tenant.walls,
        "limits": share(spec, meeting, settings),
        "output_cap": int(settings.output_cap),
        "abandon_after_s": settings.abandon_after_s,
        "dies_with_agent": False,
        **_command(spec, assignment, entry, setting),
        **_output(spec, assignment),
        **_deadlines(spec, stands_by=_stands_by(spec, assignment)),
        "record": record.model_dump_json(),
    }
    if launch.followers:
        order["followers"] = list(_followers(spec, launch.followers, folder))
        order["folders"] = [f"{folder}/{name}" for name in layout.FOLDERS.values()]
    return order, record


def _followers(spec: JobSpec, followers: Iterable[Assignment], folder: Path) -> Iterator[Order]:
    """How each differs from the first. Those for which the order has no room are not reached."""
    script, room = [str(folder / layout.SCRIPT)] if spec.script else [], _EXPANDED_CHARACTERS
    for assignment in followers:
        text = spec.each_line[assignment.task] if spec.each_line else str(assignment.task)
        if (room := room - _expanded_size(spec.command, text)) < 0:
            return
        argv = script + _filled_in(spec.command, text)
        env = _of_task(assignment) | ({"VOLERY_ENTRY": text} if spec.each_line else {})
        order = {"id": assignment.key, "argv": argv, "env": env, **_output(spec, assignment)}
        yield order if script else order | {"program": argv[0]}


def may_start_in_submit_dir(spec: JobSpec) -> bool:
    return spec.submit_dir is not None and not (spec.files or spec.cwd)


def can_start_in_submit_dir(spec: JobSpec) -> bool:
    """With the rights of the calling thread."""
    return may_start_in_submit_dir(spec) and os.path.isdir(f"{spec.submit_dir}/.")


def for_check(
    command: str, beside: Order | None, timeout_s: float, settings: AgentSettings
) -> Errand:
    """A health command, in the surroundings of the rank that it checks, or else of the node."""
    argv = ["/bin/sh", "-c", command]
    if beside is None:
        return Errand(argv, "/", {**_node_environment(), "VOLERY_NODE": settings.name}, timeout_s)
    alike = {name: beside[name] for name in ("cwd", "env", "ids", "walls", "limits")}
    return Errand(argv, timeout_s=timeout_s, **alike)


def share(spec: JobSpec, meeting: launchers.Meeting | None, settings: AgentSettings) -> Share:
    """`mpirun` starts all that a machine runs under one rank."""
    ranks = 1
    if meeting and spec.launch == "first":
        peers, rank = meeting.gang.peers, meeting.gang.rank
        ranks = sum(peer.address == peers[rank].address for peer in peers)
    cpus = settings.profile.millicpus / 1000 if spec.exclusive else spec.cpus * ranks
    processes = min(settings.processes_per_cpu * math.ceil(cpus), _MOST_PROCESSES)
    memory = max(spec.memory * ranks, _LEAST_MEMORY_BYTES) if spec.memory else 0
    return 0 if spec.exclusive else cpus, int(memory), processes


@functools.cache
def _node_environment() -> Mapping[str, str]:
    """A few of the agent's variables. The rest may hold its secrets."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def _environment(launch: Launch, setting: Setting, shares_files: bool) -> dict[str, str]:
    spec, prepared, env = launch.brief.spec, setting.prepared, dict(_node_environment())
    if setting.tenant != AGENT:
        env.pop("TMPDIR", None)
        env |= setting.tenant.surroundings(setting.folder / layout.SCRATCH)
    if shares_files and spec.submit_path:
        env["PATH"] = os.pathsep.join((spec.submit_path, env.get("PATH", os.defpath)))
    if spec.gpus:
        env["PET_NPROC_PER_NODE"] = str(spec.gpus)  # torchrun starts a worker for each.
    env |= spec.env
    path = [env.get("PATH", os.defpath), _OWN_PROGRAMS]
    if prepared:
        env |= prepared.env
        path = [*prepared.path, *path]
    env["PATH"] = os.pathsep.join(path)
    return env


def _identity(launch: Launch, setting: Setting, settings: AgentSettings) -> dict[str, str]:
    """The variables that no job can override."""
    assignment, folder, port = launch.assignment, setting.folder, setting.service_port
    return {
        **settings.variables,
        "VOLERY_JOB_ID": str(launch.brief.id),
        **_of_task(assignment),
        "VOLERY_NODE": settings.name,
        "VOLERY_RANK": str(assignment.rank),
        "VOLERY_RANKS": str(launch.brief.spec.rank_count),
        "VOLERY_PYTHON": sys.executable,
        "VOLERY_SOCKET": f"{folder}/{layout.TASK_SOCKET}",
        **{variable: f"{folder}/{name}" for variable, name in layout.FOLDERS.items()},
        **({"VOLERY_ADDRESS": settings.profile.address, "VOLERY_PORT": str(port)} if port else {}),
        gpus.VISIBLE: ",".join(launch.devices),
    }


def _of_task(assignment: Assignment) -> dict[str, str]:
    return {
        "VOLERY_TASK_ID": str(assignment.task),
        "VOLERY_ATTEMPT": str(assignment.attempt),
        MARKER: assignment.key,
    }


def _stands_by(spec: JobSpec, assignment: Assignment) -> bool:
    return spec.launch == "first" and assignment.rank > 0


def _command(spec: JobSpec, assignment: Assignment, entry: str | None, setting: Setting) -> Order:
    if _stands_by(spec, assignment):
        return {"program": sys.executable, "argv": mpi.stand_by(setting.folder)}
    argv = list(spec.command)
    if spec.is_array:
        argv = _filled_in(argv, str(assignment.task) if entry is None else entry)
    if spec.script is None:
        return {"program": argv[0], "argv": argv}
    script = setting.folder / layout.SCRIPT
    program = _install_script(spec.script, script, setting.tenant)
    return {"program": program, "argv": [str(script), *argv]}


def _expanded_size(words: Sequence[str], text: str) -> int:
    return sum(len(word) + word.count("{}") * len(text) for word in words)


def _filled_in(words: Sequence[str], text: str) -> list[str]:
    if _expanded_size(words, text) > _EXPANDED_CHARACTERS:
        raise VoleryError("too_large", "its line, put in for each {}, makes the command too long")
    return [word.replace("{}", text) for word in words]


def _output(spec: JobSpec, assignment: Assignment) -> Order:
    """Here `{}` is always the index: a line could name any file."""
    path = spec.output
    if path and spec.is_array:
        path = path.replace("{}", str(assignment.task))
    is_shared = spec.rank_count > 1 or spec.service or (spec.is_array and path == spec.output)
    return {"output": path, "truncate": assignment.attempt == 1 and not is_shared}


def _install_script(script: str, path: Path, tenant: Tenant) -> str:
    """Write the script and return the name to blame if it will not start."""
    text = script if script.startswith("#!") else f"#!/bin/sh\n{script}"
    tenant.write(path, text.encode(), 0o700)
    return "the script's interpreter " + text.partition("\n")[0].removeprefix("#!").strip()


def _deadlines(spec: JobSpec, stands_by: bool) -> Order:
    """A rank that stands by warns its processes, but leaves the time limit to the first."""
    deadlines = {"kill_wait_s": spec.kill_wait.total_seconds()}
    if spec.time:
        deadlines["time_limit_s"] = math.inf if stands_by else spec.time.total_seconds()
        if spec.warn_signal:
            # A signal in the first moments would arrive before the program had set its handler.
            before = spec.warn_before if spec.warn_before < spec.time else spec.time / 2
            deadlines["warn_after_s"] = (spec.time - before).total_seconds()
    warn_signal = int(signal.Signals[spec.warn_signal]) if spec.warn_signal else 0
    return {"deadlines": deadlines, "warn_signal": warn_signal, "stands_by": stands_by}


def _health_check(spec: JobSpec) -> HealthCheck | None:
    if not spec.health_command:
        return None
    return HealthCheck(
        command=spec.health_command,
        interval_s=spec.health_interval.total_seconds(),
        start_s=spec.health_start.total_seconds(),
    )

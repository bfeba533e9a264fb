"""Works out exactly what a keeper is to run for an assignment."""

import math
import os
import signal
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.messages.protocol import Assignment, Gang, RankStart
from volery.messages.stored_job import StoredJob
from volery.placeholders import Placeholders
from volery.wire import Message
from volery_services.agent.core.effects import Launch
from volery_services.agent.files import results
from volery_services.agent.files.stager import Prepared
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.keeper.files import MARKER
from volery_services.agent.launch import launchers, mpi, private_folders, scripts
from volery_services.agent.node import gpus
from volery_services.agent.pool import environment, layout
from volery_services.agent.pool.helper_commands import Errand, Share
from volery_services.agent.pool.keeper_handle import Order
from volery_services.agent.settings import AgentSettings

_OWN_PROGRAMS = sysconfig.get_path("scripts")
"""Last on a task's PATH, so that it finds `volery` however the agent was started."""

_EXPANDED_CHARACTERS = 2 * limits.MIB
_MOST_PROCESSES = 1 << 22
_LEAST_MEMORY_BYTES = 32 * limits.MIB  # The keeper must fit in too, as it starts the rank.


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
    result_rules: results.Rules | None = None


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
    start = start_folder(spec, folder, has_submit_dir)
    in_scratch = start == f"{folder}/{layout.SCRATCH}"
    stored_entry = prepared.entry if prepared else None
    entry = spec.each_line[assignment.task] if spec.each_line else stored_entry
    env = _environment(launch, setting, settings, shares_files=not in_scratch)
    private = private_folders.for_rank(spec, assignment, folder, start, tenant, settings)
    env["TMPDIR"] = spec.env.get("TMPDIR", private.tmpdir)
    env |= _identity(launch, setting, settings) | ({} if entry is None else {"VOLERY_ENTRY": entry})
    if meeting:
        if obstacle := launchers.unreachable_peer(meeting.gang):
            raise VoleryError("invalid", obstacle)
        launchers.write_files(meeting.gang, spec, folder, tenant)
        env = launchers.introduce(meeting, spec, env, folder, settings.interface, in_scratch)
    record = Record(
        assignment=assignment,
        start=RankStart(in_scratch=in_scratch and spec.submit_dir is not None, port=port),
        launched_at=now,
        pauses=spec.pauses_when_cut_off,
        devices=launch.devices,
        ports=setting.ports,
        gang=meeting and meeting.gang,
        has_idle_peers=spec.launch == "first" and spec.rank_count > 1,
        is_replica=spec.service,
        health_check=_health_check(spec),
        followers=launch.followers,
        result_rules=_result_rules(spec, assignment, entry, setting, start, in_scratch),
    )
    script = _script(spec, assignment, setting)
    order = {
        "id": assignment.key,
        "env": {**env, "PWD": start},
        "cwd": start,
        "exec_cwd": script and script.exec_cwd,
        "umask": spec.umask,
        "stdin": spec.stdin and assignment.rank == 0,
        "leftover_s": 0 if spec.service else spec.kill_wait.total_seconds(),
        "ids": tenant.ids,
        "walls": tenant.walls,
        "mounts": private.mounts,
        "limits": share(spec, meeting, settings),
        "output_cap": int(settings.output_cap),
        "whole_output": spec.whole_output,
        "abandon_after_s": settings.abandon_after_s,
        "dies_with_agent": False,
        **_command(spec, assignment, entry, script, folder),
        **_output(spec, assignment),
        **_deadlines(spec, stands_by=_stands_by(spec, assignment)),
        "record": record.model_dump_json(),
    }
    if launch.followers:
        order["followers"] = list(_followers(spec, launch.followers, script, folder))
        order["folders"] = private.reused
    return order, record


def _followers(
    spec: StoredJob, followers: Iterable[Assignment], script: scripts.Script | None, folder: Path
) -> Iterator[Order]:
    """How each differs from the first. Those for which the order has no room are not reached."""
    placeholders, room = _placeholders(spec), _EXPANDED_CHARACTERS
    for assignment in followers:
        line = spec.each_line[assignment.task] if spec.each_line else None
        if (room := room - placeholders.largest_size(spec.command, line)) < 0:
            return
        env = _of_task(assignment) | ({} if line is None else {"VOLERY_ENTRY": line})
        command = _command(spec, assignment, line, script, folder)
        yield {"id": assignment.key, "env": env, **command, **_output(spec, assignment)}


def start_folder(spec: StoredJob, folder: Path, has_submit_dir: bool) -> str:
    return spec.cwd or (has_submit_dir and spec.submit_dir) or f"{folder}/{layout.SCRATCH}"


def may_start_in_submit_dir(spec: StoredJob) -> bool:
    return spec.submit_dir is not None and not (spec.files or spec.cwd)


def can_start_in_submit_dir(spec: StoredJob) -> bool:
    """With the rights of the calling thread."""
    return may_start_in_submit_dir(spec) and os.path.isdir(f"{spec.submit_dir}/.")


def for_check(
    command: str, beside: Order | None, timeout_s: float, settings: AgentSettings
) -> Errand:
    """A health command, in the surroundings of the rank that it checks, or else of the node."""
    argv = ["/bin/sh", "-c", command]
    if beside is None:
        return Errand(argv, "/", {**environment.of_node(), "VOLERY_NODE": settings.name}, timeout_s)
    alike = {name: beside[name] for name in ("cwd", "env", "ids", "walls", "limits")}
    return Errand(argv, timeout_s=timeout_s, mounts=beside.get("mounts"), **alike)


def share(spec: StoredJob, meeting: launchers.Meeting | None, settings: AgentSettings) -> Share:
    """`mpirun` starts all that a machine runs under one rank."""
    ranks = 1
    if meeting and spec.launch == "first":
        peers, rank = meeting.gang.peers, meeting.gang.rank
        ranks = sum(peer.address == peers[rank].address for peer in peers)
    cpus = settings.profile.millicpus / 1000 if spec.exclusive else spec.cpus * ranks
    processes = min(settings.processes_per_cpu * math.ceil(cpus), _MOST_PROCESSES)
    memory = max(spec.memory * ranks, _LEAST_MEMORY_BYTES) if spec.memory else 0
    return 0 if spec.exclusive else cpus, int(memory), processes


def _environment(
    launch: Launch, setting: Setting, settings: AgentSettings, shares_files: bool
) -> dict[str, str]:
    spec, prepared = launch.brief.spec, setting.prepared
    env = environment.with_locale(environment.of_node(), spec.locale)
    if setting.tenant != AGENT:
        env |= setting.tenant.surroundings(setting.folder / layout.SCRATCH)
    if shares_files and spec.submit_path:
        env["PATH"] = os.pathsep.join((spec.submit_path, env.get("PATH", os.defpath)))
    if spec.gpus:
        env["PET_NPROC_PER_NODE"] = str(spec.gpus)  # torchrun starts a worker for each.
    env |= environment.thread_counts(spec, environment.whole_cpus(spec, settings.profile.millicpus))
    env |= spec.env
    env["PYTHONPATH"] = environment.python_path(env, setting.folder)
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
        "VOLERY_CPUS": str(environment.whole_cpus(launch.brief.spec, settings.profile.millicpus)),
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


def _stands_by(spec: StoredJob, assignment: Assignment) -> bool:
    return spec.launch == "first" and assignment.rank > 0


def _script(spec: StoredJob, assignment: Assignment, setting: Setting) -> scripts.Script | None:
    if spec.script is None or _stands_by(spec, assignment):
        return None
    prepared = setting.prepared and setting.prepared.script
    return prepared or scripts.install_privately(spec.script, setting.folder, setting.tenant)


def _command(
    spec: StoredJob,
    assignment: Assignment,
    line: str | None,
    script: scripts.Script | None,
    folder: Path,
) -> Order:
    """`program` is the name to blame if the command will not start."""
    if _stands_by(spec, assignment):
        return {"program": sys.executable, "argv": mpi.stand_by(folder)}
    argv = _filled_in(spec, spec.command, assignment, line)
    if script is None:
        return {"program": argv[0], "argv": argv}
    return {"program": f"the script's interpreter {script.argv[0]}", "argv": script.argv + argv}


def _placeholders(spec: StoredJob) -> Placeholders:
    return Placeholders(has_lines=bool(spec.line_count), named=spec.named_placeholders)


def _filled_in(
    spec: StoredJob, words: Sequence[str], assignment: Assignment, line: str | None
) -> list[str]:
    if not spec.is_array:
        return list(words)
    placeholders = _placeholders(spec)
    if line and placeholders.largest_size(words, line) > _EXPANDED_CHARACTERS:
        raise VoleryError("too_large", "its line, put in for each {}, makes the command too long")
    return [placeholders.fill(word, assignment.task, line) for word in words]


def _output(spec: StoredJob, assignment: Assignment) -> Order:
    """Here `{}` is always the index: a line could name any file."""
    if not spec.output:
        return {"output": None}
    [path] = _filled_in(spec, [spec.output], assignment, None)
    is_shared = spec.is_array and not _placeholders(spec).are_in(spec.output)
    is_shared = is_shared or spec.rank_count > 1 or spec.service
    return {"output": path, "truncate": assignment.attempt == 1 and not is_shared}


def _result_rules(
    spec: StoredJob,
    assignment: Assignment,
    line: str | None,
    setting: Setting,
    start: str,
    in_scratch: bool,
) -> results.Rules | None:
    has_restored = bool(setting.prepared and setting.prepared.has_restored_changes)
    if not (in_scratch or has_restored or spec.results):
        return None
    if in_scratch and os.path.normpath(spec.output or ".").partition("/")[0] == "..":
        cause = f"its output, {spec.output:.200}, would be deleted with its scratch folder"
        raise VoleryError("invalid", f"{cause}; give a path inside that folder, or an absolute one")
    named = _filled_in(spec, spec.results, assignment, line and results.escaped(line))
    if any(path.startswith("/") or ".." in path.split("/") for path in named):
        raise VoleryError("invalid", "its line makes a path of `results` leave the start folder")
    return results.Rules(
        start_folder=start,
        is_temporary=in_scratch,
        named=tuple(named),
        keeps_changes=(in_scratch or has_restored) and not spec.no_results,
        is_home=setting.tenant != AGENT
        and not (setting.tenant.account and setting.tenant.account.home),
        is_for_calls=spec.calls is not None,
        is_alone=spec.rank_count == 1,
        is_first_rank=assignment.rank == 0,
    )


def _deadlines(spec: StoredJob, stands_by: bool) -> Order:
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


def _health_check(spec: StoredJob) -> HealthCheck | None:
    if not spec.health_command:
        return None
    return HealthCheck(
        command=spec.health_command,
        interval_s=spec.health_interval.total_seconds(),
        start_s=spec.health_start.total_seconds(),
    )

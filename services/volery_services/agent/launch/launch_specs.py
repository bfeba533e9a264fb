"""Builds the launch spec for a rank: its command, environment, limits and deadlines."""

import math
import os
import signal
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.messages.protocol import Assignment, Gang, RankStart
from volery.messages.stored_job import StoredJob
from volery.placeholders import Placeholders
from volery.wire import Message
from volery_services.agent import layout
from volery_services.agent.core.effects import Launch
from volery_services.agent.files import results, scripts
from volery_services.agent.files.stager import Staged
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.keeper.launch import LaunchSpec, ResourceLimits
from volery_services.agent.keeper.protocol import MARKER
from volery_services.agent.launch import launchers, mpi, private_folders
from volery_services.agent.node import gpus
from volery_services.agent.pool import environment
from volery_services.agent.settings import AgentSettings

if TYPE_CHECKING:
    from volery_services.agent.keeper.launch import TaskFields

_OWN_PROGRAMS = sysconfig.get_path("scripts")
"""This folder goes last on a task's PATH, so that the task always finds `volery`."""

_EXPANDED_CHARACTERS = 2 * limits.MIB
_MOST_PROCESSES = 1 << 22
_LEAST_MEMORY_BYTES = 32 * limits.MIB  # The keeper is in the cgroup too while it starts the rank.


class HealthCheck(Message):
    command: str
    interval_s: float
    start_s: float


class LaunchRecord(Message):
    """What a later agent needs to adopt the rank. It is stored in the launch spec."""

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
    """The tasks after the first in its launch batch."""
    result_rules: results.ResultRules | None = None


class RankSetup(NamedTuple):
    """What the runner has prepared for one rank before its launch."""

    folder: Path
    staged: Staged | None
    gang_setup: launchers.GangSetup | None
    service_port: int | None
    tenant: Tenant
    has_submit_dir: bool

    @property
    def ports(self) -> tuple[int, ...]:
        own = (self.service_port,) if self.service_port else ()
        return own + (self.gang_setup.ports if self.gang_setup else ())


def for_rank(
    launch: Launch, setup: RankSetup, settings: AgentSettings, now: float
) -> tuple[LaunchSpec, LaunchRecord]:
    """Return the rank's launch spec and record, and write its script and its gang's files.

    Raise `VoleryError` if the job cannot start as it was submitted.
    """
    assignment, spec = launch.assignment, launch.job.spec
    folder, staged, gang_setup, _, tenant, has_submit_dir = setup
    start = start_folder(spec, folder, has_submit_dir)
    in_scratch = start == f"{folder}/{layout.SCRATCH}"
    stored_entry = staged.entry if staged else None
    entry = spec.each_line[assignment.task] if spec.each_line else stored_entry
    env = _environment(launch, setup, settings, shares_files=not in_scratch)
    private = private_folders.for_rank(spec, assignment, folder, start, tenant, settings)
    env["TMPDIR"] = spec.env.get("TMPDIR", private.tmpdir)
    env |= _identity(launch, setup, settings)
    if gang_setup:
        if problem := launchers.unreachable_peer(gang_setup.gang):
            raise VoleryError("invalid", problem)
        launchers.write_files(gang_setup.gang, spec, folder, tenant)
        env = launchers.environment(gang_setup, spec, env, folder, settings.interface, in_scratch)
    record = _record(launch, setup, _result_rules(spec, assignment, entry, setup, start), now)
    script = _script(spec, assignment, setup)
    task = _task_fields(spec, assignment, entry, script, folder)
    task["env"] = {**env, **task["env"], "PWD": start}
    launch_spec = LaunchSpec(
        **task,
        cwd=start,
        exec_cwd=script.exec_cwd if script else None,
        umask=spec.umask,
        stdin=spec.stdin and assignment.rank == 0,
        ids=tenant.ids,
        sandbox=tenant.sandbox,
        mounts=private.mounts,
        limits=limits_for(spec, gang_setup, settings),
        output_cap=int(settings.output_cap),
        whole_output=spec.whole_output,
        deadlines=_deadlines(spec, _stands_by(spec, assignment)),
        warn_signal=int(signal.Signals[spec.warn_signal]) if spec.warn_signal else 0,
        leftover_s=0 if spec.service else spec.kill_wait.total_seconds(),
        stands_by=_stands_by(spec, assignment),
        abandon_after_s=settings.abandon_after_s,
        batched=list(_batched(spec, launch.batched, script, folder)) if launch.batched else [],
        reused_folders=private.reused,
        record=record.model_dump_json(),
    )
    return launch_spec, record


def _record(
    launch: Launch, setup: RankSetup, rules: results.ResultRules | None, now: float
) -> LaunchRecord:
    spec, gang_setup = launch.job.spec, setup.gang_setup
    lacks_submit_dir = bool(rules and rules.is_temporary) and spec.submit_dir is not None
    return LaunchRecord(
        assignment=launch.assignment,
        start=RankStart(in_scratch=lacks_submit_dir, port=setup.service_port),
        launched_at=now,
        pauses=spec.pauses_when_cut_off,
        devices=launch.devices,
        ports=setup.ports,
        gang=gang_setup and gang_setup.gang,
        has_idle_peers=spec.launch == "first" and spec.rank_count > 1,
        is_replica=spec.service,
        health_check=_health_check(spec),
        followers=launch.batched,
        result_rules=rules,
    )


def _task_fields(
    spec: StoredJob,
    assignment: Assignment,
    line: str | None,
    script: scripts.Script | None,
    folder: Path,
) -> "TaskFields":
    """Return the parts of a launch spec that differ between the tasks of one job."""
    if _stands_by(spec, assignment):
        program, argv = sys.executable, mpi.stand_by(folder)
    else:
        argv = (script.argv if script else []) + _filled_in(spec, spec.command, assignment, line)
        program = f"the script's interpreter {argv[0]}" if script else argv[0]
    env = {"VOLERY_TASK_ID": str(assignment.task), "VOLERY_ATTEMPT": str(assignment.attempt)}
    env |= {MARKER: assignment.key} | ({} if line is None else {"VOLERY_ENTRY": line})
    output, truncate = _output(spec, assignment)
    key = assignment.key
    return dict(id=key, program=program, argv=argv, env=env, output=output, truncate=truncate)  # noqa: C408


def _batched(
    spec: StoredJob, tasks: Iterable[Assignment], script: scripts.Script | None, folder: Path
) -> "Iterator[TaskFields]":
    """Yield the later tasks of a launch batch, stopping early if their commands get too large."""
    placeholders, room = _placeholders(spec), _EXPANDED_CHARACTERS
    for assignment in tasks:
        line = spec.each_line[assignment.task] if spec.each_line else None
        if (room := room - placeholders.largest_size(spec.command, line)) < 0:
            return
        yield _task_fields(spec, assignment, line, script, folder)


def start_folder(spec: StoredJob, folder: Path, has_submit_dir: bool) -> str:
    return spec.cwd or (has_submit_dir and spec.submit_dir) or f"{folder}/{layout.SCRATCH}"


def may_start_in_submit_dir(spec: StoredJob) -> bool:
    return spec.submit_dir is not None and not (spec.files or spec.cwd)


def can_start_in_submit_dir(spec: StoredJob) -> bool:
    """Return whether the job may start in its submit folder and this thread can enter it."""
    return may_start_in_submit_dir(spec) and os.path.isdir(f"{spec.submit_dir}/.")


def limits_for(
    spec: StoredJob, gang_setup: launchers.GangSetup | None, settings: AgentSettings
) -> ResourceLimits:
    """Return the rank's limits. Under `--launch first`, one rank hosts all those on its machine."""
    ranks = 1
    if gang_setup and spec.launch == "first":
        peers, rank = gang_setup.gang.peers, gang_setup.gang.rank
        ranks = sum(peer.address == peers[rank].address for peer in peers)
    cpus = settings.profile.millicpus / 1000 if spec.exclusive else spec.cpus * ranks
    processes = min(settings.processes_per_cpu * math.ceil(cpus), _MOST_PROCESSES)
    memory = max(spec.memory * ranks, _LEAST_MEMORY_BYTES) if spec.memory else 0
    return 0 if spec.exclusive else cpus, int(memory), processes


def _environment(
    launch: Launch, setup: RankSetup, settings: AgentSettings, shares_files: bool
) -> dict[str, str]:
    spec, staged = launch.job.spec, setup.staged
    env = environment.with_locale(environment.of_node(), spec.locale)
    if setup.tenant != AGENT:
        env |= setup.tenant.identity_variables(setup.folder / layout.SCRATCH)
    if shares_files and spec.submit_path:
        env["PATH"] = os.pathsep.join((spec.submit_path, env.get("PATH", os.defpath)))
    if spec.gpus:
        env["PET_NPROC_PER_NODE"] = str(spec.gpus)  # torchrun starts a worker for each.
    env |= environment.thread_counts(spec, environment.whole_cpus(spec, settings.profile.millicpus))
    env |= spec.env
    env["PYTHONPATH"] = environment.python_path(env, setup.folder)
    path = [env.get("PATH", os.defpath), _OWN_PROGRAMS]
    if staged:
        env |= staged.env
        path = [*staged.path, *path]
    env["PATH"] = os.pathsep.join(path)
    return env


def _identity(launch: Launch, setup: RankSetup, settings: AgentSettings) -> dict[str, str]:
    """Return the variables that identify the job, rank and node. A job cannot override them."""
    assignment, folder, port = launch.assignment, setup.folder, setup.service_port
    return {
        **settings.variables,
        "VOLERY_JOB_ID": str(launch.job.id),
        "VOLERY_NODE": settings.name,
        "VOLERY_RANK": str(assignment.rank),
        "VOLERY_RANKS": str(launch.job.spec.rank_count),
        "VOLERY_CPUS": str(environment.whole_cpus(launch.job.spec, settings.profile.millicpus)),
        "VOLERY_PYTHON": sys.executable,
        "VOLERY_SOCKET": f"{folder}/{layout.TASK_SOCKET}",
        **{variable: f"{folder}/{name}" for variable, name in layout.FOLDERS.items()},
        **({"VOLERY_ADDRESS": settings.profile.address, "VOLERY_PORT": str(port)} if port else {}),
        gpus.VISIBLE: ",".join(launch.devices),
    }


def _stands_by(spec: StoredJob, assignment: Assignment) -> bool:
    """Return whether the rank only serves remote starts, because rank 0 runs the command."""
    return spec.launch == "first" and assignment.rank > 0


def _script(spec: StoredJob, assignment: Assignment, setup: RankSetup) -> scripts.Script | None:
    if spec.script is None or _stands_by(spec, assignment):
        return None
    staged = setup.staged and setup.staged.script
    return staged or scripts.install_privately(spec.script, setup.folder, setup.tenant)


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


def _output(spec: StoredJob, assignment: Assignment) -> tuple[str | None, bool]:
    """Return the output file, and whether to truncate it. `{}` is the index, never the line."""
    if not spec.output:
        return None, False
    [path] = _filled_in(spec, [spec.output], assignment, None)
    is_shared = spec.is_array and not _placeholders(spec).are_in(spec.output)
    is_shared = is_shared or spec.rank_count > 1 or spec.service
    return path, assignment.attempt == 1 and not is_shared


def _result_rules(
    spec: StoredJob, assignment: Assignment, line: str | None, setup: RankSetup, start: str
) -> results.ResultRules | None:
    in_scratch = start == f"{setup.folder}/{layout.SCRATCH}"
    has_restored = bool(setup.staged and setup.staged.has_restored_changes)
    if not (in_scratch or has_restored or spec.results):
        return None
    if in_scratch and os.path.normpath(spec.output or ".").partition("/")[0] == "..":
        cause = f"its output, {spec.output:.200}, would be deleted with its scratch folder"
        raise VoleryError("invalid", f"{cause}; give a path inside that folder, or an absolute one")
    named = _filled_in(spec, spec.results, assignment, line and results.escaped(line))
    if any(path.startswith("/") or ".." in path.split("/") for path in named):
        raise VoleryError("invalid", "its line makes a path of `results` leave the start folder")
    return results.ResultRules(
        start_folder=start,
        is_temporary=in_scratch,
        named=tuple(named),
        keeps_changes=(in_scratch or has_restored) and not spec.no_results,
        is_home=setup.tenant != AGENT and not (setup.tenant.account and setup.tenant.account.home),
        is_for_calls=spec.calls is not None,
        is_alone=spec.rank_count == 1,
        is_first_rank=assignment.rank == 0,
    )


def _deadlines(spec: StoredJob, stands_by: bool) -> dict[str, float]:
    """Return the arguments of `Deadlines`. A standby rank leaves the time limit to rank 0."""
    deadlines = {"kill_wait_s": spec.kill_wait.total_seconds()}
    if spec.time:
        deadlines["time_limit_s"] = math.inf if stands_by else spec.time.total_seconds()
        if spec.warn_signal:
            # A signal in the first moments would arrive before the program had set its handler.
            before = spec.warn_before if spec.warn_before < spec.time else spec.time / 2
            deadlines["warn_after_s"] = (spec.time - before).total_seconds()
    return deadlines


def _health_check(spec: StoredJob) -> HealthCheck | None:
    if not spec.health_command:
        return None
    return HealthCheck(
        command=spec.health_command,
        interval_s=spec.health_interval.total_seconds(),
        start_s=spec.health_start.total_seconds(),
    )

"""Builds the launch spec for a rank: its command, environment, limits and deadlines."""

import math
import os
import signal
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json

from volery import limits
from volery.errors import VoleryError
from volery.messages.protocol import Assignment, Gang, RankStart
from volery.messages.stored_job import StoredJob
from volery.parameters import TaskValues
from volery.wire import Message
from volery_services.agent import layout
from volery_services.agent.core.effects import Launch
from volery_services.agent.core.starting import time_limits
from volery_services.agent.files import results, scripts
from volery_services.agent.files.stager import Staged
from volery_services.agent.images import own_python
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.keeper.launch import LaunchSpec, ResourceLimits
from volery_services.agent.keeper.protocol import MARKER
from volery_services.agent.launch import containers, launchers, mpi, private_folders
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


@dataclass
class SpecBuilder:
    """Builds a rank's launch spec from the job and from what the runner has prepared."""

    launch: Launch
    settings: AgentSettings
    folder: Path
    tenant: Tenant
    has_submit_dir: bool
    staged: Staged | None
    gang_setup: launchers.GangSetup | None
    service_port: int | None

    def __post_init__(self) -> None:
        self._task, self._spec = task, spec = self.launch.assignment, self.launch.job.spec
        self._container = self._container_builder()
        self._on_node = start_folder(spec, self.folder, self.has_submit_dir)
        self._start = (self._container and self._container.workdir) or self._on_node
        is_scratch = self._container and self._container.keeps_workdir
        self._results_from = self._on_node if is_scratch else self._start
        self._in_scratch = self._results_from == f"{self.folder}/{layout.SCRATCH}"
        self._stands_by = spec.launch == "first" and task.rank > 0
        self._values = self.staged.values if self.staged else spec.values_of(task.task)
        self._placeholders = spec.placeholders

    def build(self, now: float) -> tuple[LaunchSpec, LaunchRecord]:
        """Return the launch spec and its record, and write the script and the gang's files.

        Raise `VoleryError` if the job cannot start as it was submitted.
        """
        spec, task, settings, tenant = self._spec, self._task, self.settings, self.tenant
        private = private_folders.for_rank(spec, task, self.folder, self._on_node, tenant, settings)
        tmpdir = containers.TMPDIR if self._container else private.tmpdir
        env = self._environment() | {"TMPDIR": spec.env.get("TMPDIR", tmpdir)}
        env = self._with_gang(env | self._identity() | self._parents_file())
        plan = None
        if self._container and self.staged:
            env |= self._container.fixed_variables(env)
            plan = self._container.plan(env["HOME"], self.staged.parents_cache)
        record, script = self._record(now), self._script()
        fields = self._task_fields(task, self._values, script)
        fields["env"] = {**env, **fields["env"], "PWD": self._start}
        return LaunchSpec(
            **fields,
            cwd=self._start,
            exec_cwd=script.exec_cwd if script else None,
            umask=spec.umask,
            stdin=spec.stdin and task.rank == 0,
            ids=tenant.ids,
            sandbox=tenant.sandbox,
            mounts=private.mounts,
            container=plan,
            limits=limits_for(spec, self.gang_setup, settings),
            output_cap=int(settings.output_cap),
            whole_output=spec.whole_output,
            secrets=spec.secrets,
            deadlines=_deadlines(spec, task.rank),
            warn_signal=int(signal.Signals[spec.warn_signal]) if spec.warn_signal else 0,
            leftover_s=0 if spec.service else spec.kill_wait.total_seconds(),
            stands_by=self._stands_by,
            abandon_after_s=settings.abandon_after_s,
            batched=list(self._batched(script)),
            reused_folders=private.reused,
            record=record.model_dump_json(),
        ), record

    def _container_builder(self) -> containers.ContainerBuilder | None:
        if not (image := self.staged and self.staged.image):
            return None
        job, devices = self.launch.job, self.launch.devices
        return containers.ContainerBuilder(
            image, job.spec, job.user, self.folder, self.tenant, self.settings, devices
        )

    def _record(self, now: float) -> LaunchRecord:
        spec, gang, port = self._spec, self.gang_setup, self.service_port
        return LaunchRecord(
            assignment=self._task,
            start=RankStart(in_scratch=self._in_scratch and spec.submit_dir is not None, port=port),
            launched_at=now,
            pauses=spec.pauses_when_cut_off,
            devices=self.launch.devices,
            ports=((port,) if port else ()) + (gang.ports if gang else ()),
            gang=gang.gang if gang else None,
            has_idle_peers=spec.launch == "first" and spec.rank_count > 1,
            is_replica=spec.service,
            health_check=_health_check(spec),
            followers=self.launch.batched,
            result_rules=self._result_rules(),
        )

    def _task_fields(
        self, task: Assignment, values: TaskValues, script: scripts.Script | None
    ) -> "TaskFields":
        """Return the parts of a launch spec that differ between the tasks of one job."""
        if self._stands_by:
            program, argv = sys.executable, mpi.stand_by(self.folder, self._spec)
        else:
            argv = (script.argv if script else []) + self._command(values)
            words, argv = argv, self._container.argv(argv) if self._container else argv
            program = f"the script's interpreter {argv[0]}" if script and argv == words else argv[0]
        env = {"VOLERY_TASK_ID": str(task.task), "VOLERY_ATTEMPT": str(task.attempt)}
        env |= {MARKER: (key := task.key)} | values.variables
        output, truncate = self._output(task, values)
        return dict(id=key, program=program, argv=argv, env=env, output=output, truncate=truncate)  # noqa: C408

    def _batched(self, script: scripts.Script | None) -> "Iterator[TaskFields]":
        """Yield the later tasks of a launch batch, up to one that is too large or cannot start."""
        spec, room = self._spec, _EXPANDED_CHARACTERS
        for task in self.launch.batched:
            values = spec.values_of(task.task)
            if (room := room - self._placeholders.largest_size(spec.command, values)) < 0:
                return
            try:
                yield self._task_fields(task, values, script)
            except VoleryError:  # It is given back, and fails when it is launched by itself.
                return

    def _environment(self) -> dict[str, str]:
        spec, millicpus = self._spec, self.settings.profile.millicpus
        env = {} if self._container else self._variables_of_node()
        if spec.gpus:
            env["PET_NPROC_PER_NODE"] = str(spec.gpus)  # torchrun starts a worker for each.
        env |= environment.thread_counts(spec, environment.whole_cpus(spec, millicpus))
        env |= self._container.variables() if self._container else {}
        env |= spec.env | (self.staged.env if self.staged else {})
        env["PYTHONPATH"] = environment.python_path(env, self.folder)
        ours = own_python.PROGRAMS if self._container else _OWN_PROGRAMS
        path = [env.get("PATH", os.defpath), ours]
        if self.staged:
            path = [*self.staged.path, *path]
        env["PATH"] = os.pathsep.join(path)
        return env

    def _variables_of_node(self) -> dict[str, str]:
        """Return the node's and the submitter's variables, which would mean nothing in an image."""
        spec = self._spec
        env = environment.with_locale(environment.of_node(), spec.locale)
        if self.tenant != AGENT:
            env |= self.tenant.identity_variables(self.folder / layout.SCRATCH)
        if spec.submit_path and not self._in_scratch:
            env["PATH"] = os.pathsep.join((spec.submit_path, env.get("PATH", os.defpath)))
        return env

    def _identity(self) -> dict[str, str]:
        """Return the variables that identify the job, rank and node. A job cannot override them."""
        profile, port = self.settings.profile, self.service_port
        return {
            **self.settings.variables,
            "VOLERY_JOB_ID": str(self.launch.job.id),
            "VOLERY_NODE": self.settings.name,
            "VOLERY_RANK": str(self._task.rank),
            "VOLERY_RANKS": str(self._spec.rank_count),
            "VOLERY_CPUS": str(environment.whole_cpus(self._spec, profile.millicpus)),
            "VOLERY_PYTHON": sys.executable,
            "VOLERY_SECRETS": " ".join(self._spec.secrets),
            "VOLERY_SOCKET": f"{self.folder}/{layout.TASK_SOCKET}",
            **{variable: f"{self.folder}/{name}" for variable, name in layout.FOLDERS.items()},
            **({"VOLERY_ADDRESS": profile.address, "VOLERY_PORT": str(port)} if port else {}),
            **self.settings.gpus.variables(self.launch.devices, self._spec.env),
        }

    def _parents_file(self) -> dict[str, str]:
        """Write how the job's parents ended, and return the variable that names the file."""
        if not (parents := self.launch.job.parents):
            return {}
        self.tenant.write(path := self.folder / layout.PARENT_ENDS, to_json(parents, indent=2))
        return {"VOLERY_PARENTS_FILE": str(path)}

    def _with_gang(self, env: dict[str, str]) -> dict[str, str]:
        if not (setup := self.gang_setup):
            return env
        if problem := launchers.unreachable_peer(setup.gang):
            raise VoleryError("invalid", problem)
        spec, folder, interface = self._spec, self.folder, self.settings.interface
        launchers.write_files(setup.gang, spec, folder, self.tenant)
        return launchers.environment(setup, spec, env, folder, interface, self._in_scratch)

    def _script(self) -> scripts.Script | None:
        if self._spec.script is None or self._stands_by:
            return None
        staged = self.staged and self.staged.script
        return staged or scripts.install_privately(self._spec.script, self.folder, self.tenant)

    def _command(self, values: TaskValues) -> list[str]:
        """Return the command, with an array task's values put in for the placeholders."""
        words = self._spec.command
        if not self._spec.is_array:
            return list(words)
        if self._placeholders.largest_size(words, values) > _EXPANDED_CHARACTERS:
            raise VoleryError("too_large", "its values make the command too long when filled in")
        return [self._placeholders.fill(word, values) for word in words]

    def _paths(self, field: str, paths: Sequence[str], values: TaskValues) -> list[str]:
        if not self._spec.is_array:
            return list(paths)
        if self._placeholders.largest_size(paths, values) > _EXPANDED_CHARACTERS:
            raise VoleryError("too_large", f"its values make `{field}` too long when filled in")
        try:
            return [self._placeholders.fill_path(path, values) for path in paths]
        except ValueError as error:
            raise VoleryError("invalid", f"{field}: {error}") from None

    def _output(self, task: Assignment, values: TaskValues) -> tuple[str | None, bool]:
        """Return the output file, and whether to truncate it. `{}` is the index, never the line."""
        if not (spec := self._spec).output:
            return None, False
        [path] = self._paths("output", [spec.output], values._replace(line=None))
        is_shared = spec.is_array and not self._placeholders.has_index(spec.output)
        return path, task.attempt == 1 and not (is_shared or spec.rank_count > 1 or spec.service)

    def _result_rules(self) -> results.ResultRules | None:
        spec, in_scratch, account = self._spec, self._in_scratch, self.tenant.account
        has_restored = bool(self.staged and self.staged.has_restored_changes)
        if not (in_scratch or has_restored or spec.results):
            return None
        if in_scratch and os.path.normpath(spec.output or ".").partition("/")[0] == "..":
            cause = f"its output, {spec.output:.200}, would be deleted with its scratch folder"
            remedy = "give a path inside that folder, or an absolute one"
            raise VoleryError("invalid", f"{cause}; {remedy}")
        named = self._paths("results", spec.results, self._values.with_each(results.escaped))
        return results.ResultRules(
            start_folder=self._results_from,
            is_temporary=in_scratch,
            named=tuple(named),
            keeps_changes=(in_scratch or has_restored) and not spec.no_results,
            is_home=bool(spec.image) or (self.tenant != AGENT and not (account and account.home)),
            is_for_calls=spec.calls is not None,
            is_alone=spec.rank_count == 1,
            is_first_rank=self._task.rank == 0,
        )


def start_folder(spec: StoredJob, folder: Path, has_submit_dir: bool) -> str:
    return spec.cwd or (has_submit_dir and spec.submit_dir) or f"{folder}/{layout.SCRATCH}"


def may_start_in_submit_dir(spec: StoredJob) -> bool:
    return spec.submit_dir is not None and not (spec.brings_files or spec.cwd or spec.image)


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


def _deadlines(spec: StoredJob, rank: int) -> dict[str, float]:
    """Return the arguments of `Deadlines`."""
    limit_s = spec.time.total_seconds() if spec.time else None
    return {"kill_wait_s": spec.kill_wait.total_seconds(), **time_limits(spec, rank, limit_s)}


def _health_check(spec: StoredJob) -> HealthCheck | None:
    if not spec.health_command:
        return None
    return HealthCheck(
        command=spec.health_command,
        interval_s=spec.health_interval.total_seconds(),
        start_s=spec.health_start.total_seconds(),
    )

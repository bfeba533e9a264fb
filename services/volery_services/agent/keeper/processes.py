"""Supervises one rank's processes, from the spawn until the last of them has exited."""

import os

from volery_services.agent.keeper import cpu_share, launch, mounts, protocol, rights, signals, tree
from volery_services.agent.keeper.cgroup_limits import CgroupLimits
from volery_services.agent.keeper.commands import Commands
from volery_services.agent.keeper.container import Container
from volery_services.agent.keeper.core import End, Task
from volery_services.agent.keeper.deadlines import (
    CONTINUE,
    KILL,
    NEVER,
    PAUSE,
    TERMINATE,
    WARN,
    Deadlines,
    LeftoverTimer,
)
from volery_services.agent.keeper.output_file import OutputFile
from volery_services.agent.keeper.spool import Spool
from volery_services.agent.keeper.stdin import Stdin
from volery_services.agent.keeper.usage import FIRST_SAMPLE_S, UsageMeter

_OUT_OF_MEMORY = "out_of_memory"
_INPUT_LOST = "input_lost"
_INTERRUPTIONS = ("stopped", "evicted", "lost")
_LINGER_S = 0.25  # The least time that leftover processes get, so that a `tee` can finish.
_LAST_OUTPUT_S = 5.0
_NAMES_SHOWN = 3
_SHUTDOWN_DELAY_S = 1.0
_SWEEP_S = 0.01
_REPAUSE_S = 0.1
_CHECK_S = 0.1
_LONGEST_SLEEP_S = 0.25  # poll() ignores the time spent in suspend, but leases count it.


class RankProcesses(Task):
    def __init__(
        self,
        spec: launch.LaunchSpec,
        folder: str,
        cgroup: CgroupLimits,
        timers: Deadlines,
        now: float,
        terminal: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(timers)
        self.key = spec.id
        self.terminal = terminal
        """Both ends of the rank's terminal. We hold them, so that it outlasts the agent."""
        self._namespace: mounts.Namespace | None = None
        self._container: Container | None = None
        self._commands: Commands | None = None
        self.spools: list[Spool] = []
        self.stdin: Stdin | None = None
        self._spec = spec
        self._cpus, self._memory_limit, _ = spec.limits
        self._leftovers: LeftoverTimer | None = None
        self._may_have_leftovers = self._needs_lower_priority = False
        self._notes: list[str] = []
        self._output_file: OutputFile | None = None
        self._output_error: str | None = None
        self._spare_copier_until = NEVER
        self._cgroup = cgroup
        self._usage = UsageMeter(spec.ids, 0 if cgroup.are_enforced else self._memory_limit)
        self._failure_pipe: tuple[int, ...] = ()
        self._sample_at = now + FIRST_SAMPLE_S
        self._exit: End | None = None
        self._end_after = self._check_memory_at = now
        self._sweep_at = self._repause_at = NEVER
        if isinstance(outcome := self._launch(folder, now), int):
            self.pid = outcome
        elif self._output_file and self._output_file.copier:
            self._exit = outcome  # Wait for the copier, or the next rank would inherit it.
        else:
            self._finish(outcome)

    @property
    def next_deadline(self) -> float:
        own = min(self._sweep_at, self._repause_at, self._sample_at)
        checks = (part.check_at for part in (self.stdin, self._leftovers) if part)
        return min(self.timers.next_deadline, own, *checks)

    @property
    def longest_sleep_s(self) -> float:
        """How long the keeper may sleep without a look at the clock, the memory and the spools."""
        if self._memory_limit or any(spool.is_backed_up for spool in self.spools):
            return _LONGEST_SLEEP_S
        return cpu_share.polling_interval(_LONGEST_SLEEP_S, self._cpus)

    @property
    def wanted_input(self) -> int | None:
        return self.stdin.wanted if self.stdin else None

    @property
    def commands(self) -> Commands:
        if not self._commands:
            self._commands = Commands(self._spec, self._cgroup, self._namespace, self._container)
        return self._commands

    @property
    def has_exited(self) -> bool:
        """Whether its main process has exited. Others may be left."""
        return self._exit is not None

    def signal(self, number: int, *, main_only: bool) -> None:
        """Send a user's signal to the main process, or to all that would get the warning."""
        if not main_only:
            tree.send_once(number, self._not_to_warn, wakes=number == tree.SIGCONT)
        elif not self._spec.stands_by:
            tree.kill(self.pid, number)

    def perform(self, actions: list[str], now: float) -> None:
        for action in actions:
            if action in (TERMINATE, KILL):
                self._note_leftovers()
            if action == PAUSE:
                self._repause_at = now
            elif action == CONTINUE:
                self._repause_at = NEVER
                tree.thaw(tree.freeze())
            elif action == WARN and self._exit is None:
                tree.send_once(self._spec.warn_signal, self._not_to_warn)
            elif action == TERMINATE:
                tree.send_once(tree.SIGTERM, self._not_to_terminate)
                if self.terminal and self._exit is None:  # An interactive shell ignores SIGTERM.
                    tree.kill(self.pid, tree.SIGHUP)
            elif action == KILL:
                self._cgroup.lift_quota()
                self._sweep_at = now

    def tick(self, now: float) -> None:
        """Reap dead processes, enforce the limits and deadlines, and finish once none is left."""
        has_processes = self._reap(now)
        if now >= self._sample_at:
            self._sample_at = NEVER
            self._cgroup.leave()
            self._usage.start_sampling(self._cpus)
            self._needs_lower_priority = not self._cgroup.are_enforced
        if self._needs_lower_priority and self._exit is None:
            self._needs_lower_priority = not cpu_share.lower_priority(self.pid, self._cpus)
        if not has_processes and self._exit is not None:
            self._sweep_at, self._leftovers = self._end_after, None
            if self.stdin:
                self.stdin.check_at = NEVER
            if now >= self._end_after:
                self._finish(self._exit)
            return
        if self._sample_at == NEVER and now >= self._check_memory_at:
            self._check_memory_at = now + _CHECK_S
            if self._is_out_of_memory():
                self.perform(self.timers.kill(_OUT_OF_MEMORY), now)
        self.perform(self.timers.tick(now), now)
        if self.stdin:
            self.stdin.tick(now)
            if self.stdin.was_overread and not self.timers.cause:
                self.perform(self.timers.kill(_INPUT_LOST), now)
        if self._may_have_leftovers and self._sweep_at == NEVER:
            self._wait_for_leftovers(now)
        if now >= self._sweep_at:
            self._note_leftovers()
            tree.send(tree.SIGKILL, spared=self._copier_to_spare(now))
            self._sweep_at = now + _SWEEP_S
        elif now >= self._repause_at:  # Repeat the pause, since anyone may send a SIGCONT.
            tree.freeze()
            self._repause_at = now + cpu_share.polling_interval(_REPAUSE_S, self._cpus)

    def _wait_for_leftovers(self, now: float) -> None:
        if (timer := self._leftovers) is None:
            self._leftovers = LeftoverTimer(now, self._spec.leftover_s, self._cpus, self._cpu_s())
        elif self.timers.paused_at is not None:
            timer.postpone(now)
        elif now >= timer.check_at and timer.are_out_of_time(now, self._cpu_s()):
            self.perform(self.timers.stop("exit", now), now)

    def _cpu_s(self) -> float:
        return self._usage.cpu_s + tree.cpu_seconds()

    def _note_leftovers(self) -> None:
        """Record which leftover processes are about to be killed, for the rank's end."""
        if not (self._may_have_leftovers and self._exit):
            return
        self._may_have_leftovers, self._leftovers = False, None
        copier = self._output_file and self._output_file.copier
        if not (names := sorted({name for pid, name in tree.running().items() if pid != copier})):
            return
        if self.timers.cause in _INTERRUPTIONS and self._exit["cause"] == "exit":
            # Their work may be unfinished, so it is no success.
            self._exit["cause"] = self.timers.cause
        elif not self._spec.stands_by:
            shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
            self._notes.append(f"what it had left running was killed ({shown})")

    def _copier_to_spare(self, now: float) -> int:
        """Return the output copier's pid while it should be left to finish writing, or else 0."""
        if not self._output_file or self.timers.paused_at is not None:
            return 0
        self._spare_copier_until = min(self._spare_copier_until, now + _LAST_OUTPUT_S)
        return self._output_file.copier if now < self._spare_copier_until else 0

    def _not_to_warn(self, pids: list[int]) -> set[int]:
        """Return what a warning would kill: launchers, a remote start server and commands."""
        commands = self._commands.processes() if self._commands else set()
        own = [pid for pid in pids if pid not in commands]
        launchers = signals.launchers_among(own, self._spec.stands_by, self._spec.ids)
        return commands | launchers | ({self.pid} if self._spec.stands_by else set())

    def _not_to_terminate(self, pids: list[int]) -> set[int]:
        """Send SIGINT to the Pythons that buffer output, and return them and the launchers."""
        server = {self.pid} if self._spec.stands_by else set()  # On TERM it awaits its commands.
        spared = signals.launchers_among(pids, self._spec.stands_by, self._spec.ids) - server
        interrupted = signals.buffering_pythons(set(pids) - spared - server, self._spec.ids)
        for pid in interrupted:
            tree.kill(pid, tree.SIGINT)
        return spared | interrupted

    def _launch(self, folder: str, now: float) -> int | End:
        spec, step = self._spec, "cannot set the job's limits"
        try:
            self._cgroup.enter(*spec.limits)
            step = "cannot start a process"
            for name in () if spec.output or self.terminal else (protocol.STDOUT, protocol.STDERR):
                path, masker = f"{folder}/{name}", spec.masker()
                spool = Spool(path, spec.output_cap, is_whole=spec.whole_output, masker=masker)
                self.spools.append(spool)
            if spec.output:
                self._output_file = OutputFile(spec.output, spec.truncate, spec.masker())
            if spec.stdin:
                self.stdin = Stdin(f"{folder}/{protocol.INPUT}", now)
            write_ends = [spool.write_end for spool in self.spools]
            read_end = self.stdin.read_end if self.stdin else None
            if self.terminal:
                read_end, write_ends = self.terminal[1], [self.terminal[1]] * 2
            streams = read_end, write_ends, self._output_file
            if not (spec.ids or spec.sandbox or spec.container or self.terminal):
                return launch.spawn(spec, streams)
            self._failure_pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._namespace = None if spec.mounts is None else mounts.Namespace(spec.mounts)
            prepare = self._namespace.make if self._namespace else None
            if spec.container:
                self._container = Container(spec.container, self.terminal and self.terminal[1])
            enter = self._container.make if self._container else None
            return launch.fork_confined(spec, streams, self._failure_pipe[1], prepare, enter)
        except OSError as error:
            return launch.failure(step, error, is_node_fault=True)

    def _is_out_of_memory(self) -> bool:
        had_oom_kill = self._cgroup.are_enforced and self._cgroup.had_oom_kill()
        return had_oom_kill or self._usage.is_over_limit

    def _reap(self, now: float) -> bool:
        """Reap the children that have exited, and return whether any process is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._usage.add(usage)
            if pid == self.pid:
                self._on_exit(os.waitstatus_to_exitcode(status), now)
            elif self._commands and pid in self._commands.supervisors:
                self._commands.supervisors.remove(pid)
            elif status and self._output_file and pid == self._output_file.copier:
                self._output_error = self._output_file.error or "its copier was killed"

    def _on_exit(self, code: int, now: float) -> None:
        was_killed = code in (-tree.SIGKILL, 128 + tree.SIGKILL)  # A shell reports it as 137.
        if was_killed and not self.timers.cause and self._cgroup.had_oom_kill():
            self.perform(self.timers.kill(_OUT_OF_MEMORY), now)
        if self._commands:
            self._commands.close()
        failure = launch.reported_failure(self._failure_pipe[0]) if self._failure_pipe else None
        self._exit = failure or {
            "cause": self.timers.cause or "exit",
            "exit_code": code if code >= 0 else 128 - code,
            "signal": None if code >= 0 else -code,
        }
        if self.timers.cause:
            return  # The other processes get the rest of `kill_wait`.
        self._may_have_leftovers = True
        if code < 0 or self._spec.leftover_s <= _LINGER_S:  # After a crash, do not wait for them.
            self._sweep_at = now + _LINGER_S
        if -code in (tree.SIGKILL, tree.SIGTERM):
            # When a node shuts down, its tasks are often killed first. If the keeper dies
            # within this delay too, the end is never reported, and the node counts as lost.
            self._end_after = now + _SHUTDOWN_DELAY_S

    def _close_container(self, container: Container) -> None:
        rights.open_files_as(self._spec.ids)
        lost = container.lost_file()
        rights.open_files_as(None)
        container.close()
        if lost:
            remedy = "write it to $VOLERY_RESULTS_DIR"
            self._notes.append(f"{lost!a:.200} went with its container; {remedy}")

    def _finish(self, outcome: End) -> None:
        for spool in self.spools:
            spool.close()
        for descriptor in (*self._failure_pipe, *(self.terminal or ())):
            os.close(descriptor)
        if self._namespace:
            self._namespace.close()
        if self._container:
            self._close_container(self._container)
        usage = self._usage.close()
        if self._output_file:
            error = self._output_error or self._output_file.error
            if error and outcome["cause"] == "exit":
                detail = f"its output could not be written to {self._spec.output!s:.300}"
                outcome = outcome | {"cause": "unstored", "detail": f"{detail}: {error:.100}"}
            self._output_file.close()
        if stdin := self.stdin:
            if stdin.was_overread and outcome["cause"] == "exit":
                outcome = outcome | {"cause": _INPUT_LOST, "exit_code": None}
            usage["input_bytes"] = max(stdin.bytes_read, 0)
            stdin.close()
            self.stdin = None
        # A shell may outlive a child that was killed for memory, and even exit with 0.
        cause = outcome["cause"]
        if cause == _OUT_OF_MEMORY or (cause == "exit" and self._is_out_of_memory()):
            outcome = {"cause": _OUT_OF_MEMORY, "exit_code": 137, "signal": tree.SIGKILL}
            if self._cgroup.are_enforced:  # The cgroup's peak includes files in /dev/shm.
                charged = min(self._cgroup.peak_bytes() or self._memory_limit, self._memory_limit)
                usage["peak_memory_bytes"] = max(usage["peak_memory_bytes"], charged)
        self.end = outcome | usage
        self.end["was_paused"] = self.timers.was_paused
        self.end["paused_s"] = self.timers.paused_s
        self.end["output_bytes"] = sum(spool.size for spool in self.spools)
        if any(spool.is_in_parts for spool in self.spools):
            self.end["output_is_in_parts"] = True
        self.spools = []
        if self._notes:
            self.end["notes"] = self._notes

"""One rank's processes, from the spawn until the last of them is gone."""

import marshal
import os

from volery_services.agent.keeper import files, launch, middlemen, pythons, tree, watch
from volery_services.agent.keeper.bounds import Bounds
from volery_services.agent.keeper.leftovers import Leftovers
from volery_services.agent.keeper.output_file import OutputFile
from volery_services.agent.keeper.spool import Spool
from volery_services.agent.keeper.stdin import Stdin
from volery_services.agent.keeper.usage import FIRST_SAMPLE_S, Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OUT_OF_MEMORY = "out_of_memory"
_INPUT_LOST = "input_lost"
_INTERRUPTIONS = ("stopped", "evicted", "lost")
_LINGER_S = 0.25  # For helpers, such as a `tee`, when leftover processes get no longer than this.
_LAST_OUTPUT_S = 5.0
_NAMES_SHOWN = 3
_DOUBT_S = 1.0
_SWEEP_S = 0.01
_REPAUSE_S = 0.1
_LOOK_S = 0.1


class Rank:
    def __init__(
        self, order: "dict[str, Any]", folder: str, bounds: Bounds, lease_until: float, now: float
    ) -> None:
        self.id: str = order["id"]
        self.pid = 0
        self.end: dict[str, object] | None = None
        self.spools: list[Spool] = []
        self.stdin: Stdin | None = None
        self.watch = watch.Watch(now, lease_until, **order["deadlines"])
        self.abandon_after_s: float = order["abandon_after_s"]
        self.dies_with_agent: bool = order["dies_with_agent"]
        self.has_walls = bool(order["walls"])
        self._warn_signal: int = order["warn_signal"]
        self._stands_by: bool = order.get("stands_by", False)
        self._ids = order["ids"]
        self._cpus: float = order["limits"][0]
        self._leftover_s: float = order["leftover_s"]
        self._leftovers: Leftovers | None = None
        self._may_have_leftovers = False
        self._notes: list[str] = []
        self._output_file: OutputFile | None = None
        self._output_path: str | None = order["output"]
        self._output_error: str | None = None
        self._spare_copier_until = watch.NEVER
        self._bounds = bounds
        self._memory_limit: int = order["limits"][1]
        self._usage = Usage(self._ids, 0 if bounds.are_enforced else self._memory_limit)
        self._complaints: tuple[int, ...] = ()
        self._sample_at = now + FIRST_SAMPLE_S
        self._exit: dict[str, object] | None = None
        self._end_after = self._look_at = now
        self._sweep_at = self._repause_at = watch.NEVER
        if now >= lease_until:
            self._finish({"cause": "returned", "detail": "its lease lapsed before it could start"})
        elif isinstance(outcome := self._launch(order, folder, now), int):
            self.pid = outcome
        elif self._output_file and self._output_file.copier:
            self._exit = outcome  # The copier ends at once, and must not be left to the next rank.
        else:
            self._finish(outcome)

    @property
    def next_deadline(self) -> float:
        own = min(self._sweep_at, self._repause_at, self._sample_at)
        looks = (part.look_at for part in (self.stdin, self._leftovers) if part)
        return min(self.watch.next_deadline, own, *looks)

    def perform(self, actions: list[str], now: float) -> None:
        for action in actions:
            if action in (watch.TERMINATE, watch.KILL):
                self._note_leftovers()
            if action == watch.PAUSE:
                self._repause_at = now
            elif action == watch.CONTINUE:
                self._repause_at = watch.NEVER
                tree.thaw(tree.freeze())
            elif action == watch.WARN and self._exit is None:
                tree.send_once(self._warn_signal, self._not_to_warn)
            elif action == watch.TERMINATE:
                tree.send_once(tree.SIGTERM, self._not_to_terminate)
            elif action == watch.KILL:
                self._bounds.lift_quota()
                self._sweep_at = now

    def tick(self, now: float) -> None:
        has_processes = self._reap(now)
        if now >= self._sample_at:
            self._sample_at = watch.NEVER
            self._bounds.step_out()
            self._usage.start_sampling()
        if not has_processes and self._exit is not None:
            self._sweep_at, self._leftovers = self._end_after, None
            if self.stdin:
                self.stdin.look_at = watch.NEVER
            if now >= self._end_after:
                self._finish(self._exit)
            return
        if self._sample_at == watch.NEVER and now >= self._look_at:
            self._look_at = now + _LOOK_S
            if self._is_out_of_memory():
                self.perform(self.watch.kill(_OUT_OF_MEMORY), now)
        self.perform(self.watch.tick(now), now)
        if self.stdin:
            self.stdin.tick(now)
            if self.stdin.was_overread and not self.watch.cause:
                self.perform(self.watch.kill(_INPUT_LOST), now)
        if self._may_have_leftovers and self._sweep_at == watch.NEVER:
            self._wait_for_leftovers(now)
        if now >= self._sweep_at:
            self._note_leftovers()
            tree.send(tree.SIGKILL, spared=self._copier_to_spare(now))
            self._sweep_at = now + _SWEEP_S
        elif now >= self._repause_at:  # Again and again, since anyone may send a SIGCONT.
            tree.freeze()
            self._repause_at = now + _REPAUSE_S

    def _wait_for_leftovers(self, now: float) -> None:
        if self._leftovers is None:
            self._leftovers = Leftovers(now, self._leftover_s, self._cpus, self._cpu_s())
        elif self.watch.paused_at is not None:
            self._leftovers.postpone(now)
        elif now >= self._leftovers.look_at and self._leftovers.are_out_of_time(now, self._cpu_s()):
            self.perform(self.watch.stop("exit", now), now)

    def _cpu_s(self) -> float:
        return self._usage.cpu_s + tree.cpu_seconds()

    def _note_leftovers(self) -> None:
        """Record which processes are about to be killed after the first one has ended."""
        if not (self._may_have_leftovers and self._exit):
            return
        self._may_have_leftovers, self._leftovers = False, None
        copier = self._output_file and self._output_file.copier
        if not (names := sorted({name for pid, name in tree.running().items() if pid != copier})):
            return
        if self.watch.cause in _INTERRUPTIONS and self._exit["cause"] == "exit":
            self._exit["cause"] = self.watch.cause  # Its work may not be done, so it is no success.
        elif not self._stands_by:
            shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
            self._notes.append(f"what it had left running was killed ({shown})")

    def _copier_to_spare(self, now: float) -> int:
        """The copier ends by itself once all others are dead and their output is in the file."""
        if not self._output_file or self.watch.paused_at is not None:
            return 0
        self._spare_copier_until = min(self._spare_copier_until, now + _LAST_OUTPUT_S)
        return self._output_file.copier if now < self._spare_copier_until else 0

    def _not_to_warn(self, pids: list[int]) -> set[int]:
        return middlemen.among(pids, self._stands_by, self._ids) | self._standing_by

    def _not_to_terminate(self, pids: list[int]) -> set[int]:
        spared = middlemen.among(pids, self._stands_by, self._ids) - self._standing_by
        interrupted = pythons.holding_output(set(pids) - spared - self._standing_by, self._ids)
        for pid in interrupted:
            tree.kill(pid, tree.SIGINT)
        return spared | interrupted

    @property
    def _standing_by(self) -> set[int]:
        """The server of remote starts would die of a warning, but after TERM it waits for them."""
        return {self.pid} if self._stands_by else set()

    def _launch(self, order: "dict[str, Any]", folder: str, now: float) -> int | launch.Failure:
        step = "cannot set the job's limits"
        try:
            self._bounds.step_in(*order["limits"])
            step = "cannot start a process"
            is_whole = order.get("whole_output", False)
            for name in () if order["output"] else (files.STDOUT, files.STDERR):
                self.spools.append(
                    Spool(f"{folder}/{name}", order["output_cap"], is_whole=is_whole)
                )
            if order["output"]:
                self._output_file = OutputFile(order["output"], order["truncate"])
            if order["stdin"]:
                self.stdin = Stdin(f"{folder}/{files.INPUT}", now)
            inlets = [spool.inlet for spool in self.spools]
            outlet = self.stdin.outlet if self.stdin else None
            streams = launch.Streams(outlet, inlets, self._output_file)
            if not (order["ids"] or order["walls"]):
                return launch.directly(order, streams)
            self._complaints = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            return launch.confined(order, streams, self._complaints[1])
        except OSError as error:
            return launch.node_fault(step, error)

    def _complaint(self) -> launch.Failure | None:
        """Why a confined child did not become the program, if it did not."""
        try:
            return marshal.loads(os.read(self._complaints[0], 4096)) if self._complaints else None
        except BlockingIOError:
            return None

    def _is_out_of_memory(self) -> bool:
        return self._usage.is_over_limit or (
            self._bounds.are_enforced and self._bounds.has_killed()
        )

    def _was_overrun(self, outcome: dict[str, object]) -> bool:
        """A shell may outlive a child that was killed for memory, and even exit with 0."""
        return outcome["cause"] == "exit" and self._is_out_of_memory()

    def _reap(self, now: float) -> bool:
        """Collect the dead, and say whether any process is left."""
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
            elif status and self._output_file and pid == self._output_file.copier:
                self._output_error = self._output_file.error or "its copier was killed"

    def _on_exit(self, code: int, now: float) -> None:
        if code == -tree.SIGKILL and not self.watch.cause and self._bounds.has_killed():
            self.perform(self.watch.kill(_OUT_OF_MEMORY), now)
        self._exit = self._complaint() or {
            "cause": self.watch.cause or "exit",
            "exit_code": code if code >= 0 else 128 - code,
            "signal": None if code >= 0 else -code,
        }
        if self.watch.cause:
            return  # The other processes have the rest of their wait.
        self._may_have_leftovers = True
        if code < 0 or self._leftover_s <= _LINGER_S:  # After a crash, nothing is worth the wait.
            self._sweep_at = now + _LINGER_S
        if -code in (tree.SIGKILL, tree.SIGTERM):
            # When a whole node is killed or shut down, the task is often the first to go. If we
            # follow within this time, its end is never told, and counts as a lost node.
            self._end_after = now + _DOUBT_S

    def _finish(self, outcome: dict[str, object]) -> None:
        for spool in self.spools:
            spool.close()
        for descriptor in self._complaints:
            os.close(descriptor)
        usage = self._usage.close()
        if self._output_file:
            outcome = self._with_output_error(
                outcome, self._output_error or self._output_file.error
            )
            self._output_file.close()
        if stdin := self.stdin:
            if stdin.was_overread and outcome["cause"] == "exit":
                outcome = outcome | {"cause": _INPUT_LOST, "exit_code": None}
            usage["input_bytes"] = max(stdin.bytes_read, 0)
            stdin.close()
            self.stdin = None
        if outcome["cause"] == _OUT_OF_MEMORY or self._was_overrun(outcome):
            outcome = {"cause": _OUT_OF_MEMORY, "exit_code": 137, "signal": tree.SIGKILL}
            if self._bounds.are_enforced:  # Files in /dev/shm count too, and are no process's.
                charged = min(self._bounds.peak_bytes() or self._memory_limit, self._memory_limit)
                usage["peak_memory_bytes"] = max(usage["peak_memory_bytes"], charged)
        self.end = outcome | usage
        self.end["was_paused"] = self.watch.was_paused
        self.end["output_bytes"] = sum(spool.size for spool in self.spools)
        if any(spool.is_in_parts for spool in self.spools):
            self.end["output_is_in_parts"] = True
        self.spools = []
        if self._notes:
            self.end["notes"] = self._notes

    def _with_output_error(
        self, outcome: dict[str, object], error: str | None
    ) -> dict[str, object]:
        if not error or outcome["cause"] != "exit":
            return outcome
        detail = f"its output could not be written to {self._output_path!s:.300}: {error:.100}"
        return outcome | {"cause": "unstored", "detail": detail}

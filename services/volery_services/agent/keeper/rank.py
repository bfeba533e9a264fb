"""One rank's processes, from the spawn until the last of them is gone."""

import marshal
import os

from volery_services.agent.keeper import files, launch, middlemen, tree, watch
from volery_services.agent.keeper.bounds import Bounds
from volery_services.agent.keeper.spool import Spool
from volery_services.agent.keeper.usage import FIRST_SAMPLE_S, Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OUT_OF_MEMORY = "out_of_memory"
_LINGER_S = 0.25  # For helpers, such as a `tee`, that finish just after the main process.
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
        self.watch = watch.Watch(now, lease_until, **order["deadlines"])
        self.abandon_after_s: float = order["abandon_after_s"]
        self.dies_with_agent: bool = order["dies_with_agent"]
        self.has_walls = bool(order["walls"])
        self._warn_signal: int = order["warn_signal"]
        self._stands_by: bool = order.get("stands_by", False)
        self._ids = order["ids"]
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
        elif isinstance(outcome := self._launch(order, folder), int):
            self.pid = outcome
        else:
            self._finish(outcome)

    @property
    def next_deadline(self) -> float:
        return min(self.watch.next_deadline, self._sweep_at, self._repause_at, self._sample_at)

    def perform(self, actions: list[str], now: float) -> None:
        for action in actions:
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
            self._sweep_at = self._end_after
            if now >= self._end_after:
                self._finish(self._exit)
            return
        if self._sample_at == watch.NEVER and now >= self._look_at:
            self._look_at = now + _LOOK_S
            if self._is_out_of_memory():
                self.perform(self.watch.kill(_OUT_OF_MEMORY), now)
        self.perform(self.watch.tick(now), now)
        if now >= self._sweep_at:
            tree.send(tree.SIGKILL)
            self._sweep_at = now + _SWEEP_S
        elif now >= self._repause_at:  # Again and again, since anyone may send a SIGCONT.
            tree.freeze()
            self._repause_at = now + _REPAUSE_S

    def _not_to_warn(self, pids: list[int]) -> set[int]:
        return middlemen.among(pids, self._stands_by, self._ids) | self._standing_by

    def _not_to_terminate(self, pids: list[int]) -> set[int]:
        return middlemen.among(pids, self._stands_by, self._ids) - self._standing_by

    @property
    def _standing_by(self) -> set[int]:
        """The server of remote starts would die of a warning, but after TERM it waits for them."""
        return {self.pid} if self._stands_by else set()

    def _launch(self, order: "dict[str, Any]", folder: str) -> int | launch.Failure:
        step = "cannot set the job's limits"
        try:
            self._bounds.step_in(*order["limits"])
            step = "cannot start a process"
            for name in () if order["output"] else (files.STDOUT, files.STDERR):
                self.spools.append(Spool(f"{folder}/{name}", order["output_cap"]))
            inlets = [spool.inlet for spool in self.spools]
            if not (order["ids"] or order["walls"]):
                return launch.directly(order, inlets)
            self._complaints = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            return launch.confined(order, inlets, self._complaints[1])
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
        if outcome["cause"] == _OUT_OF_MEMORY or self._was_overrun(outcome):
            outcome = {"cause": _OUT_OF_MEMORY, "exit_code": 137, "signal": tree.SIGKILL}
            if self._bounds.are_enforced:  # Files in /dev/shm count too, and are no process's.
                charged = min(self._bounds.peak_bytes() or self._memory_limit, self._memory_limit)
                usage["peak_memory_bytes"] = max(usage["peak_memory_bytes"], charged)
        self.end = outcome | usage
        self.end["was_paused"] = self.watch.was_paused
        self.end["output_bytes"] = sum(spool.size for spool in self.spools)
        self.spools = []

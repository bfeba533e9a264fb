"""One rank's processes, from the spawn until the last of them is gone."""

import errno
import os

from volery_services.agent.keeper import files, middlemen, tree, watch
from volery_services.agent.keeper.spool import Spool
from volery_services.agent.keeper.usage import FIRST_SAMPLE_S, Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NODE_FAULTS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_ALL_SIGNALS = set(range(1, 32)) - {tree.SIGKILL, tree.SIGSTOP}
_LINGER_S = 0.25  # For helpers, such as a `tee`, that finish just after the main process.
_DOUBT_S = 1.0
_SWEEP_S = 0.01
_REPAUSE_S = 0.1


class Rank:
    def __init__(
        self, order: "dict[str, Any]", folder: str, lease_until: float, now: float
    ) -> None:
        self.id: str = order["id"]
        self.pid = 0
        self.end: dict[str, object] | None = None
        self.spools: list[Spool] = []
        self.watch = watch.Watch(now, lease_until, **order["deadlines"])
        self.abandon_after_s: float = order["abandon_after_s"]
        self._warn_signal: int = order["warn_signal"]
        self._stands_by: bool = order.get("stands_by", False)
        self._usage = Usage()
        self._sample_at = now + FIRST_SAMPLE_S
        self._exit: dict[str, object] | None = None
        self._end_after = now
        self._sweep_at = self._repause_at = watch.NEVER
        if now >= lease_until:
            self._finish({"cause": "returned", "detail": "its lease lapsed before it could start"})
        elif failure := self._spawn(order, folder):
            self._finish(failure)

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
                self._sweep_at = now

    def tick(self, now: float) -> None:
        has_processes = self._reap(now)
        if now >= self._sample_at:
            self._sample_at = watch.NEVER
            self._usage.start_sampling()
        if not has_processes and self._exit is not None:
            self._sweep_at = self._end_after
            if now >= self._end_after:
                self._finish(self._exit)
            return
        self.perform(self.watch.tick(now), now)
        if now >= self._sweep_at:
            tree.send(tree.SIGKILL)
            self._sweep_at = now + _SWEEP_S
        elif now >= self._repause_at:  # Again and again, since anyone may send a SIGCONT.
            tree.freeze()
            self._repause_at = now + _REPAUSE_S

    def _not_to_warn(self, pids: list[int]) -> set[int]:
        return middlemen.among(pids, self._stands_by) | self._standing_by

    def _not_to_terminate(self, pids: list[int]) -> set[int]:
        return middlemen.among(pids, self._stands_by) - self._standing_by

    @property
    def _standing_by(self) -> set[int]:
        """The server of remote starts would die of a warning, but after TERM it waits for them."""
        return {self.pid} if self._stands_by else set()

    def _spawn(self, order: "dict[str, Any]", folder: str) -> dict[str, object] | None:
        """Start the program, or return the end that says why it would not start."""
        argv, step = order["argv"], f"cannot start in {order['cwd']}"
        try:
            os.chdir(order["cwd"])
            step = f"cannot write to {order['output']}"
            outputs = self._open_outputs(order, folder)
            step = f"cannot run {order['program']}"
            os.putenv("PATH", order["env"].get("PATH", os.defpath))  # posix_spawnp searches ours.
            try:
                self.pid = os.posix_spawnp(
                    argv[0],
                    argv,
                    order["env"],
                    file_actions=[(os.POSIX_SPAWN_DUP2, fd, n + 1) for n, fd in enumerate(outputs)],
                    setsid=True,
                    setsigdef=_ALL_SIGNALS,
                )
            finally:
                if order["output"]:
                    os.close(outputs[0])
        except OSError as error:
            is_missing = error.errno == errno.ENOENT and step.startswith("cannot run")
            cause = "program not found" if is_missing else error.strerror
            return {
                "cause": "returned" if error.errno in _NODE_FAULTS else "unstartable",
                "detail": f"{step[:400]}: {cause}",
                "exit_code": 127 if is_missing else 126,
            }
        except ValueError as error:  # A task's line was empty where a program should be named.
            return {"cause": "unstartable", "detail": f"{step[:400]}: {error}", "exit_code": 126}
        finally:
            os.chdir("/")
        return None

    def _open_outputs(self, order: "dict[str, Any]", folder: str) -> list[int]:
        if order["output"]:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK  # A FIFO must not block.
            file = os.open(order["output"], flags | (os.O_TRUNC if order["truncate"] else 0), 0o666)
            os.set_blocking(file, True)
            return [file, file]
        for name in (files.STDOUT, files.STDERR):
            self.spools.append(Spool(f"{folder}/{name}", order["output_cap"]))
        return [spool.inlet for spool in self.spools]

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
        self._exit = {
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
        self.end = outcome | self._usage.close()
        self.end["was_paused"] = self.watch.was_paused
        self.end["output_bytes"] = sum(spool.size for spool in self.spools)
        self.spools = []

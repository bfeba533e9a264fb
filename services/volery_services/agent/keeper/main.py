"""The keeper's loop: obey the agent if there is one, and keep the deadlines either way."""

import _signal  # type: ignore[import-not-found]  # `signal` and `socket` would triple the start.
import _socket
import ctypes
import marshal
import os
import select
import time

from volery_services.agent.keeper import files, tree
from volery_services.agent.keeper.batch import Sprint
from volery_services.agent.keeper.bounds import Bounds
from volery_services.agent.keeper.rank import Rank
from volery_services.agent.keeper.watch import NEVER

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_SLEEP_S = 0.25  # poll() does not count a machine's suspend, and leases do.


def main(folder: str, descriptor: str) -> None:
    listener = int(descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(listener, False)
    Keeper(folder, _socket.socket(fileno=listener)).run()


class Keeper:
    def __init__(self, folder: str, listener: _socket.socket) -> None:
        self._folder = folder
        self._listener = listener
        self._agent: _socket.socket | None = None
        self._agent_left_at = 0.0
        self._rank: Rank | None = None
        self._sprint: Sprint | None = None
        self._bounds: Bounds | None = None
        self._told: dict[str, object] | None = None
        self._child_died, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        _signal.signal(tree.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        self._accept()
        while self._agent or self._running:
            self._wait()
            if rank := self._running:
                now = _now()
                self._kill_if_abandoned(rank, now)
                rank.tick(now)
            self._sprint_on()
            self._tell()
        if self._rank:
            self._leave_word()

    @property
    def _running(self) -> Rank | None:
        return self._rank if self._rank and self._rank.end is None else None

    @property
    def _unsettled(self) -> Sprint | None:
        return self._sprint if self._sprint and not self._sprint.is_settled else None

    def _sprint_on(self) -> None:
        while (sprint := self._unsettled) and self._rank and self._bounds:
            if not (order := sprint.advance(self._rank.end, now := _now())):
                return
            self._rank = Rank(order, self._folder, self._bounds, sprint.lease_until, now)

    def _wait(self) -> None:
        rank = self._running
        handlers = {self._child_died: self._drain_wakeups, self._listener.fileno(): self._accept}
        spools = [spool for spool in (rank.spools if rank else ()) if not spool.is_backed_up]
        handlers |= {spool.pipe: spool.pump for spool in spools}
        if self._agent:
            handlers[self._agent.fileno()] = self._obey
        poll = select.poll()
        for descriptor in handlers:
            poll.register(descriptor, select.POLLIN)
        if rank and (stdin := rank.stdin) and stdin.has_pending and stdin.inlet is not None:
            handlers[stdin.inlet] = stdin.write_some
            poll.register(stdin.inlet, select.POLLOUT)
        for descriptor, _ in poll.poll(1000 * self._patience_s(rank) if rank else None):
            handlers[descriptor]()

    def _patience_s(self, rank: Rank) -> float:
        settle_at = sprint.settle_at if (sprint := self._unsettled) else NEVER
        return min(max(min(rank.next_deadline, settle_at) - _now(), 0), _LONGEST_SLEEP_S)

    def _drain_wakeups(self) -> object:
        return os.read(self._child_died, 4096)

    def _accept(self) -> None:
        descriptor, _ = self._listener._accept()  # type: ignore[attr-defined]
        caller = _socket.socket(fileno=descriptor)
        if self._rank and self._rank.has_walls and _may_be_the_rank(caller):
            caller.close()
            return
        if self._agent:
            self._agent.close()
        self._agent, self._told = caller, None
        self._agent.setblocking(False)

    def _obey(self) -> None:
        assert self._agent
        try:
            message = self._agent.recv(files.MESSAGE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        now = _now()
        if not message:
            self._agent.close()
            self._agent, self._agent_left_at = None, now
            return
        verb, argument = marshal.loads(message)
        if verb == files.RUN:
            with open(f"{self._folder}/{files.ORDER}", "rb") as file:
                order = marshal.loads(file.read())
            self._bounds = self._bounds or Bounds(order["cgroup"])
            self._sprint = Sprint(order, self._folder, argument, now)
            self._rank = Rank(order, self._folder, self._bounds, argument, now)
        elif rank := self._running:
            if verb == files.RENEW:
                rank.watch.renew(argument, now)
            elif verb == files.RESUME:
                rank.perform(rank.watch.resume(argument, now), now)
            elif verb == files.REVOKE:
                rank.watch.revoke(now)
            elif verb == files.STOP:
                rank.perform(rank.watch.stop(argument, now), now)
            elif verb == files.KILL:
                rank.perform(rank.watch.kill(argument), now)
            elif verb == files.FEED and rank.stdin:
                rank.stdin.accept(argument[0], argument[1], now)

    def _kill_if_abandoned(self, rank: Rank, now: float) -> None:
        """Without an agent a paused rank can never resume, and would hold its memory for good."""
        if self._agent:
            return
        paused_at = NEVER if rank.watch.paused_at is None else rank.watch.paused_at
        alone_s = now - max(paused_at, self._agent_left_at)
        if rank.dies_with_agent or alone_s >= rank.abandon_after_s:
            rank.perform(rank.watch.kill("lost"), now)

    def _status(self) -> dict[str, object]:
        if not (rank := self._rank):
            return {}
        paused = rank.watch.paused_at is not None
        passed = self._sprint.passed if self._sprint else []
        return {
            "id": rank.id,
            "pid": rank.pid,
            "paused": paused,
            "end": rank.end,
            "passed": passed,
            "wants_input": rank.stdin and rank.stdin.wanted,
        }

    def _tell(self) -> None:
        if self._agent and not self._unsettled and (status := self._status()) != self._told:
            try:
                self._agent.send(marshal.dumps(status, files.MARSHAL_VERSION))
            except OSError:
                return  # The agent is gone or behind, and is told on a later round.
            self._told = status

    def _leave_word(self) -> None:
        draft = f"{self._folder}/{files.END}.draft"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(marshal.dumps(self._status(), files.MARSHAL_VERSION))
        os.replace(draft, f"{self._folder}/{files.END}")


def _may_be_the_rank(caller: _socket.socket) -> bool:
    """Landlock lets a rank connect to all in its folder. A caller may have died to hide itself."""
    credentials = caller.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid = memoryview(credentials).cast("i")[0]
    if pid in tree.descendants():
        return True
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return True
    return False


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)

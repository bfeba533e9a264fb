"""Runs further commands inside a rank, for `volery exec`.

For each, the keeper forks a supervisor, which starts the command as the rank itself was started.
Both are the keeper's descendants, so they pause and die with the rank. The supervisor adopts all
that the command leaves behind, and kills it when the command, its stream or the rank ends.

On the call's socket, the supervisor sends the command's descriptors and later its end. The agent
sends signals' numbers and the end of the input, and closes the socket to hang up.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import termios
import time

from volery_services.agent.keeper import cpu_share, descriptors, launch, mounts, protocol, tree
from volery_services.agent.keeper.cgroup_limits import CgroupLimits
from volery_services.agent.keeper.container import Container
from volery_services.agent.keeper.core import End
from volery_services.agent.keeper.deadlines import NEVER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LINGER_S = 0.25  # Leftover processes get this long, so that a `tee` can finish.
_HANG_UP_S = 2.0
_SWEEP_S = 0.01


class Commands:
    """The keeper's side of one rank's commands."""

    def __init__(
        self,
        spec: launch.LaunchSpec,
        cgroup: CgroupLimits,
        namespace: mounts.Namespace | None,
        container: Container | None,
    ) -> None:
        self.supervisors: set[int] = set()
        self._spec, self._cgroup, self._namespace = spec, cgroup, namespace
        self._container = container
        self._rank_ended, self._rank_runs = os.pipe()

    def start(self, call: _socket.socket, request: "dict[str, Any]") -> None:
        # Signals for the rank's processes must not end a supervisor, even in its first moment.
        unblocked = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            if pid := os.fork():
                self.supervisors.add(pid)
                return
            try:
                self._supervise(call, request)
            finally:
                os._exit(0)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, unblocked)

    def processes(self) -> set[int]:
        return {pid for it in self.supervisors for pid in (it, *tree.send(0, below=it))}

    def close(self) -> None:
        """Make all supervisors kill their commands. The keeper's death has the same effect."""
        os.close(self._rank_runs)
        os.close(self._rank_ended)

    def _supervise(self, call: _socket.socket, request: "dict[str, Any]") -> None:
        kept = [call.fileno(), self._rank_ended]
        _close_all_but(kept + [it.fileno() for it in (self._namespace, self._container) if it])
        tree.become_subreaper()
        supervisor = _Supervisor(call, self._rank_ended)
        try:
            enter = self._container.join if self._container else None
            supervisor.start(self._spec_for(request), request["size"], self._join_rank, enter)
        except OSError as error:
            refusal = {"error": ("failed", f"cannot start a process: {error.strerror}")}
            call.send(marshal.dumps(refusal, protocol.MARSHAL_VERSION))
            return
        if not self._cgroup.are_enforced:
            cpu_share.lower_priority(supervisor.pid, self._spec.limits[0])
        call.send(marshal.dumps(supervisor.wait(), protocol.MARSHAL_VERSION))

    def _join_rank(self) -> None:
        self._cgroup.join(has_memory_limit=bool(self._spec.limits[1]))
        if self._namespace:
            self._namespace.join()
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())

    def _spec_for(self, request: "dict[str, Any]") -> launch.LaunchSpec:
        spec, argv = self._spec, request["argv"]
        cwd = os.path.normpath(os.path.join(spec.cwd, request["cwd"] or ""))
        env = spec.env | request["env"] | {"PWD": cwd, protocol.MARKER: spec.id}
        own = {"program": argv[0], "argv": argv, "pty": bool(request["size"])}
        return spec.changed(**own, env=env, cwd=cwd, exec_cwd=None, output=None)


class _Supervisor:
    def __init__(self, call: _socket.socket, rank_ended: int) -> None:
        self.pid = 0
        self._call, self._rank_ended = call, rank_ended
        self._end: End | None = None
        self._detail = ""
        self._kill_at = NEVER
        self._feed: int | None = None
        """Keeps stdin open, so that a lost stream does not pass for the end of the input."""
        self._poll = select.poll()

    def start(
        self,
        spec: launch.LaunchSpec,
        size: tuple[int, int] | None,
        join_rank: "Callable[[], None]",
        enter: "Callable[[], None] | None",
    ) -> None:
        """Start the command, and give the agent a terminal of this size or else three pipes."""
        self._child_died, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [tree.SIGCHLD])
        self._failure, failure = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if size:
            master, terminal = os.openpty()
            termios.tcsetwinsize(master, size)
            outer, inner = [master], [terminal] * 3
        else:
            (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            outer, inner = [feed, out, err], [stdin, stdout, stderr]
            self._feed = os.dup(feed)
        descriptors.send(self._call, marshal.dumps({}, protocol.MARSHAL_VERSION), outer)
        self.pid = launch.fork_confined(
            spec, (inner[0], inner[1:], None), failure, join_rank, enter
        )
        for descriptor in {*outer, *inner}:
            os.close(descriptor)

    def wait(self) -> End:
        """Return the command's end, once none of its processes is left."""
        handlers = {
            self._child_died: lambda: os.read(self._child_died, 4096),
            self._call.fileno(): self._on_call,
            self._rank_ended: self._on_rank_ended,
        }
        for descriptor in handlers:
            self._poll.register(descriptor, select.POLLIN)
        while self._reap():
            if (left_s := self._kill_at - time.monotonic()) <= 0:
                tree.send(tree.SIGKILL)
            timeout_ms = None if left_s == NEVER else 1000 * max(left_s, _SWEEP_S)
            for descriptor, _ in self._poll.poll(timeout_ms):
                handlers[descriptor]()
        assert self._end
        return self._end

    def _on_call(self) -> None:
        try:
            message = self._call.recv(1)
        except OSError:
            message = b""
        if not message:
            self._poll.unregister(self._call)
            tree.send_once(tree.SIGHUP, lambda _: set())
            self._kill_within(_HANG_UP_S)
        elif message == protocol.END_OF_INPUT:
            if self._feed is not None:
                os.close(self._feed)
            self._feed = None
        elif not self._end:  # It has no process group until it has called `setsid`.
            is_leader = os.getpgid(self.pid) == self.pid
            tree.kill(-self.pid if is_leader else self.pid, message[0])

    def _on_rank_ended(self) -> None:
        self._poll.unregister(self._rank_ended)
        self._detail = protocol.KILLED_WITH_TASK
        self._kill_within(0)

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _reap(self) -> bool:
        """Reap the children that have exited, and return whether any process is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.pid:
                code = os.waitstatus_to_exitcode(status)
                exit_code, detail = (code, "") if code >= 0 else (128 - code, self._detail)
                failure = launch.reported_failure(self._failure)
                self._end = failure or {"exit_code": exit_code, "detail": detail}
                self._kill_within(_LINGER_S)


def _close_all_but(kept: list[int]) -> None:
    """Close the keeper's descriptors, or its pipes and sockets would outlive their use."""
    _signal.set_wakeup_fd(-1)
    launch.rulesets.close()
    for name in os.listdir("/proc/self/fd"):
        if (descriptor := int(name)) > 2 and descriptor not in kept:
            os.closerange(descriptor, descriptor + 1)  # The listing's own is closed already.

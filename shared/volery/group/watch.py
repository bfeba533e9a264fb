"""A rank's side of its watcher: the news that ends a call, and the last word on leaving."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

from volery.group import watcher
from volery.group.watcher import Notice

_MESSAGE_CHARACTERS = 1000
_LEAVING_S = 10


class Alarmed(Exception):
    def __init__(self, notice: Notice) -> None:
        self.notice = notice


class Watch:
    def __init__(self) -> None:
        self.call = 0
        """The number of the call that is under way, or else of the last."""
        self._notices: list[Notice] = []
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, patience_s: float) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, _signals_blocked():
            arguments = map(str, (theirs.fileno(), os.getpid(), patience_s))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", watcher.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def adopt(self, name: str, connection: socket.socket) -> None:
        """Hand over the connection to a neighbour's watcher."""
        with connection:
            socket.send_fds(self._socket, [name.encode()], [connection.fileno()])

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> None:
        packet = b""
        with contextlib.suppress(ConnectionResetError):
            packet = self._socket.recv(watcher.PACKET_BYTES)
        gone = Notice(0, "internal", "the process that watches this rank's peers has died")
        self._notices.append(Notice(*json.loads(packet)) if packet else gone)

    def check(self) -> None:
        for notice in self._notices:
            if notice.last_call < self.call:
                raise Alarmed(notice)

    def leave(self, notice: Notice) -> None:
        """Wait until the others have been told, since the watcher will not outlive the task."""
        if not self._process:
            return
        notice = notice._replace(message=notice.message[:_MESSAGE_CHARACTERS])
        with self._socket, contextlib.suppress(OSError):
            self._socket.settimeout(_LEAVING_S)
            self._socket.send(json.dumps(notice).encode(), socket.MSG_NOSIGNAL)
            while self._socket.recv(watcher.PACKET_BYTES):
                pass
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """The watcher inherits this, since the rank may survive a signal to the whole task."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

"""Starts a rank's watcher process, and exchanges failure notices with it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

from volery.group import watcher
from volery.group.watcher import Notice

_MAX_MESSAGE_CHARACTERS = 1000
_LEAVE_TIMEOUT_S = 10


class GroupFailed(Exception):
    """A notice, from another rank or this one, has ended the group."""

    def __init__(self, notice: Notice) -> None:
        self.notice = notice


class WatcherClient:
    def __init__(self) -> None:
        self.call = 0
        """The number of the collective call in progress, or else of the last one."""
        self._notices: list[Notice] = []
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, silence_limit_s: float) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = map(str, (theirs.fileno(), os.getpid(), silence_limit_s))
        # The watcher inherits the blocked signals, so it survives any that the rank survives.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", watcher.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def adopt(self, name: str, connection: socket.socket) -> None:
        """Pass the watcher its connection to the watcher of the neighbour called `name`."""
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
        """Raise if a notice has arrived that says that the current call cannot succeed."""
        for notice in self._notices:
            if notice.last_call < self.call:
                raise GroupFailed(notice)

    def leave(self, notice: Notice) -> None:
        """Have the watcher send `notice` to the others, wait until it has, and stop it."""
        if not self._process:
            return
        notice = notice._replace(message=notice.message[:_MAX_MESSAGE_CHARACTERS])
        with self._socket, contextlib.suppress(OSError):
            self._socket.settimeout(_LEAVE_TIMEOUT_S)
            self._socket.send(json.dumps(notice).encode(), socket.MSG_NOSIGNAL)
            while self._socket.recv(watcher.PACKET_BYTES):
                pass
        self._process.kill()
        self._process.wait()

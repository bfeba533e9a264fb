"""A helper process for each rank, which sends its heartbeats and spreads notices of failures.

It is a process because a thread would stall whenever the rank's own code held the GIL. It runs as a
script, and imports only the standard library.

Watchers are connected along the ranks' backbone tree, and exchange lines: an empty line as a
heartbeat, a `Notice` as JSON, and `bye` before they disconnect.
"""

import contextlib
import json
import os
import select
import socket
import sys
import time
from collections import namedtuple

Notice = namedtuple("Notice", "last_call code message")  # Importing `typing` would slow the start.
"""Says why no call after number `last_call` can succeed. Earlier calls can still finish."""

PACKET_BYTES = 16384
_HEARTBEATS_PER_LIMIT, _MAX_INTERVAL_S = 10, 1.0
_CLOSE_TIMEOUT_S = 1.0


class SilenceTracker:
    """Tracks how long each neighbour has been silent. A long pause of our own resets all counts."""

    def __init__(self, limit_s: float) -> None:
        self.interval_s = min(limit_s / _HEARTBEATS_PER_LIMIT, _MAX_INTERVAL_S)
        self._limit_s = limit_s
        self._silent_s: dict[str, float] = {}

    def heard(self, name: str) -> None:
        self._silent_s[name] = 0

    def forget(self, name: str) -> None:
        del self._silent_s[name]

    def advance(self, elapsed_s: float) -> list[str]:
        """Advance the clock, and return who has been silent for too long."""
        was_paused = elapsed_s > self._limit_s / 2
        counted_s = min(elapsed_s, 2 * self.interval_s)
        for name, silent_s in self._silent_s.items():
            self._silent_s[name] = 0 if was_paused else silent_s + counted_s
        return [name for name, silent_s in self._silent_s.items() if silent_s > self._limit_s]


class Neighbour(socket.socket):
    name = ""
    unread = b""

    def send_line(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # If it is gone, reading will show that.
            self.send(line + b"\n", socket.MSG_DONTWAIT)

    def lines(self) -> list[bytes] | None:
        """Read and return the complete lines received, or None if the neighbour disconnected."""
        with contextlib.suppress(OSError):
            if data := self.recv(PACKET_BYTES):
                *lines, self.unread = (self.unread + data).split(b"\n")
                return lines
        return None


class Watcher:
    def __init__(self, rank: socket.socket, pid: int, limit_s: float) -> None:
        self._rank, self._pid = rank, pid
        self._silences = SilenceTracker(limit_s)
        self._timeout_text = f"has been silent for {limit_s:g} s"
        self._neighbours: dict[int, Neighbour] = {}
        self._notices: list[Notice] = []
        self._poll = select.poll()

    def run(self) -> None:
        """Serve until the rank leaves or dies. Neighbours take a close without `bye` as a death."""
        self._poll.register(self._rank, select.POLLIN)
        sent_at = time.monotonic()
        while os.getppid() == self._pid:  # A forked child may keep the rank's socket open.
            wait_s = max(sent_at + self._silences.interval_s - time.monotonic(), 0)
            ready = dict(self._poll.poll(1000 * wait_s))
            for descriptor in ready.keys() & self._neighbours.keys():
                self._handle_neighbour(self._neighbours[descriptor])
            if self._rank.fileno() in ready and not self._handle_rank():
                return
            if (now := time.monotonic()) >= sent_at + self._silences.interval_s:
                self._heartbeat(now - sent_at)
                sent_at = now

    def _handle_rank(self) -> bool:
        """Take a new neighbour or a leave notice from the rank. Return whether to keep running."""
        packet, descriptors, _, _ = socket.recv_fds(self._rank, PACKET_BYTES, 1)
        if descriptors:
            self._adopt(packet.decode(), descriptors[0])
        elif packet:
            self._broadcast(Notice(*json.loads(packet)))
            self._disconnect()
        return bool(descriptors)

    def _adopt(self, name: str, descriptor: int) -> None:
        neighbour = self._neighbours[descriptor] = Neighbour(fileno=descriptor)
        neighbour.name = name
        self._poll.register(neighbour, select.POLLIN)
        self._silences.heard(name)
        for notice in self._notices:
            neighbour.send_line(json.dumps(notice).encode())

    def _drop(self, neighbour: Neighbour) -> None:
        self._poll.unregister(neighbour)
        self._silences.forget(neighbour.name)
        self._neighbours.pop(neighbour.fileno()).close()

    def _handle_neighbour(self, neighbour: Neighbour) -> None:
        self._silences.heard(neighbour.name)
        lines = neighbour.lines()
        for line in lines or []:
            if line not in (b"", b"bye"):
                self._broadcast(Notice(*json.loads(line)))
        if lines is None or b"bye" in lines:
            self._drop(neighbour)
        if lines is None:
            message = f"{neighbour.name} died without leaving the group"
            self._broadcast(Notice(0, "unavailable", message))

    def _heartbeat(self, elapsed_s: float) -> None:
        """Report neighbours that are silent, and send heartbeats unless our rank is stopped."""
        silent = self._silences.advance(elapsed_s)
        is_running = not _is_stopped(self._pid)
        for neighbour in list(self._neighbours.values()):
            if neighbour.name in silent:
                self._broadcast(Notice(0, "timeout", f"{neighbour.name} {self._timeout_text}"))
                self._drop(neighbour)
            elif is_running:
                neighbour.send_line(b"")

    def _broadcast(self, notice: Notice) -> None:
        """Forward a notice, but only if it fails an earlier call than any so far, so floods end."""
        if self._notices and self._notices[-1].last_call <= notice.last_call:
            return
        self._notices.append(notice)
        line = json.dumps(notice).encode()
        for neighbour in self._neighbours.values():
            neighbour.send_line(line)
        with contextlib.suppress(OSError):
            self._rank.send(line, socket.MSG_DONTWAIT)

    def _disconnect(self) -> None:
        """Send `bye`, and let the neighbours close first: a TCP reset could lose the notice."""
        leaving = select.poll()
        for neighbour in self._neighbours.values():
            neighbour.send_line(b"bye")
            leaving.register(neighbour, select.POLLIN)
        give_up_at = time.monotonic() + _CLOSE_TIMEOUT_S
        while self._neighbours and (left_s := give_up_at - time.monotonic()) > 0:
            for descriptor, _ in leaving.poll(1000 * left_s):
                lines = self._neighbours[descriptor].lines()
                if lines is None or b"bye" in lines:
                    leaving.unregister(descriptor)
                    self._neighbours.pop(descriptor).close()


def _is_stopped(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].startswith(b"T")


def main() -> None:
    descriptor, pid, limit_s = sys.argv[1:]
    with contextlib.suppress(ProcessLookupError, FileNotFoundError, ConnectionResetError):
        Watcher(socket.socket(fileno=int(descriptor)), int(pid), float(limit_s)).run()


if __name__ == "__main__":
    main()

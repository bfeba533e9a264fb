"""The process that stands beside a rank, vouches for it, and passes on news of the others.

It is a process because a thread would fall silent whenever the rank's own code held the
interpreter's lock. It is run as a script, and loads only the standard library.

Watchers are joined along the ranks' backbone, and send each other lines: an empty one as a pulse, a
notice in JSON, and `bye` before they hang up.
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
"""No call after `last_call` can succeed. Those up to it need no more from the rank at fault."""

PACKET_BYTES = 16384
_PULSES_PER_PATIENCE, _LONGEST_PULSE_S = 10, 1.0
_FAREWELL_S = 1.0


class Silences:
    """How long each neighbour has said nothing, counting only the time that we could listen."""

    def __init__(self, patience_s: float) -> None:
        self.pulse_s = min(patience_s / _PULSES_PER_PATIENCE, _LONGEST_PULSE_S)
        self._patience_s = patience_s
        self._silent_s: dict[str, float] = {}

    def heard(self, name: str) -> None:
        self._silent_s[name] = 0

    def forget(self, name: str) -> None:
        del self._silent_s[name]

    def passed(self, elapsed_s: float) -> list[str]:
        """Those that have now been silent for too long. After our own pause, all start afresh."""
        was_paused = elapsed_s > self._patience_s / 2
        for name, silent_s in self._silent_s.items():
            self._silent_s[name] = 0 if was_paused else silent_s + min(elapsed_s, 2 * self.pulse_s)
        return [name for name, silent_s in self._silent_s.items() if silent_s > self._patience_s]


class Neighbour(socket.socket):
    name = ""
    unread = b""

    def tell(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # If it is gone, reading will show that.
            self.send(line + b"\n", socket.MSG_DONTWAIT)

    def lines(self) -> list[bytes] | None:
        """What it has said, or None once it has hung up."""
        with contextlib.suppress(OSError):
            if data := self.recv(PACKET_BYTES):
                *lines, self.unread = (self.unread + data).split(b"\n")
                return lines
        return None


class Watcher:
    def __init__(self, rank: socket.socket, pid: int, patience_s: float) -> None:
        self._rank, self._pid = rank, pid
        self._silences = Silences(patience_s)
        self._too_long = f"has been silent for {patience_s:g} s"
        self._neighbours: dict[int, Neighbour] = {}
        self._notices: list[Notice] = []
        self._poll = select.poll()

    def run(self) -> None:
        """Until the rank leaves. If it dies instead, hanging up without a word says so."""
        self._poll.register(self._rank, select.POLLIN)
        pulsed_at = time.monotonic()
        while os.getppid() == self._pid:  # A forked child may keep the rank's socket open.
            wait_s = max(pulsed_at + self._silences.pulse_s - time.monotonic(), 0)
            ready = dict(self._poll.poll(1000 * wait_s))
            for descriptor in ready.keys() & self._neighbours.keys():
                self._listen(self._neighbours[descriptor])
            if self._rank.fileno() in ready and not self._obey():
                return
            if (now := time.monotonic()) >= pulsed_at + self._silences.pulse_s:
                self._pulse(now - pulsed_at)
                pulsed_at = now

    def _obey(self) -> bool:
        """The rank sends a neighbour's name with its socket, or the notice that it leaves with."""
        packet, descriptors, _, _ = socket.recv_fds(self._rank, PACKET_BYTES, 1)
        if descriptors:
            self._adopt(packet.decode(), descriptors[0])
        elif packet:
            self._spread(Notice(*json.loads(packet)))
            self._say_goodbye()
        return bool(descriptors)

    def _adopt(self, name: str, descriptor: int) -> None:
        neighbour = self._neighbours[descriptor] = Neighbour(fileno=descriptor)
        neighbour.name = name
        self._poll.register(neighbour, select.POLLIN)
        self._silences.heard(name)
        for notice in self._notices:
            neighbour.tell(json.dumps(notice).encode())

    def _drop(self, neighbour: Neighbour) -> None:
        self._poll.unregister(neighbour)
        self._silences.forget(neighbour.name)
        self._neighbours.pop(neighbour.fileno()).close()

    def _listen(self, neighbour: Neighbour) -> None:
        self._silences.heard(neighbour.name)
        lines = neighbour.lines()
        for line in lines or []:
            if line not in (b"", b"bye"):
                self._spread(Notice(*json.loads(line)))
        if lines is None or b"bye" in lines:
            self._drop(neighbour)
        if lines is None:
            self._spread(
                Notice(0, "unavailable", f"{neighbour.name} died without leaving the group")
            )

    def _pulse(self, elapsed_s: float) -> None:
        silent = self._silences.passed(elapsed_s)
        is_running = not _is_stopped(self._pid)
        for neighbour in list(self._neighbours.values()):
            if neighbour.name in silent:
                self._spread(Notice(0, "timeout", f"{neighbour.name} {self._too_long}"))
                self._drop(neighbour)
            elif is_running:
                neighbour.tell(b"")

    def _spread(self, notice: Notice) -> None:
        """Only a notice that spoils an earlier call than any before it is news, so floods end."""
        if self._notices and self._notices[-1].last_call <= notice.last_call:
            return
        self._notices.append(notice)
        line = json.dumps(notice).encode()
        for neighbour in self._neighbours.values():
            neighbour.tell(line)
        with contextlib.suppress(OSError):
            self._rank.send(line, socket.MSG_DONTWAIT)

    def _say_goodbye(self) -> None:
        """Let the neighbours hang up first. A reset from us could overtake what we have said."""
        leaving = select.poll()
        for neighbour in self._neighbours.values():
            neighbour.tell(b"bye")
            leaving.register(neighbour, select.POLLIN)
        give_up_at = time.monotonic() + _FAREWELL_S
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
    descriptor, pid, patience_s = sys.argv[1:]
    with contextlib.suppress(ProcessLookupError, FileNotFoundError, ConnectionResetError):
        Watcher(socket.socket(fileno=int(descriptor)), int(pid), float(patience_s)).run()


if __name__ == "__main__":
    main()

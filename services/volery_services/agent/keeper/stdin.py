"""Feeds a rank's standard input from the chunks that the agent writes to a file.

The keeper holds the pipe, so that the rank never mistakes the agent's death for the end of input.
"""

import fcntl
import os

from volery_services.agent.keeper.deadlines import NEVER

_FIONREAD = 0x541B if os.uname().machine != "ppc64le" else 0x4004667F
_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.001, 0.25
_INTERVAL_PER_IDLE = 0.25


class Stdin:
    def __init__(self, path: str, now: float) -> None:
        self.read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        self.write_end: int | None = write_end
        self.wanted: int | None = 0
        """The offset of the next chunk to fetch, or None until the rank has read the one before."""
        self.check_at = NEVER
        self._path = path
        self._state = "open"
        self._pending = memoryview(b"")
        self._written = 0
        self._progress = (0, now)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def bytes_read(self) -> int:
        return self._written - self._unread()

    @property
    def was_overread(self) -> bool:
        """Whether the rank has tried to read past the point at which its input was lost."""
        return self._state == "lost" and not self._unread()

    def accept(self, offset: int, state: str, now: float) -> None:
        if offset != self.wanted or self.write_end is None:
            return  # It is a repeat, from an agent that was restarted.
        self.wanted, self._state, self._progress = None, state, (self._written, now)
        if state == "lost":
            # Closing the pipe would look like the end of the input. We cannot see whether a
            # process is reading, so we write one byte, and kill the rank if it reads that.
            os.write(self.write_end, b"\0")
        else:
            with open(self._path, "rb") as file:
                self._pending = memoryview(file.read())
        self.tick(now)

    def tick(self, now: float) -> None:
        if self.write_end is None or self.wanted is not None:
            return
        self.write_some()
        if not self._pending and self._state == "ended":
            os.close(self.write_end)
            self.write_end, self.check_at = None, NEVER
        elif not (self._pending or self._unread()):
            self.wanted, self.check_at = (self._written if self._state == "open" else None), NEVER
        else:  # A pipe tells its writer when it has room, but not when it is empty.
            if (read := self.bytes_read) != self._progress[0]:
                self._progress = (read, now)
            interval_s = _INTERVAL_PER_IDLE * (now - self._progress[1])
            self.check_at = now + min(max(interval_s, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)

    def write_some(self) -> None:
        if self._pending and self.write_end is not None:
            try:
                written = os.write(self.write_end, self._pending)
            except BlockingIOError:
                return
            self._pending, self._written = self._pending[written:], self._written + written

    def close(self) -> None:
        for descriptor in (self.read_end, self.write_end):
            if descriptor is not None:
                os.close(descriptor)

    def _unread(self) -> int:
        return memoryview(fcntl.ioctl(self.read_end, _FIONREAD, bytes(4))).cast("i")[0]

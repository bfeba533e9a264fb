"""Feeds a rank's standard input from the chunks that the agent leaves in a file.

The keeper holds the pipe, so that an agent's death is never taken for the end of the input.
"""

import fcntl
import os

from volery_services.agent.keeper.watch import NEVER

_FIONREAD = 0x541B if os.uname().machine != "ppc64le" else 0x4004667F
_SHORTEST_REST_S, _LONGEST_REST_S = 0.001, 0.25
_REST_PER_IDLE = 0.25


class Stdin:
    def __init__(self, path: str, now: float) -> None:
        self.outlet, inlet = os.pipe()
        os.set_blocking(inlet, False)
        self.inlet: int | None = inlet
        self.wanted: int | None = 0
        """The offset of the next chunk, once the rank has read all that came before."""
        self.look_at = NEVER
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
        """Whether the rank has asked for input that is lost."""
        return self._state == "lost" and not self._unread()

    def accept(self, offset: int, state: str, now: float) -> None:
        if offset != self.wanted or self.inlet is None:
            return  # It is a repeat, from an agent that was restarted.
        self.wanted, self._state, self._progress = None, state, (self._written, now)
        if state == "lost":
            # Closing the pipe would pass for the end of the input. Nothing shows that a process
            # is waiting on a pipe, so we leave one byte there, and kill the rank if that goes.
            os.write(self.inlet, b"\0")
        else:
            with open(self._path, "rb") as file:
                self._pending = memoryview(file.read())
        self.tick(now)

    def tick(self, now: float) -> None:
        if self.inlet is None or self.wanted is not None:
            return
        self.write_some()
        if not self._pending and self._state == "ended":
            os.close(self.inlet)
            self.inlet, self.look_at = None, NEVER
        elif not (self._pending or self._unread()):
            self.wanted, self.look_at = (self._written if self._state == "open" else None), NEVER
        else:  # A pipe tells its writer when it has room, but not when it is empty.
            if (read := self.bytes_read) != self._progress[0]:
                self._progress = (read, now)
            rest_s = _REST_PER_IDLE * (now - self._progress[1])
            self.look_at = now + min(max(rest_s, _SHORTEST_REST_S), _LONGEST_REST_S)

    def write_some(self) -> None:
        if self._pending and self.inlet is not None:
            try:
                written = os.write(self.inlet, self._pending)
            except BlockingIOError:
                return
            self._pending, self._written = self._pending[written:], self._written + written

    def close(self) -> None:
        for descriptor in (self.outlet, self.inlet):
            if descriptor is not None:
                os.close(descriptor)

    def _unread(self) -> int:
        return memoryview(fcntl.ioctl(self.outlet, _FIONREAD, bytes(4))).cast("i")[0]

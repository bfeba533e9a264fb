"""Copies one of a rank's streams from a pipe into a file, up to a cap."""

import os

_READ_BYTES = 1 << 16


class Spool:
    def __init__(self, path: str, cap: int) -> None:
        self.pipe, self.inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        self.size = 0
        """The bytes that the file should hold. On a full disk it holds fewer."""
        self._path = path
        self._room = cap
        self._mark = b"\n[volery: output cut here, at its limit of %d bytes]\n" % cap
        self._file: int | None = None
        self._is_broken = False

    def pump(self) -> bool:
        """Copy what is waiting. False means that there was nothing."""
        try:
            data = os.read(self.pipe, _READ_BYTES)
        except BlockingIOError:
            return False
        # Past the cap the pipe is still drained, so that the task neither blocks nor dies.
        if self._room >= 0 and data:
            self._write(data if len(data) <= self._room else data[: self._room] + self._mark)
            self._room -= len(data)
        return bool(data)

    def close(self) -> None:
        for _ in range(64):  # More than a pipe holds; an outsider may have been handed the inlet.
            if not self.pump():
                break
        for descriptor in (self.pipe, self.inlet, self._file):
            if descriptor is not None:
                os.close(descriptor)

    def _write(self, data: bytes) -> None:
        self.size += len(data)
        if self._is_broken:
            return
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            self._is_broken = os.write(self._file, data) < len(data)
        except OSError:
            self._is_broken = True

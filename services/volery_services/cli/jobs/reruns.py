"""Keeps `volery run` from printing a job's stdout twice when the job is rerun.

If stdout is a file, it is truncated to where it began. A pipe cannot be, so the new output is
buffered until it is as long as the old, and dropped if it is the same. A terminal shows both.
"""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from io import BufferedRandom

from volery import limits
from volery_services.cli.terminal import say

_FIRST_BYTES = 64 * limits.KIB


class RerunFilter:
    """Filters the stdout of a job with one process."""

    def __init__(self, job: int) -> None:
        self.has_two_attempts = False
        """Whether a rerun's output differed, and so follows the earlier attempt's."""
        self._job = job
        self._reset()
        self._buffer: BufferedRandom | None = None
        status = os.fstat(sys.stdout.fileno())
        self._start = status.st_size if stat.S_ISREG(status.st_mode) else None

    def start_again(self) -> None:
        """Note that an attempt has begun from the start, and not from a checkpoint."""
        descriptor = sys.stdout.fileno()
        if not self._size or os.isatty(descriptor):
            return
        if self._start is not None and os.fstat(descriptor).st_size == self._start + self._size:
            os.ftruncate(descriptor, self._start)  # Nobody else has written there meanwhile.
            os.lseek(descriptor, self._start, os.SEEK_SET)
            self._reset()
        else:
            self._buffer = tempfile.TemporaryFile()  # noqa: SIM115

    def take(self, data: bytes) -> Iterator[bytes]:
        """Take the next piece of output, and yield what must be written now."""
        if self._buffer:
            count, earlier = self._size - self._buffer.tell(), self._first[self._buffer.tell() :]
            differs = data[: len(earlier)] != earlier[: len(data)]
            self._buffer.write(data[:count])
            data = data[count:]
            if differs or self._buffer.tell() == self._size:
                yield from self.finish()
        yield from self._record(data)

    def finish(self) -> Iterator[bytes]:
        """Drop the buffered output if it repeats the earlier attempt's, or else yield it."""
        buffer, self._buffer = self._buffer, None
        if not buffer:
            return
        with buffer:
            buffer.seek(0)
            if hashlib.file_digest(buffer, "sha256").digest() != self._digest.digest():
                say(f"stdout has two attempts; `volery logs {self._job}` gives the last alone")
                self.has_two_attempts = True
                buffer.seek(0)
                self._reset()
                while data := buffer.read(limits.MIB):
                    yield from self._record(data)

    def _reset(self) -> None:
        self._size, self._digest = 0, hashlib.sha256()
        self._first = b""
        """The start of the output. Most reruns that differ do so here, and are not delayed."""

    def _record(self, data: bytes) -> Iterator[bytes]:
        self._first += data[: _FIRST_BYTES - len(self._first)]
        self._size += len(data)
        self._digest.update(data)
        yield data

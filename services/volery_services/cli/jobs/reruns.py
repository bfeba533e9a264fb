"""Keeps a rerun from repeating in our standard output what an earlier attempt wrote there.

A file is taken back to where it was. A pipe cannot be, so the new output is held until it is as
long as the old, and dropped if it is the same. A terminal simply shows both.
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


class OnceOnly:
    """For the stdout of a job with one process. Each method yields what is to be written."""

    def __init__(self, job: int) -> None:
        self.has_two_attempts = False
        """Whether a rerun's output differed, and so follows the earlier attempt's."""
        self._job = job
        self._forget()
        self._held: BufferedRandom | None = None
        status = os.fstat(sys.stdout.fileno())
        self._start = status.st_size if stat.S_ISREG(status.st_mode) else None

    def start_again(self) -> None:
        """Call it when an attempt begins that has no checkpoint to go on from."""
        descriptor = sys.stdout.fileno()
        if not self._size or os.isatty(descriptor):
            return
        if self._start is not None and os.fstat(descriptor).st_size == self._start + self._size:
            os.ftruncate(descriptor, self._start)  # Nobody else has written there meanwhile.
            os.lseek(descriptor, self._start, os.SEEK_SET)
            self._forget()
        else:
            self._held = tempfile.TemporaryFile()  # noqa: SIM115

    def take(self, data: bytes) -> Iterator[bytes]:
        if self._held:
            count, earlier = self._size - self._held.tell(), self._first[self._held.tell() :]
            differs = data[: len(earlier)] != earlier[: len(data)]
            self._held.write(data[:count])
            data = data[count:]
            if differs or self._held.tell() == self._size:
                yield from self.finish()
        yield from self._written(data)

    def finish(self) -> Iterator[bytes]:
        held, self._held = self._held, None
        if not held:
            return
        with held:
            held.seek(0)
            if hashlib.file_digest(held, "sha256").digest() != self._digest.digest():
                say(f"stdout has two attempts; `volery logs {self._job}` gives the last alone")
                self.has_two_attempts = True
                held.seek(0)
                self._forget()
                while data := held.read(limits.MIB):
                    yield from self._written(data)

    def _forget(self) -> None:
        self._size, self._digest = 0, hashlib.sha256()
        self._first = b""
        """The beginning of the output. Most reruns that differ do so there, and are not held up."""

    def _written(self, data: bytes) -> Iterator[bytes]:
        self._first += data[: _FIRST_BYTES - len(self._first)]
        self._size += len(data)
        self._digest.update(data)
        yield data

"""Passes our standard input on to a job, and takes from it only what the job has read.

Whatever the job leaves is still there for the next command, as in a `while read` loop. So the
input is first looked at without being consumed, and consumed once a task has asked for more.
"""

import asyncio
import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import stat
import tempfile

from volery import limits
from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.stdin import HOLD_S, InputChunk, SendInput
from volery.transport.connection import Connection

_CHUNK_BYTES = limits.INPUT_CHUNK_BYTES
_SPLICE_F_NONBLOCK = 2
_RETRY_S = 0.5


class FileInput:
    """A regular file, which can be read again for a rerun."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._start = os.lseek(descriptor, 0, os.SEEK_CUR)
        self._taken = 0

    def chunk_at(self, offset: int) -> InputChunk | None:
        self.take(offset)
        data = os.pread(self.descriptor, _CHUNK_BYTES, self._start + offset)
        return InputChunk(offset=offset, data=data, state="open" if data else "ended")

    def take(self, count: int) -> None:
        if count > self._taken:
            os.lseek(self.descriptor, self._start + count, os.SEEK_SET)
            self._taken = count

    def close(self) -> None:
        """It holds nothing of its own."""


class StreamInput:
    """A pipe, a socket or a device. What was consumed is kept in a temporary file for reruns."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mode = os.fstat(descriptor).st_mode
        self._taken = 0
        self._ahead = b""
        """What was looked at and follows the bytes that were taken."""
        self._has_ended = False
        self._kept = 0
        self._stack = contextlib.ExitStack()
        self._spool = self._stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115

    def chunk_at(self, offset: int) -> InputChunk | None:
        """None means that nothing has arrived there yet."""
        self.take(offset)
        if offset < self._kept:
            size = min(_CHUNK_BYTES, self._kept - offset)
            return InputChunk(offset=offset, data=os.pread(self._spool.fileno(), size, offset))
        if offset != self._taken:
            return InputChunk(offset=offset, state="lost")
        if not (self._ahead or self._has_ended) and is_ready(self.descriptor):
            with contextlib.suppress(BlockingIOError):
                self._ahead = self._peek()
                self._has_ended = not self._ahead
        if self._has_ended:
            return InputChunk(offset=offset, state="ended")
        return InputChunk(offset=offset, data=self._ahead) if self._ahead else None

    def take(self, count: int) -> None:
        if not (data := self._ahead[: max(count - self._taken, 0)]):
            return
        left = len(data) if stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode) else 0
        while left and is_ready(self.descriptor) and (read := os.read(self.descriptor, left)):
            left -= len(read)
        if self._kept == self._taken < limits.INPUT_REPLAY_BYTES:
            with contextlib.suppress(OSError):  # On a full disk, only a rerun has to do without.
                self._kept += os.pwrite(self._spool.fileno(), data, self._kept)
        self._taken, self._ahead = self._taken + len(data), self._ahead[len(data) :]

    def close(self) -> None:
        self._stack.close()

    def _peek(self) -> bytes:
        if stat.S_ISSOCK(self._mode):
            with socket.socket(fileno=os.dup(self.descriptor)) as connection:
                return connection.recv(_CHUNK_BYTES, socket.MSG_PEEK)
        if not stat.S_ISFIFO(self._mode):
            return os.read(self.descriptor, _CHUNK_BYTES)  # A device cannot be looked at.
        outlet, inlet = os.pipe()
        try:
            for pipe in (self.descriptor, inlet) if self._taken else ():
                with contextlib.suppress(OSError):  # The job does read, so make the chunks large.
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _CHUNK_BYTES)
            libc, most = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(_CHUNK_BYTES)
            if (size := libc.tee(self.descriptor, inlet, most, _SPLICE_F_NONBLOCK)) < 0:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            return os.read(outlet, size)
        finally:
            os.close(outlet)
            os.close(inlet)


Input = FileInput | StreamInput


def our_input() -> Input | None:
    """None for a terminal, and for input that is closed, unreadable or at its end already."""
    try:
        if os.isatty(0):
            return None
        source: Input = (FileInput if stat.S_ISREG(os.fstat(0).st_mode) else StreamInput)(0)
        first = source.chunk_at(0)
    except OSError as error:
        if error.errno in (errno.EBADF, errno.EISDIR):  # As `nohup` leaves it.
            return None
        raise
    if first and first.state == "ended":
        source.close()
        return None
    return source


def has_unread_input() -> bool:
    """Whether input seems meant for us. A file that is partly read is some loop's."""
    with contextlib.suppress(OSError):
        if not (source := our_input()):
            return False
        with contextlib.closing(source):
            is_partly_read = isinstance(source, FileInput) and os.lseek(0, 0, os.SEEK_CUR)
            return not is_partly_read and source.chunk_at(0) is not None
    return False


def is_ready(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


async def feed(source: Input, connection: Connection, job: int) -> None:
    """Answer the job's tasks until cancelled."""
    chunk = None
    while True:
        try:
            request = SendInput(id=job, chunk=chunk)
            offsets = (await connection.ask(verbs.INPUT, request, HOLD_S)).offsets
        except VoleryError:  # Those who follow the job decide when the cluster is given up on.
            offsets = []
            await asyncio.sleep(_RETRY_S)
        if not (chunk := _first_chunk(source, offsets)) and offsets:
            await _until_ready(source.descriptor)
            chunk = _first_chunk(source, offsets)


def _first_chunk(source: Input, offsets: list[int]) -> InputChunk | None:
    return next(filter(None, map(source.chunk_at, offsets)), None)


async def _until_ready(descriptor: int) -> None:
    """For a moment at most, since the store must keep hearing from us."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_S / 2):
                await ready.wait()
    finally:
        loop.remove_reader(descriptor)

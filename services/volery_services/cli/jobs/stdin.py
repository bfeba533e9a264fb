"""Forwards our standard input to a job, and consumes only as much of it as the job has read.

Whatever the job leaves is still there for the next command, as in a `while read` loop. So the input
is first peeked at, and is consumed only once a task has asked for what follows.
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
        self._consumed = 0

    def chunk_at(self, offset: int) -> InputChunk | None:
        self.consume(offset)
        data = os.pread(self.descriptor, _CHUNK_BYTES, self._start + offset)
        return InputChunk(offset=offset, data=data, state="open" if data else "ended")

    def consume(self, count: int) -> None:
        """Move the shared file offset past the first `count` bytes of the input."""
        if count > self._consumed:
            os.lseek(self.descriptor, self._start + count, os.SEEK_SET)
            self._consumed = count

    def close(self) -> None:
        """Do nothing, since the descriptor is not ours to close."""


class StreamInput:
    """A pipe, a socket or a device. What was consumed is kept in a temporary file for reruns."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mode = os.fstat(descriptor).st_mode
        self._consumed = 0
        self._peeked = b""
        """The bytes after the consumed ones that were peeked at."""
        self._has_ended = False
        self._spooled = 0
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def chunk_at(self, offset: int) -> InputChunk | None:
        """Consume up to `offset` and return the next chunk, or None if none has arrived yet."""
        self.consume(offset)
        if offset < self._spooled:
            size = min(_CHUNK_BYTES, self._spooled - offset)
            return InputChunk(offset=offset, data=os.pread(self._spool.fileno(), size, offset))
        if offset != self._consumed:
            return InputChunk(offset=offset, state="lost")
        if not (self._peeked or self._has_ended) and _is_readable(self.descriptor):
            with contextlib.suppress(BlockingIOError):
                self._peeked = self._peek()
                self._has_ended = not self._peeked
        if self._has_ended:
            return InputChunk(offset=offset, state="ended")
        return InputChunk(offset=offset, data=self._peeked) if self._peeked else None

    def consume(self, count: int) -> None:
        """Consume the input up to byte `count`, as far as it was peeked at, and spool it."""
        if not (data := self._peeked[: max(count - self._consumed, 0)]):
            return
        left = len(data) if stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode) else 0
        while left and _is_readable(self.descriptor) and (read := os.read(self.descriptor, left)):
            left -= len(read)
        if self._spooled == self._consumed < limits.INPUT_REPLAY_BYTES:
            with contextlib.suppress(OSError):  # A full disk only makes a rerun lose its input.
                self._spooled += os.pwrite(self._spool.fileno(), data, self._spooled)
        self._consumed, self._peeked = self._consumed + len(data), self._peeked[len(data) :]

    def close(self) -> None:
        self._spool.close()

    def _peek(self) -> bytes:
        if stat.S_ISSOCK(self._mode):
            with socket.socket(fileno=os.dup(self.descriptor)) as connection:
                return connection.recv(_CHUNK_BYTES, socket.MSG_PEEK)
        if not stat.S_ISFIFO(self._mode):
            return os.read(self.descriptor, _CHUNK_BYTES)  # A device does not allow peeking.
        read_end, write_end = os.pipe()
        try:
            for pipe in (self.descriptor, write_end) if self._consumed else ():
                with contextlib.suppress(OSError):  # The job does read, so make the chunks large.
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _CHUNK_BYTES)
            libc, max_size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(_CHUNK_BYTES)
            if (size := libc.tee(self.descriptor, write_end, max_size, _SPLICE_F_NONBLOCK)) < 0:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            return os.read(read_end, size)
        finally:
            os.close(read_end)
            os.close(write_end)


Input = FileInput | StreamInput


def open_stdin() -> Input | None:
    """Wrap standard input. Return None if it is a terminal, closed, unreadable or empty."""
    try:
        if os.isatty(0):
            return None
        source: Input = (FileInput if stat.S_ISREG(os.fstat(0).st_mode) else StreamInput)(0)
        first = source.chunk_at(0)
    except OSError as error:
        if error.errno in (errno.EBADF, errno.EISDIR):  # `nohup` leaves it unreadable.
            return None
        raise
    if first and first.state == "ended":
        source.close()
        return None
    return source


def has_unread_input() -> bool:
    """Return whether input seems meant for this command, and not for a shell loop around it."""
    with contextlib.suppress(OSError):
        if not (source := open_stdin()):
            return False
        with contextlib.closing(source):
            is_partly_read = isinstance(source, FileInput) and os.lseek(0, 0, os.SEEK_CUR)
            return not is_partly_read and source.chunk_at(0) is not None
    return False


def _is_readable(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


async def forward(source: Input, connection: Connection, job: int) -> None:
    """Send the job's tasks the chunks that they ask for, until cancelled."""
    chunk = None
    while True:
        try:
            if chunk:  # On a slow link, a task should not wait long for its first bytes.
                size = (await connection.channel()).up.message_bytes
                chunk = chunk.model_copy(update={"data": chunk.data[:size]})
            request = SendInput(id=job, chunk=chunk)
            offsets = (await connection.ask(verbs.INPUT, request, HOLD_S)).offsets
        except VoleryError:  # Retry forever. The reader of the output decides when to give up.
            offsets = []
            await asyncio.sleep(_RETRY_S)
        if not (chunk := _first_chunk(source, offsets)) and offsets:
            await _until_readable(source.descriptor)
            chunk = _first_chunk(source, offsets)


def _first_chunk(source: Input, offsets: list[int]) -> InputChunk | None:
    return next(filter(None, map(source.chunk_at, offsets)), None)


async def _until_readable(descriptor: int) -> None:
    """Wait for input, but only briefly, since the store must keep hearing from us."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_S / 2):
                await ready.wait()
    finally:
        loop.remove_reader(descriptor)

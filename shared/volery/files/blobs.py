"""Defines the blob, a byte stream split into hashed chunks, and the threads for file work."""

import asyncio
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from volery import limits

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""A callback that takes the activity (such as "sending"), the bytes done and the total."""

_current_threads: ContextVar[Executor | None] = ContextVar("threads", default=None)


def unwatched(_activity: str, _done: int, _total: int) -> None:
    """Ignore a progress report. This is the default `Progress` callback."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def name_of(chunks: Iterable[tuple[str, int]]) -> str:
    """Return a blob's digest, which is the hash of its chunks' digests, one to a line."""
    return digest_of("".join(f"{digest}\n" for digest, _ in chunks).encode())


@dataclass(frozen=True)
class Blob:
    """Data that is ready to upload: each chunk's (digest, size), and a function to read chunk N."""

    chunks: list[tuple[str, int]]
    read: Callable[[int], bytes]

    @classmethod
    def of(cls, data: bytes) -> "Blob":
        starts = range(0, len(data), limits.CHUNK_BYTES)
        pieces = [data[start : start + limits.CHUNK_BYTES] for start in starts]
        return cls([(digest_of(piece), len(piece)) for piece in pieces], pieces.__getitem__)

    @property
    def digest(self) -> str:
        return name_of(self.chunks)

    @property
    def size(self) -> int:
        return sum(size for _, size in self.chunks)


async def off_loop(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `work` in a thread. If cancelled, wait for it to end, so that cleanup cannot race it."""
    threads = chosen_threads() or _default_threads(os.getpid())
    future = asyncio.wrap_future(threads.submit(work, *args, **kwargs))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(future, return_exceptions=True)
        raise


@contextlib.contextmanager
def working_in(threads: Executor | None) -> Iterator[None]:
    """Make `off_loop` use `threads`, or the default pool for None, inside the `with` block.

    An agent uses this to do file work in threads that have only a job's permissions.
    """
    token = _current_threads.set(threads)
    try:
        yield
    finally:
        _current_threads.reset(token)


def chosen_threads() -> Executor | None:
    return _current_threads.get()


@functools.cache
def _default_threads(_process: int) -> ThreadPoolExecutor:
    """Return the default pool, which is per process because threads do not survive a fork."""
    return ThreadPoolExecutor(8, "files")  # A slow disk must not fill the event loop's own pool.


@functools.cache
def recycle_buffers() -> None:
    """Make malloc reuse chunk-sized buffers, and not unmap and fault in each one.

    glibc raises its thresholds to the size of the largest block that has been freed.
    """
    bytes(16 * limits.MIB)

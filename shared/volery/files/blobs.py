"""A stream of bytes as a list of chunks, and the hashes that name both."""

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
"""Is told what is being done, how many of its bytes are done, and how many there are."""

_chosen_threads: ContextVar[Executor | None] = ContextVar("threads", default=None)


def unwatched(_doing: str, _done: int, _total: int) -> None:
    """The progress that nobody looks at."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def name_of(chunks: Iterable[tuple[str, int]]) -> str:
    """A blob's digest is that of its chunks' digests, with a newline after each."""
    return digest_of("".join(f"{digest}\n" for digest, _ in chunks).encode())


@dataclass(frozen=True)
class Blob:
    """What is ready to be sent: each chunk's digest and size, and a way to read one by number."""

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
    """Run `work` in a thread. A cancelled caller waits for it, so that it can clear up after it."""
    threads = chosen_threads() or _threads(os.getpid())
    running = asyncio.wrap_future(threads.submit(work, *args, **kwargs))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


@contextlib.contextmanager
def working_in(threads: Executor | None) -> Iterator[None]:
    """Have `off_loop` use these threads, or the usual ones. An agent's have a job's rights."""
    token = _chosen_threads.set(threads)
    try:
        yield
    finally:
        _chosen_threads.reset(token)


def chosen_threads() -> Executor | None:
    return _chosen_threads.get()


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    """Not the loop's own, which a slow disk must not fill. Threads do not survive a fork."""
    return ThreadPoolExecutor(8, "files")


@functools.cache
def recycle_buffers() -> None:
    """Have malloc keep chunks' memory, where it would give it back and fault it in for each one.

    glibc raises its thresholds to the size of the largest block that has been freed.
    """
    bytes(16 * limits.MIB)

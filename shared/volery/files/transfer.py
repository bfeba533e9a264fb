"""Uploads and downloads blobs, with several chunks in flight.

nats-server reads its disk in blocks of 8 MB, and caches each for seconds unless it was read
straight through. So a blob's chunks are stored consecutively, and read in that order.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import TypeVar

from volery.errors import VoleryError
from volery.files import blobs
from volery.files.blobs import Blob, Progress, digest_of, off_loop, unwatched
from volery.files.link import ChunkWindow, StoreLink
from volery.files.listing import damaged
from volery.messages import verbs
from volery.messages.files import BlobKind, Contents, Get, Keep, Open, Put, is_small

S = TypeVar("S")
T = TypeVar("T")

_SMALL_UPLOAD_CHUNKS = 4
_MAX_RESTARTS = 3
_KEEP_INTERVAL_S = 20
"""How often an upload repeats its `keep` request. Without it, the store drops its chunks."""


async def upload(
    store: StoreLink,
    blob: Blob,
    kind: BlobKind = BlobKind.SENT,
    number: int = 0,
    progress: Progress = unwatched,
    *,
    unasked: bool = False,
    unasked_bytes: int = 0,
) -> None:
    """Send the chunks that the store lacks. The blob becomes visible only once it is complete."""
    read_lock = asyncio.Lock()

    async def put(position: int) -> int:
        async with read_lock:
            data = await off_loop(blob.read, position)
        head = store.request(Put, digest=blob.chunks[position][0])
        await store.ask(verbs.PUT, b"\n".join((head, data)))
        return len(data)

    inline = await off_loop(blob.read, 0) if is_small(blob.chunks) else None
    options = {"kind": kind, "number": number, "unasked": unasked, "unasked_bytes": unasked_bytes}
    keep = store.request(Keep, chunks=blob.chunks, data=inline, **options)
    total, least_left, restarts = 0, blob.size + 1, 0
    while missing := (await store.ask(verbs.KEEP, keep)).chunks:
        left = sum(blob.chunks[position][1] for position in missing)
        # After a failover the store has forgotten an unfinished blob, so the upload starts again.
        if (restarts := restarts + (left >= least_left)) > _MAX_RESTARTS:
            raise VoleryError("unavailable", "the store keeps losing what is sent to it")
        total, least_left = max(total, left), left
        is_large = len(missing) > _SMALL_UPLOAD_CHUNKS
        lock = store.window.large_upload_lock if is_large else contextlib.nullcontext()
        async with lock, contextlib.aclosing(overlapped(put, missing, store.window)) as sizes:
            began_at = time.monotonic()
            async for size in sizes:
                progress("sending", total - (left := left - size), total)
                if time.monotonic() - began_at > _KEEP_INTERVAL_S:
                    break


class Download:
    """Reads a blob from the store, and checks each chunk against its digest."""

    def __init__(self, store: StoreLink, kind: BlobKind, name: str, contents: Contents) -> None:
        self._store = store
        self._kind = kind
        self._name = name
        self._contents = contents
        self.size = sum(size for _, size in contents.chunks)

    @classmethod
    async def open(
        cls, store: StoreLink, kind: BlobKind, name: str, digest: str | None = None
    ) -> "Download":
        contents = await store.ask(verbs.OPEN, store.request(Open, kind=kind, name=name))
        if digest not in (None, blobs.name_of(contents.chunks)):
            raise damaged("it does not match its hash")
        return cls(store, kind, name, contents)

    @property
    def positions(self) -> list[int]:
        """Where each chunk lies in the store's stream, so that readers can follow that order."""
        return list(itertools.accumulate(self._contents.places)) or [0]

    def through(self, store: StoreLink) -> "Download":
        return Download(store, self._kind, self._name, self._contents)

    async def chunk(self, number: int) -> bytes:
        if number >= len(self._contents.chunks):
            raise damaged("it ends early")
        if (data := self._contents.data) is None:
            get = self._store.request(Get, kind=self._kind, name=self._name, number=number)
            data = (await self._store.exchange(verbs.GET, get))[1:]
        if digest_of(data) != self._contents.chunks[number][0]:
            raise damaged("a chunk does not match its hash")
        return data

    def chunks(self) -> AsyncGenerator[bytes, None]:
        return overlapped(self.chunk, range(len(self._contents.chunks)), self._store.window)


async def overlapped(
    move: Callable[[S], Coroutine[None, None, T]], items: Iterable[S], window: ChunkWindow
) -> AsyncGenerator[T, None]:
    """Yield `move(item)` for each item in order, running as many at once as `window` allows."""

    async def with_slot(item: S) -> T:
        async with window.slot():
            return await move(item)

    blobs.recycle_buffers()
    running: deque[asyncio.Task[T]] = deque()
    waiting = deque(items)
    try:
        while waiting or running:
            while waiting and len(running) < window.per_transfer:
                running.append(asyncio.create_task(with_slot(waiting.popleft())))
            yield await running.popleft()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

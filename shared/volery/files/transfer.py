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
from functools import partial
from typing import TypeVar

from volery.errors import VoleryError
from volery.files import blobs
from volery.files.blobs import Blob, Progress, digest_of, off_loop, unwatched
from volery.files.link import ChunkSlots, StoreLink
from volery.files.listing import damaged
from volery.messages import verbs
from volery.messages.files import BlobKind, Contents, Get, Keep, Open, Put, is_small

S = TypeVar("S")
T = TypeVar("T")

_SMALL_UPLOAD_CHUNKS = 4
_MAX_RESTARTS = 3
_KEEP_INTERVAL_S, _MAX_KEEP_INTERVAL_S = 20, 1200
"""How often an upload repeats its `keep` request. Without it, the store drops its chunks."""
_KEEP_INTERVAL_PER_KEEP = 20
"""A long list of chunks is repeated less often on a slow link, or little else would get through."""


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
    total, left, restarts, keep_at = 0, blob.size + 1, 0, 0.0

    def on_bytes(count: int) -> None:
        nonlocal left
        left -= count
        for report in (progress, store.progress):
            report("sending", total - left, total)

    async def put(position: int) -> None:
        async with read_lock:
            data = await off_loop(blob.read, position)
        head = store.request(Put, digest=blob.chunks[position][0])
        on_moved = _counting(on_bytes, len(head) + 1)
        await store.ask(verbs.PUT, b"\n".join((head, data)), is_chunk=True, on_moved=on_moved)

    async def keep() -> list[int]:
        nonlocal keep_at
        began_at = time.monotonic()
        missing = (await store.ask(verbs.KEEP, request)).chunks
        interval_s = _KEEP_INTERVAL_PER_KEEP * (time.monotonic() - began_at)
        keep_at = began_at + min(max(interval_s, _KEEP_INTERVAL_S), _MAX_KEEP_INTERVAL_S)
        return missing

    inline = await off_loop(blob.read, 0) if is_small(blob.chunks) else None
    options = {"kind": kind, "number": number, "unasked": unasked, "unasked_bytes": unasked_bytes}
    request = store.request(Keep, chunks=blob.chunks, data=inline, **options)
    least_left = left
    while missing := await keep():
        left = sum(blob.chunks[position][1] for position in missing)
        # After a failover the store has forgotten an unfinished blob, so the upload starts again.
        if (restarts := restarts + (left >= least_left)) > _MAX_RESTARTS:
            raise VoleryError("unavailable", "the store keeps losing what is sent to it")
        total, least_left = max(total, left), left
        on_bytes(0)
        is_large = len(missing) > _SMALL_UPLOAD_CHUNKS
        lock = store.slots.large_upload_lock if is_large else contextlib.nullcontext()
        async with lock, contextlib.aclosing(overlapped(put, missing, store.slots)) as puts:
            async for _ in puts:
                if time.monotonic() > keep_at:
                    await keep()


def _counting(on_bytes: Callable[[int], None], head_bytes: int) -> Callable[[int], None]:
    """Return a callback for `Call.on_moved` that passes on how many more of a chunk's arrived."""
    counted = head_bytes

    def on_moved(arrived: int) -> None:
        nonlocal counted
        if (count := arrived - counted) > 0:
            counted = arrived
            on_bytes(count)

    return on_moved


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

    async def chunk(self, number: int, on_bytes: Callable[[int], None] | None = None) -> bytes:
        """Fetch one chunk. `on_bytes` gets each count of new bytes, in place of `progress`."""
        if number >= len(self._contents.chunks):
            raise damaged("it ends early")
        digest, size = self._contents.chunks[number]
        on_bytes = on_bytes or self._reporter(size)
        if (data := self._contents.data) is None:
            get = self._store.request(Get, kind=self._kind, name=self._name, number=number)
            reply = await self._store.exchange(
                verbs.GET, get, reply_bytes=size + 1, is_chunk=True, on_moved=_counting(on_bytes, 1)
            )
            data = reply[1:]
        else:
            on_bytes(len(data))
        if digest_of(data) != digest:
            raise damaged("a chunk does not match its hash")
        return data

    def chunks(self) -> AsyncGenerator[bytes, None]:
        fetch = partial(self.chunk, on_bytes=self._reporter(self.size))
        return overlapped(fetch, range(len(self._contents.chunks)), self._store.slots)

    def _reporter(self, total: int) -> Callable[[int], None]:
        done = 0

        def on_bytes(count: int) -> None:
            nonlocal done
            self._store.progress("fetching", done := done + count, total)

        return on_bytes


async def overlapped(
    move: Callable[[S], Coroutine[None, None, T]], items: Iterable[S], slots: ChunkSlots
) -> AsyncGenerator[T, None]:
    """Yield `move(item)` for each item in order, running as many at once as `slots` allows."""

    async def with_slot(item: S) -> T:
        async with slots.slot():
            return await move(item)

    blobs.recycle_buffers()
    running: deque[asyncio.Task[T]] = deque()
    waiting = deque(items)
    try:
        while waiting or running:
            while waiting and len(running) < slots.per_transfer:
                running.append(asyncio.create_task(with_slot(waiting.popleft())))
            yield await running.popleft()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

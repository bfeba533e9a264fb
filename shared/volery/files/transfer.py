"""Uploads and downloads blobs, with several chunks in flight.

nats-server reads its disk in blocks of 8 MB, and caches each for seconds unless it was read
straight through. So a blob's chunks are stored consecutively, and read in that order.
"""

import asyncio
import contextlib
import copy
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from functools import cached_property, partial
from typing import TypeVar

from volery import limits
from volery.errors import VoleryError
from volery.files import blobs, chunk_lists, routing
from volery.files.blobs import Blob, Progress, digest_of, off_loop, unwatched
from volery.files.link import ChunkSlots, StoreLink
from volery.files.listing import damaged
from volery.messages import verbs
from volery.messages.files import BlobKind, Contents, Keep, Missing, Open, is_small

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
    total, left, restarts, keep_at = 0, 0, 0, 0.0

    def on_bytes(count: int) -> None:
        nonlocal left
        left -= count
        for report in (progress, store.progress):
            report("sending", total - left, total)

    async def put(position: int, has_bucket: bool) -> None:
        async with read_lock:
            data = await off_loop(blob.read, position)
        await routing.send(store, blob.chunks[position][0], data, has_bucket, on_bytes)
        store.bucket.on_chunk_moved()

    async def keep() -> Missing:
        nonlocal keep_at
        began_at = time.monotonic()
        missing = await store.ask(verbs.KEEP, request)
        interval_s = _KEEP_INTERVAL_PER_KEEP * (time.monotonic() - began_at)
        keep_at = began_at + min(max(interval_s, _KEEP_INTERVAL_S), _MAX_KEEP_INTERVAL_S)
        return missing

    inline, list_chunks = await off_loop(blob.read, 0) if is_small(blob.chunks) else None, 0
    if len(blob.chunks) > limits.LISTED_CHUNKS:
        blob, list_chunks = await off_loop(chunk_lists.with_list, blob)
    named = blob.chunks[: list_chunks or None]
    options = {"kind": kind, "number": number, "unasked": unasked, "unasked_bytes": unasked_bytes}
    request = store.request(Keep, chunks=named, data=inline, is_list=bool(list_chunks), **options)
    least_left = blob.size + 1
    while (missing := await keep()).chunks:
        left = sum(blob.chunks[position][1] for position in missing.chunks) + missing.more_bytes
        if missing.chunks[0] < list_chunks:  # The store cannot know yet what else it lacks.
            left = blob.size
        # After a failover the store has forgotten an unfinished blob, so the upload starts again.
        if (restarts := restarts + (left >= least_left)) > _MAX_RESTARTS:
            raise VoleryError("unavailable", "the store keeps losing what is sent to it")
        total, least_left = max(total, left), left
        on_bytes(0)
        is_large = len(missing.chunks) > _SMALL_UPLOAD_CHUNKS
        lock = store.slots.large_upload_lock if is_large else contextlib.nullcontext()
        puts = overlapped(partial(put, has_bucket=missing.has_bucket), missing.chunks, store.slots)
        async with lock, contextlib.aclosing(puts):
            async for _ in puts:
                if time.monotonic() > keep_at:
                    await keep()


class Download:
    """Reads a blob from the store, and checks each chunk against its digest."""

    def __init__(self, store: StoreLink, kind: BlobKind, name: str, contents: Contents) -> None:
        self._store = store
        self._blob = kind, name
        self._contents = contents
        self._chunks = contents.chunks
        self._list_chunks = 0

    @classmethod
    async def open(
        cls, store: StoreLink, kind: BlobKind, name: str, digest: str | None = None
    ) -> "Download":
        contents = await store.ask(verbs.OPEN, store.request(Open, kind=kind, name=name))
        download = cls(store, kind, name, contents)
        if contents.is_list:
            await download._read_list()
        if digest not in (None, blobs.name_of(download._chunks)):
            raise damaged("it does not match its hash")
        return download

    async def _read_list(self) -> None:
        listed: list[tuple[str, int]] = []
        for number in range(len(self._chunks)):
            listed += chunk_lists.parse(await self.chunk(number, lambda _: None))
        self._chunks, self._list_chunks = listed, len(self._chunks)

    @cached_property
    def size(self) -> int:
        return sum(size for _, size in self._chunks)

    @property
    def positions(self) -> list[int]:
        """Where each chunk lies in the store's stream, so that readers can follow that order."""
        return list(itertools.accumulate(self._contents.places)) or [0] * len(self._chunks)

    def through(self, store: StoreLink) -> "Download":
        (other := copy.copy(self))._store = store
        return other

    async def chunk(self, number: int, on_bytes: routing.OnBytes | None = None) -> bytes:
        """Fetch one chunk. `on_bytes` gets each count of new bytes, in place of `progress`."""
        if number >= len(self._chunks):
            raise damaged("it ends early")
        chunk, has_bucket = self._chunks[number], self._contents.has_bucket
        on_bytes = on_bytes or self._reporter(chunk[1])
        if (data := self._contents.data) is None:
            number += self._list_chunks
            data = await routing.fetch(self._store, self._blob, number, chunk, has_bucket, on_bytes)
            self._store.bucket.on_chunk_moved()
            return data
        on_bytes(len(data))
        if digest_of(data) != chunk[0]:
            raise damaged("a chunk does not match its hash")
        return data

    def chunks(self) -> AsyncGenerator[bytes, None]:
        fetch = partial(self.chunk, on_bytes=self._reporter(self.size))
        # A small blob is here already, and must not wait behind chunks that an outage holds up.
        slots = ChunkSlots() if self._contents.data else self._store.slots
        return overlapped(fetch, range(len(self._chunks)), slots)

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
        async with slots.free:
            return await move(item)

    blobs.recycle_buffers()
    running: deque[asyncio.Task[T]] = deque()
    waiting = deque(items)
    try:
        with slots.transfer():
            while waiting or running:
                while waiting and len(running) < slots.per_transfer:
                    running.append(asyncio.create_task(with_slot(waiting.popleft())))
                yield await running.popleft()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

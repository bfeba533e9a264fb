"""Moves blobs to and from the store, a few chunks at a time.

nats-server reads its disk in blocks of 8 MB, and holds each for seconds unless it was read straight
through. So a blob's chunks are stored one after another, and read in the order that they lie in.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import TypeVar

from volery.errors import VoleryError
from volery.files.blobs import (
    Blob,
    Progress,
    digest_of,
    name_of,
    off_loop,
    recycle_buffers,
    unwatched,
)
from volery.files.link import StoreLink, Window
from volery.files.listing import damaged
from volery.messages import verbs
from volery.messages.files import BlobKind, Contents, Get, Keep, Open, Put, is_small

S = TypeVar("S")
T = TypeVar("T")

_FEW_CHUNKS = 4
_MOST_SETBACKS = 3
_REMIND_S = 20
"""The store holds the chunks of an unfinished blob for as long as it is asked about them."""


async def upload(
    link: StoreLink,
    blob: Blob,
    kind: BlobKind = BlobKind.SENT,
    number: int = 0,
    progress: Progress = unwatched,
    *,
    unasked: bool = False,
    unasked_bytes: int = 0,
) -> None:
    """Send the chunks that the store lacks. Until it has them all, nobody sees the blob."""
    in_order = asyncio.Lock()

    async def put(place: int) -> int:
        async with in_order:
            data = await off_loop(blob.read, place)
        head = link.request(Put, digest=blob.chunks[place][0])
        await link.ask(verbs.PUT, b"\n".join((head, data)))
        return len(data)

    whole = await off_loop(blob.read, 0) if is_small(blob.chunks) else None
    terms = {"kind": kind, "number": number, "unasked": unasked, "unasked_bytes": unasked_bytes}
    keep = link.request(Keep, chunks=blob.chunks, data=whole, **terms)
    total, fewest, setbacks = 0, blob.size + 1, 0
    while missing := (await link.ask(verbs.KEEP, keep)).chunks:
        left = sum(blob.chunks[place][1] for place in missing)
        # A store that takes over knows no chunk of an unfinished blob.
        if (setbacks := setbacks + (left >= fewest)) > _MOST_SETBACKS:
            raise VoleryError("unavailable", "the store keeps losing what is sent to it")
        total, fewest = max(total, left), left
        alone = link.window.long_upload if len(missing) > _FEW_CHUNKS else contextlib.nullcontext()
        async with alone, contextlib.aclosing(overlapped(put, missing, link.window)) as sizes:
            began_at = time.monotonic()
            async for size in sizes:
                progress("sending", total - (left := left - size), total)
                if time.monotonic() - began_at > _REMIND_S:
                    break


class Download:
    """A blob in the store. Each chunk is checked against its digest before it is given out."""

    def __init__(self, link: StoreLink, kind: BlobKind, name: str, contents: Contents) -> None:
        self._link = link
        self._kind = kind
        self._name = name
        self._contents = contents
        self.size = sum(size for _, size in contents.chunks)

    @classmethod
    async def open(
        cls, link: StoreLink, kind: BlobKind, name: str, digest: str | None = None
    ) -> "Download":
        contents = await link.ask(verbs.OPEN, link.request(Open, kind=kind, name=name))
        if digest not in (None, name_of(contents.chunks)):
            raise damaged("it does not match its hash")
        return cls(link, kind, name, contents)

    @property
    def places(self) -> list[int]:
        return list(itertools.accumulate(self._contents.places)) or [0]

    def through(self, link: StoreLink) -> "Download":
        return Download(link, self._kind, self._name, self._contents)

    async def chunk(self, number: int) -> bytes:
        if number >= len(self._contents.chunks):
            raise damaged("it ends early")
        if (data := self._contents.data) is None:
            get = self._link.request(Get, kind=self._kind, name=self._name, number=number)
            data = (await self._link.exchange(verbs.GET, get))[1:]
        if digest_of(data) != self._contents.chunks[number][0]:
            raise damaged("a chunk does not match its hash")
        return data

    def chunks(self) -> AsyncGenerator[bytes, None]:
        return overlapped(self.chunk, range(len(self._contents.chunks)), self._link.window)


async def overlapped(
    move: Callable[[S], Coroutine[None, None, T]], items: Iterable[S], window: Window
) -> AsyncGenerator[T, None]:
    """Results in order, with the next few on their way meanwhile."""

    async def in_turn(item: S) -> T:
        async with window.turn():
            return await move(item)

    recycle_buffers()
    ahead: deque[asyncio.Task[T]] = deque()
    waiting = deque(items)
    try:
        while waiting or ahead:
            while waiting and len(ahead) < window.share:
                ahead.append(asyncio.create_task(in_turn(waiting.popleft())))
            yield await ahead.popleft()
    finally:
        for task in ahead:
            task.cancel()
        await asyncio.gather(*ahead, return_exceptions=True)

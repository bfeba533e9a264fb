"""Stores chunks in the bucket if there is one, or else in their stream, and reads from either."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import structlog

from volery.errors import VoleryError
from volery.files.blobs import digest_of, off_loop
from volery.files.listing import damaged
from volery.runtime.streams import gather
from volery_services.store.bucket import Bucket, required
from volery_services.store.catalogue import FIRST_OBJECT, Chunk
from volery_services.store.disk_gauge import DiskGauge
from volery_services.store.streams import BlobStream

log = structlog.get_logger()

_DELETES_AT_ONCE = 4
_MESSAGES_AT_ONCE = 32
_TURN_S = 2.0
_POLL_S, _RETRY_S = 0.2, 5.0
_AUDIT_S = 3600.0


class ChunkStore:
    def __init__(
        self,
        stream: BlobStream,
        bucket: Bucket | None,
        disk: DiskGauge,
        check_lead: Callable[[], None],
    ) -> None:
        self.stream = stream
        self.bucket = bucket
        self._disk = disk
        self._check_lead = check_lead
        self._known_objects: set[int] = set()
        self._dead_objects: list[int] = []
        self._dead_messages: list[int] = []
        self._has_dead_messages = asyncio.Event()
        self._may_write = asyncio.Event()
        self._may_write.set()
        self._write_began_at = -_TURN_S
        self.is_tidy = asyncio.Event()
        """Set while the stream holds nothing that waits to be deleted."""
        self.is_tidy.set()

    def new_object(self) -> int:
        self._known_objects.add(place := required(self.bucket).new_place())
        return place

    async def write(self, chunk: Chunk, data: bytes) -> int:
        """Store a copy of the chunk, and return its place."""
        if not self.bucket:
            await self._may_write.wait()
            self._write_began_at = time.monotonic()
            with self._disk.writing(len(data)):
                return await self.stream.append(_topic(chunk), data)
        try:
            await self.bucket.write(place := self.new_object(), data)
        except VoleryError:
            self.forget([place])
            raise
        return place

    async def read(self, chunk: Chunk, span: range | None = None) -> bytes:
        """Return the chunk, or the bytes in `span`, whose reader checks the hash itself."""
        data, place = None, chunk.place
        if place >= FIRST_OBJECT:
            data = await required(self.bucket).read(place, span)
            if data and not span and await off_loop(digest_of, data) != chunk.digest:
                data = None
        elif place and (data := await self.stream.read(_topic(chunk), place)) and span:
            data = data[span.start : span.stop]
        is_sound = data is not None and len(data) == (len(span) if span else chunk.size)
        if chunk.place == place and not (is_sound and span):
            chunk.is_lost = not is_sound
        if not (data and is_sound):
            holder = "object store" if place >= FIRST_OBJECT else "bus"
            raise damaged(f"the {holder} has lost a part of it")
        return data

    def note_in_use(self, places: Iterable[int]) -> None:
        for place in places:
            (self._known_objects if place >= FIRST_OBJECT else self.stream.known).add(place)

    def forget(self, places: list[int]) -> None:
        """Leave these places to the search for orphans."""
        self._known_objects.difference_update(places)
        self.stream.known.difference_update(places)

    def remove(self, places: list[int]) -> None:
        """Have these deleted in the background, since a large blob's take minutes."""
        self._dead_objects += (place for place in places if self.bucket and place >= FIRST_OBJECT)
        if messages := [place for place in places if place < FIRST_OBJECT]:
            self._dead_messages += messages
            self.is_tidy.clear()
            self._has_dead_messages.set()

    async def tidy_stream(self) -> None:
        """Delete dead messages until cancelled. The next leader finds the rest as orphans.

        Deleting and writing take turns. nats-server notes each deletion in the block that it is
        writing, and then holds those 8 MB for ten seconds, so doing both at once costs gigabytes.
        """
        while await self._has_dead_messages.wait():
            with contextlib.suppress(VoleryError):
                await self._delete_for_a_turn()
            await asyncio.sleep(_POLL_S)
            if time.monotonic() - self._write_began_at < _TURN_S:
                await asyncio.sleep(_TURN_S - _POLL_S)

    async def _delete_for_a_turn(self) -> None:
        ends_at = time.monotonic() + _TURN_S
        self._may_write.clear()
        try:
            while self._dead_messages and time.monotonic() < ends_at:
                await self.stream.remove(batch := self._dead_messages[:_MESSAGES_AT_ONCE])
                del self._dead_messages[: len(batch)]
        finally:
            self._may_write.set()
        if not self._dead_messages:
            self._has_dead_messages.clear()
            self.is_tidy.set()

    async def tidy_bucket(self, is_loaded: asyncio.Event) -> None:
        """Delete dead objects, and every hour those of lost uploads, until cancelled."""
        audit_at, logged = 0.0, ""
        while bucket := self.bucket:
            try:
                await bucket.open()
                await self._delete_dead(bucket)
                if is_loaded.is_set() and time.monotonic() >= audit_at:
                    await self._delete_orphans(bucket)
                    audit_at = time.monotonic() + _AUDIT_S
                    logged = ""
            except VoleryError as error:
                if error.message != logged:
                    log.error("cannot use the object store", cause=(logged := error.message))
                await asyncio.sleep(_RETRY_S)
            await asyncio.sleep(_POLL_S)

    async def _delete_dead(self, bucket: Bucket) -> None:
        while batch := self._dead_objects[-_DELETES_AT_ONCE:]:
            first = len(self._dead_objects) - len(batch)
            await gather(map(bucket.delete, batch))
            del self._dead_objects[first : first + len(batch)]
            self.forget(batch)

    async def _delete_orphans(self, bucket: Bucket) -> None:
        cursor = None
        while True:
            places, cursor = await bucket.list_page(cursor)
            # While the term lasts, nobody else can have written an object that will be used.
            self._check_lead()
            self._dead_objects += set(places) - self._known_objects
            await self._delete_dead(bucket)
            if not cursor:
                return


def _topic(chunk: Chunk) -> str:
    return f"{chunk.scope}.{chunk.digest}"

"""Stores and reads blobs, and keeps the in-memory catalogue in step with what is stored."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.listing import damaged
from volery.messages.overview import Use
from volery.messages.store_queries import BlobOwner
from volery.runtime import service_health
from volery.runtime.leadership import Leadership
from volery.transport.bus import Bus
from volery_services.store.bucket import Bucket
from volery_services.store.catalogue import (
    Catalogue,
    Chunk,
    RetentionSettings,
    StoredBlob,
    record_cost,
)
from volery_services.store.chunk_store import ChunkStore
from volery_services.store.disk_gauge import DiskGauge
from volery_services.store.loading import Loader
from volery_services.store.records import BlobRecord
from volery_services.store.retention import SWEEP_S, Retention
from volery_services.store.streams import CONTINUATION, BlobStream

log = structlog.get_logger()

_Listed = list[tuple[str, int]]

_POLL_S = 0.1
_INDEX_S = 1.0
_ROOM_PER_UNASKED_BYTE = 3
_SLACK_BYTES = 64 * limits.MIB
"""The streams' limits exceed the store's by this, to allow for data that awaits removal."""


class NewBlob(NamedTuple):
    owner: BlobOwner
    chunks: _Listed
    """The digest and size of each chunk. The first `list_chunks` hold the list of the others."""
    list_chunks: int = 0
    data: bytes = b""
    """The bytes of a small blob."""


class BlobStore:
    """The blobs of one term of leadership. Each new term reads the catalogue from the streams."""

    def __init__(
        self,
        bus: Bus,
        leadership: Leadership,
        config: RetentionSettings,
        bucket: Bucket | None,
        disk: DiskGauge,
        output_headroom: Callable[[], int],
    ) -> None:
        self.catalogue = catalogue = Catalogue(config)
        self.is_open = asyncio.Event()
        self._leadership = leadership
        self._term = leadership.term
        self._disk = disk
        max_bytes, check_lead = config.size + config.size // 8 + _SLACK_BYTES, self._check_lead
        self._records = records = BlobStream(bus, "parcels", max_bytes, check_lead)
        stream = BlobStream(bus, "chunks", max_bytes, check_lead)
        self.chunks = ChunkStore(stream, bucket, disk, check_lead)
        self.loader = Loader(bus, catalogue, records, self.chunks, check_lead)
        self.retention = Retention(
            bus, catalogue, records, self.chunks, self.loader.is_done, disk, output_headroom
        )

    @property
    def leads(self) -> bool:
        return self._leadership.term == self._term and self._leadership.leads()

    def unready_reason(self) -> str | None:
        return None if self.is_open.is_set() else "it has not read the list of files"

    def level(self) -> Use | None:
        used, size = self.catalogue.used.total(), self.catalogue.config.size
        use = Use(used=used, total=size, spare=min(self.retention.old_bytes, used))
        return use if self.loader.is_done.is_set() else None

    def _check_lead(self) -> None:
        if not self.leads:
            raise VoleryError("unavailable", "the store is changing its leader")

    async def serve_term(self) -> None:
        """Load the catalogue and expire blobs. Return if loading fails or the term ends."""
        service_health.mark_alive("sweeping")
        try:
            await self.loader.open()
        except VoleryError as error:
            log.warning("cannot read the list of files", cause=error.message)
            await asyncio.sleep(1 if error.code == "unavailable" else SWEEP_S)
            return
        self.is_open.set()
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self.loader.read_in_background()),
                group.create_task(self._keep_indexing()),
                group.create_task(self.chunks.tidy_stream()),
                group.create_task(self.chunks.tidy_bucket(self.loader.is_done)),
            ]
            await self._keep_sweeping()
            for task in tasks:
                task.cancel()

    async def _keep_sweeping(self) -> None:
        sweep_s, swept_at = min(SWEEP_S, self.catalogue.config.keep_s / 2), time.monotonic()
        while self._leadership.term == self._term:
            service_health.mark_alive("sweeping")
            await asyncio.sleep(_POLL_S)
            if self.loader.is_done.is_set() and time.monotonic() - swept_at >= sweep_s:
                with contextlib.suppress(VoleryError):  # The next sweep tries again.
                    await self.retention.sweep()
                swept_at = time.monotonic()

    async def _keep_indexing(self) -> None:
        while True:
            await asyncio.sleep(_INDEX_S)
            with contextlib.suppress(VoleryError):
                # The next leader would distrust an index that left out records which still exist.
                await self.retention.remove_dead()
                await self.loader.update_index()

    async def reserve(self, owner: BlobOwner, chunks: _Listed) -> list[int]:
        """Reserve room for the chunks that the store lacks, and return their indices."""
        self.catalogue.missing(owner, chunks, time.time())  # This keeps the others from eviction.
        await self.retention.make_room(owner, self.catalogue.cost_of(owner, chunks))
        return self._reserve(owner, chunks)

    def _reserve(self, owner: BlobOwner, chunks: _Listed) -> list[int]:
        missing = self.catalogue.missing(owner, chunks, now := time.time())
        for index in missing:
            self.catalogue.reserve_chunk(owner, *chunks[index], now)
        return missing

    async def reserve_one(self, owner: BlobOwner, digest: str, size: int) -> Chunk:
        await self.retention.make_room(owner, self.catalogue.cost_of(owner, [(digest, size)]))
        await self.retention.check_disk(size)
        return self.catalogue.reserve_chunk(owner, digest, size, time.time())

    async def put(self, owner: BlobOwner, digest: str, data: bytes) -> None:
        if not (chunk := await self.reserve_one(owner, digest, len(data))).is_stored:
            self.catalogue.on_chunk_stored(chunk, await self.chunks.write(chunk, data))

    async def keep(
        self, new: NewBlob, unasked_bytes: int, check: Callable[[StoredBlob], Awaitable[None]]
    ) -> list[int]:
        """Store a blob's record, or return the indices of the chunks to upload first.

        `check` sees a whole blob of a new name, and may refuse it.
        """
        catalogue, owner, listed = self.catalogue, new.owner, [] if new.data else new.chunks
        cost, is_whole = 0, True
        async for _, batch in _in_batches(listed):
            is_whole &= not catalogue.missing(owner, batch, time.time())
            cost += catalogue.cost_of(owner, batch)
        known = catalogue.find(*owner.key)
        if (
            is_whole
            and known
            and known.is_record_current
            and known.has_contents(new.chunks, new.data)
        ):
            self._check_lead()
            known.kept_at = time.time()
            catalogue.renew(known, known.kept_at)
            return []
        if unasked_bytes:
            # A needed checkpoint is never evicted, so its unasked files must not crowd out results.
            wanted = cost + _ROOM_PER_UNASKED_BYTE * min(cost, unasked_bytes)
            await self.retention.make_room(owner._replace(unasked=True), wanted)
        await self.retention.make_room(owner, cost + record_cost(len(listed)))
        size = sum(size for _, size in new.chunks[new.list_chunks :])
        blob = catalogue.begin(owner, size, time.time())
        blob.list_chunks = new.list_chunks
        try:
            if not (missing := await self._attach(blob, listed)):
                if not known:
                    await check(blob)
                catalogue.commit(blob, await self._write_record(blob, new.data), time.time())
        finally:
            if not blob.sequence:
                catalogue.release(blob)
        return missing

    async def _attach(self, blob: StoredBlob, listed: _Listed) -> list[int]:
        """Give the blob its chunks, or else reserve those that are missing and return them."""
        catalogue, owner, missing = self.catalogue, blob.owner, dict[str, int]()
        async for first, batch in _in_batches(listed):
            if first:  # Others may have taken the room since it was made.
                await self.retention.make_room(owner, catalogue.cost_of(owner, batch))
            for index in self._reserve(owner, batch):
                missing.setdefault(batch[index][0], first + index)
            if not missing:
                catalogue.attach(blob, [catalogue.add_chunk(owner, *chunk) for chunk in batch])
        return list(missing.values())

    async def _write_record(self, blob: StoredBlob, data: bytes) -> int:
        references: list[tuple[str, int, int]] = []
        for first in range(0, len(blob.chunks), limits.LISTED_CHUNKS):
            batch = blob.chunks[first : first + limits.LISTED_CHUNKS]
            references += ((chunk.digest, chunk.size, chunk.place) for chunk in batch)
            await asyncio.sleep(0)
        record = BlobRecord(blob.owner, blob.kept_at, references, data, blob.list_chunks)
        with self._disk.writing(blob.cost):
            for part in await off_loop(record.continuations) if blob.list_chunks else ():
                blob.continued += (await self.chunks.stream.append(CONTINUATION, part),)
            stored = record._replace(continued=blob.continued).encode()
            return await self._records.append(blob.owner.kind, stored)

    async def read_small(self, blob: StoredBlob) -> bytes:
        stored = await self._records.read(blob.owner.kind, blob.sequence)
        if not stored or (record := BlobRecord.decode(stored)).owner != blob.owner:
            self.catalogue.drop(blob)
            raise damaged("the bus has lost it")
        return record.data


async def _in_batches(chunks: _Listed) -> AsyncIterator[tuple[int, _Listed]]:
    """Yield parts of a list with their offsets. The lease is renewed between them."""
    for first in range(0, len(chunks), limits.LISTED_CHUNKS):
        if first:
            await asyncio.sleep(0)
        yield first, chunks[first : first + limits.LISTED_CHUNKS]

"""Keeps blobs for one term of leadership: the catalogue, and the streams that it describes."""

import asyncio
import contextlib
import math
import shutil
import time
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.files.listing import damaged
from volery.messages.files import BlobKind
from volery.messages.overview import Use
from volery.messages.store_queries import BlobOwner, BlobReview, ReviewBlobs
from volery.runtime import vitals
from volery.runtime.leadership import Leadership
from volery.transport.bus import Bus
from volery.units import Size
from volery_services.store import eviction
from volery_services.store.asking import ask_scheduler
from volery_services.store.catalogue import OLD_AFTER_S, Catalogue, Chunk, Holding, Terms
from volery_services.store.quotas import Quotas
from volery_services.store.streams import Record, Shelf

log = structlog.get_logger()

_SWEEP_S = 10.0
_LOOK_S = 0.1
_REVIEW_S = 5.0
_CLAIMS_PER_REVIEW = 2_000
_ROOM_PER_UNASKED_BYTE = 3
_SLACK_BYTES = 64 * limits.MIB
"""The streams' own limits are a backstop, with room for what has yet to be removed."""


class Vault:
    def __init__(self, bus: Bus, leadership: Leadership, terms: Terms, disk: Path) -> None:
        self.catalogue = Catalogue(terms)
        self.quotas = Quotas(bus, terms.quota)
        self.is_open = asyncio.Event()
        self._bus = bus
        self._leadership = leadership
        self._term = leadership.term
        self._disk = disk
        most_bytes = terms.size + terms.size // 8 + _SLACK_BYTES
        self._records = Shelf(bus, "parcels", most_bytes, self._check_lead)
        self._chunks = Shelf(bus, "chunks", most_bytes, self._check_lead)
        self._making_room = asyncio.Lock()
        self._futile: dict[tuple[str, bool], tuple[int, float]] = {}
        self._old_bytes = 0
        self._removing = asyncio.Lock()

    @property
    def leads(self) -> bool:
        return self._leadership.term == self._term and self._leadership.leads()

    def hindrance(self) -> str | None:
        return None if self.is_open.is_set() else "it has not read the list of files"

    def level(self) -> Use | None:
        used, size = self.catalogue.used.total(), self.catalogue.terms.size
        return (
            Use(used=used, total=size, spare=min(self._old_bytes, used))
            if self.is_open.is_set()
            else None
        )

    def _check_lead(self) -> None:
        if not self.leads:
            raise VoleryError("unavailable", "the store is changing its leader")

    async def serve_term(self) -> None:
        """Return when the catalogue can no longer be trusted."""
        vitals.beat("sweeping")
        try:
            await self._load()
        except VoleryError as error:
            log.warning("cannot read the list of files", cause=error.message)
            return await asyncio.sleep(1 if error.code == "unavailable" else _SWEEP_S)
        self.is_open.set()
        sweep_s, swept_at = min(_SWEEP_S, self.catalogue.terms.keep_s / 2), time.monotonic()
        while self._leadership.term == self._term:
            vitals.beat("sweeping")
            await asyncio.sleep(_LOOK_S)
            if time.monotonic() - swept_at >= sweep_s:
                with contextlib.suppress(VoleryError):  # The next sweep makes up for it.
                    await self._sweep()
                swept_at = time.monotonic()
        return None

    async def put(self, claim: BlobOwner, digest: str, data: bytes) -> None:
        await self._make_room(claim, self.catalogue.cost_of(claim, [(digest, len(data))]))
        if refusal := self._disk_refusal(len(data)):
            raise refusal
        chunk = self.catalogue.expect(claim, digest, len(data), time.time())
        if not chunk.sequence:
            self.catalogue.place(chunk, await self._chunks.append(_topic(chunk), data))

    async def keep(self, claim: BlobOwner, chunks: list[tuple[str, int]], data: bytes) -> list[int]:
        """The places of the chunks that are missing. With none, the blob is kept."""
        catalogue, listed = self.catalogue, [] if data else chunks
        is_whole = not catalogue.missing(claim, listed, now := time.time())
        known = catalogue.find(*claim.key)
        if is_whole and known and known.is_recorded and known.is_the_same_as(chunks, data):
            self._check_lead()
            known.kept_at = now
            catalogue.renew(known, now)
            return []
        cost = catalogue.cost_of(claim, listed) + limits.SMALL_BLOB_BYTES
        await self._make_room(claim, cost)  # Which may take chunks away, so look again.
        if missing := catalogue.missing(claim, listed, now := time.time()):
            for place in missing:
                catalogue.expect(claim, *listed[place], now)
            return missing
        size = sum(size for _, size in chunks)
        holding = catalogue.begin(claim, [catalogue.chunk(claim, *c) for c in listed], size, now)
        record = Record(claim, now, [(c.digest, c.size, c.sequence) for c in holding.chunks], data)
        try:
            sequence = await self._records.append(claim.kind, record.encode())
        except VoleryError:
            catalogue.abandon(holding)
            raise
        catalogue.file(holding, sequence, now)
        return []

    async def make_room_for_checkpoint(
        self, claim: BlobOwner, chunks: list[tuple[str, int]], unasked_bytes: int
    ) -> None:
        """Free room for the checkpoint and for the results that will follow it, or raise.

        A needed checkpoint is never evicted, so its unasked part must not crowd those out.
        """
        cost = self.catalogue.cost_of(claim, chunks)
        wanted = cost + _ROOM_PER_UNASKED_BYTE * min(cost, unasked_bytes)
        await self._make_room(claim._replace(unasked=True), wanted)

    async def read_small(self, holding: Holding) -> bytes:
        stored = await self._records.read(holding.claim.kind, holding.sequence)
        if not stored or (record := Record.decode(stored)).claim != holding.claim:
            self.catalogue.drop(holding)
            raise damaged("the bus has lost it")
        return record.data

    async def read_chunk(self, chunk: Chunk) -> bytes:
        sequence = chunk.sequence
        if sequence and (data := await self._chunks.read(_topic(chunk), sequence)):
            return data
        if chunk.sequence == sequence:
            chunk.sequence = 0  # So that the next upload sends it again.
        raise damaged("the bus has lost a part of it")

    async def _reviewed(
        self, holdings: list[Holding]
    ) -> AsyncIterator[tuple[Holding, float | None]]:
        """Each with the scheduler's word on when it was last needed."""
        for first in range(0, len(holdings), _CLAIMS_PER_REVIEW):
            some = holdings[first : first + _CLAIMS_PER_REVIEW]
            question = ReviewBlobs(claims=[holding.claim for holding in some])
            answer = await ask_scheduler(self._bus, question, BlobReview, _REVIEW_S)
            for verdict in zip(some, answer.needed_until, strict=True):
                yield verdict

    async def remove_dead(self) -> None:
        """Records first: a later leader must never find a record whose chunks may go."""
        async with self._removing:
            records, chunks = self.catalogue.dead_records, self.catalogue.dead_chunks
            record_count, chunk_count = len(records), len(chunks)
            await self._records.remove(records[:record_count])
            del records[:record_count]
            await self._chunks.remove(chunks[:chunk_count])
            del chunks[:chunk_count]

    async def _load(self) -> None:
        catalogue, now = self.catalogue, time.time()
        records_end, chunks_end = await self._records.open(), await self._chunks.open()
        async for stored in self._records.before(records_end):
            record = Record.decode(stored.data)
            if any(sequence >= chunks_end for _, _, sequence in record.chunks):
                catalogue.dead_records.append(stored.sequence)  # A power failure took its chunks.
            else:
                self._enter(record, stored.sequence, now)
        self._chunks.known.update(chunk.sequence for chunk in catalogue.chunks)
        catalogue.dead_chunks.clear()  # A record read later may have named them. Audits find them.
        await self.remove_dead()

    def _enter(self, record: Record, sequence: int, now: float) -> None:
        chunks = []
        for digest, size, stored_at in record.chunks:
            chunks.append(chunk := self.catalogue.chunk(record.claim, digest, size))
            chunk.sequence = max(chunk.sequence, stored_at)
        size = len(record.data) + sum(chunk.size for chunk in chunks)
        holding = self.catalogue.begin(record.claim, chunks, size, record.at)
        holding.recorded = sum(stored_at for *_, stored_at in record.chunks)
        self.catalogue.file(holding, sequence, now)

    async def _sweep(self) -> None:
        await self._expire()
        cutoff = time.time() - OLD_AFTER_S
        self._old_bytes = sum(it.own_size for it in self.catalogue.holdings if it.kept_at < cutoff)
        self.catalogue.drop_loose(time.time(), is_short_of_room=False)
        self.catalogue.dead_records += await self._records.strays()
        self.catalogue.dead_chunks += await self._chunks.strays()
        await self.remove_dead()

    async def _expire(self) -> None:
        async for holding, needed_until in self._reviewed(self.catalogue.due(time.time())):
            self.catalogue.judge(holding, needed_until, time.time())

    async def _make_room(self, claim: BlobOwner, size: int) -> None:
        """Drop what may give way until `size` more bytes fit, or refuse."""
        if not size:
            return
        quota = await self.quotas.of(claim.user)
        if self._refusal(claim.user, size, quota):
            async with self._making_room:
                if self._refusal(claim.user, size, quota) and not self._is_futile(claim, size):
                    await self._clear_for(claim, size, quota)
                    if self._refusal(claim.user, size, quota) and claim.kind is BlobKind.RESULTS:
                        self._futile[claim.user, claim.unasked] = size, time.monotonic()
            if refusal := self._refusal(claim.user, size, quota):
                raise refusal

    def _is_futile(self, claim: BlobOwner, size: int) -> bool:
        """Results that wait for room keep asking, and each search goes through every blob."""
        least, at = self._futile.get((claim.user, claim.unasked), (math.inf, 0))
        return claim.kind is BlobKind.RESULTS and size >= least and time.monotonic() - at < _SWEEP_S

    async def _clear_for(self, claim: BlobOwner, size: int, quota: int) -> None:
        catalogue, user = self.catalogue, claim.user
        if size > min(quota, catalogue.terms.size):
            return
        await self._expire()
        catalogue.drop_loose(time.time(), is_short_of_room=True)
        if (excess := catalogue.used[user] + size - quota) > 0:
            own = await self._review([it for it in catalogue.holdings if it.claim.user == user])
            self._drop(eviction.for_quota(claim, excess, quota, own, time.time()))
        fits_quota = catalogue.used[user] + size <= quota
        await self.remove_dead()
        capacity = min(catalogue.terms.size, catalogue.used.total() + self._disk_room())
        if fits_quota and catalogue.used.total() + size > capacity:
            reviewed = await self._review(list(catalogue.holdings))
            # A disk that others have filled is no reason to take what a user wanted to keep.
            is_disk = capacity < catalogue.terms.size
            self._drop(
                eviction.for_store(
                    claim,
                    size,
                    catalogue.used,
                    capacity,
                    reviewed,
                    time.time(),
                    only_expendable=is_disk,
                )
            )
            await self.remove_dead()

    async def _review(self, holdings: list[Holding]) -> list[tuple[Holding, float | None]]:
        return [verdict async for verdict in self._reviewed(holdings)]

    def _drop(self, holdings: list[Holding]) -> None:
        for holding in holdings:
            if (claim := holding.claim).kind is not BlobKind.SENT:
                log.info("dropped for room", kind=claim.kind, user=claim.user, job=claim.job)
            self.catalogue.drop(holding)

    def _refusal(self, user: str, size: int, quota: int) -> VoleryError | None:
        return self._disk_refusal(size) or self.catalogue.refusal(user, size, quota)

    def _disk_room(self) -> int:
        """What may be written before the log, which shares the disk, would be crowded out."""
        try:
            return shutil.disk_usage(self._disk).free - self.catalogue.terms.min_free_disk
        except OSError:  # The bus is on another machine.
            return limits.AMOUNT

    def _disk_refusal(self, size: int) -> VoleryError | None:
        if size <= (room := self._disk_room()):
            return None
        free = Size(room + self.catalogue.terms.min_free_disk)
        return VoleryError(
            "too_large", f"no room for {Size(size)} more: the bus's disk has {free} free"
        )


def _topic(chunk: Chunk) -> str:
    return f"{chunk.scope}.{chunk.digest}"

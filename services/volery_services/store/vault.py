"""Keeps parcels for one term of leadership: the catalogue, and the streams that it describes."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from volery import limits
from volery.bus import Bus
from volery.errors import VoleryError
from volery.files.listing import damaged
from volery.files.messages import Kind
from volery.overview import Use
from volery.runtime import vitals
from volery.runtime.custody import Claim, Review, Reviewed
from volery.runtime.leadership import Leadership
from volery.units import Size
from volery_services.store.asking import ask_scheduler
from volery_services.store.catalogue import Catalogue, Chunk, Holding, Terms
from volery_services.store.shelves import Record, Shelf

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
        self.is_open = asyncio.Event()
        self._bus = bus
        self._leadership = leadership
        self._term = leadership.term
        self._disk = disk
        most_bytes = terms.size + terms.size // 8 + _SLACK_BYTES
        self._records = Shelf(bus, "parcels", most_bytes, self._check_lead)
        self._chunks = Shelf(bus, "chunks", most_bytes, self._check_lead)
        self._making_room = asyncio.Lock()
        self._removing = asyncio.Lock()

    @property
    def leads(self) -> bool:
        return self._leadership.term == self._term and self._leadership.leads()

    def hindrance(self) -> str | None:
        return None if self.is_open.is_set() else "it has not read the list of files"

    def level(self) -> Use | None:
        used, size = self.catalogue.used.total(), self.catalogue.terms.size
        return Use(used=used, total=size) if self.is_open.is_set() else None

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

    async def put(self, claim: Claim, digest: str, data: bytes) -> None:
        await self._make_room(claim, self.catalogue.cost_of(claim, [(digest, len(data))]))
        if refusal := self._disk_refusal(len(data)):
            raise refusal
        chunk = self.catalogue.expect(claim, digest, len(data), time.time())
        if not chunk.sequence:
            self.catalogue.place(chunk, await self._chunks.append(_topic(chunk), data))

    async def keep(self, claim: Claim, chunks: list[tuple[str, int]], data: bytes) -> list[int]:
        """The places of the chunks that are missing. With none, the parcel is kept."""
        catalogue, listed = self.catalogue, [] if data else chunks
        is_whole = not catalogue.missing(claim, listed, now := time.time())
        if is_whole and (known := catalogue.find(*claim.key)) and known.is_recorded:
            self._check_lead()
            known.kept_at = now
            catalogue.renew(known, now)
            return []
        cost = catalogue.cost_of(claim, listed) + limits.SMALL_PARCEL_BYTES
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

    async def check_room_to_spare(
        self, claim: Claim, chunks: list[tuple[str, int]], unasked_bytes: int
    ) -> None:
        """A checkpoint never gives way, so its unasked part must leave room for the results."""
        cost = self.catalogue.cost_of(claim, chunks)
        wanted = cost + _ROOM_PER_UNASKED_BYTE * min(cost, unasked_bytes)
        if cost and (refusal := self._refusal(claim.user, wanted)):
            raise refusal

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
            question = Review(claims=[holding.claim for holding in some])
            answer = await ask_scheduler(self._bus, question, Reviewed, _REVIEW_S)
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
        self.catalogue.drop_loose(time.time(), is_short_of_room=False)
        self.catalogue.dead_records += await self._records.strays()
        self.catalogue.dead_chunks += await self._chunks.strays()
        await self.remove_dead()

    async def _expire(self) -> None:
        async for holding, needed_until in self._reviewed(self.catalogue.due(time.time())):
            self.catalogue.judge(holding, needed_until, time.time())

    async def _make_room(self, claim: Claim, size: int) -> None:
        """Or refuse. Only what has no use, can be sent again, or was not asked for gives way."""
        user = claim.user
        if size and self._refusal(user, size):
            async with self._making_room:
                if self._refusal(user, size):
                    await self._clear_for(claim, size)
            if refusal := self._refusal(user, size):
                raise refusal

    async def _clear_for(self, claim: Claim, size: int) -> None:
        user, catalogue, terms = claim.user, self.catalogue, self.catalogue.terms
        if size > min(terms.quota, terms.size):
            return
        await self._expire()
        catalogue.drop_loose(time.time(), is_short_of_room=True)
        async for holding, needed_until in self._reviewed(catalogue.sent()):
            would_help = holding.claim.user == user or catalogue.used[user] + size <= terms.quota
            is_spare = holding.is_spare(needed_until, time.time())
            if is_spare and would_help and self._refusal(user, size):
                catalogue.drop(holding)
        if claim.kind is not Kind.SENT and not claim.unasked:
            await self._drop_unasked(user, size)
        await self.remove_dead()

    async def _drop_unasked(self, user: str, size: int) -> None:
        """Results that nobody asked for must not fail a task by leaving no room for its own."""
        async for holding, needed_until in self._reviewed(self.catalogue.unasked(user)):
            if not self.catalogue.refusal(user, size):
                return
            if needed_until is not None:
                self.catalogue.drop(holding)

    def _refusal(self, user: str, size: int) -> VoleryError | None:
        return self._disk_refusal(size) or self.catalogue.refusal(user, size)

    def _disk_refusal(self, size: int) -> VoleryError | None:
        """The log shares the disk, and must never be crowded out."""
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(self._disk).free
            if free - size < self.catalogue.terms.min_free_disk:
                cause = f"no room for {Size(size)} more: the bus's disk has {Size(free)} free"
                return VoleryError("too_large", cause)
        return None


def _topic(chunk: Chunk) -> str:
    return f"{chunk.scope}.{chunk.digest}"

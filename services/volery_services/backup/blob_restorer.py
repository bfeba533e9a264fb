"""Adds a backup's chunks and blobs to the store, where it lacks them."""

from collections.abc import Iterable
from functools import partial

from volery.files.blobs import digest_of
from volery.messages.files import BlobKind
from volery.runtime.streams import gather
from volery_services.backup.archive import ArchiveEntry, Tag
from volery_services.backup.chunks import ChunkReader
from volery_services.backup.inventory import Inventory, Report
from volery_services.backup.records import RecordJoiner
from volery_services.backup.streams import RestoreTarget, batches, scan, with_retries
from volery_services.store.bucket import Bucket
from volery_services.store.records import BlobRecord
from volery_services.store.streams import CONTINUATION_SUBJECT, chunk_subject, record_subject


class BlobRestorer:
    """New chunks go to the bucket if there is one. Records get their chunks' new places."""

    def __init__(
        self,
        chunks: RestoreTarget,
        records: RestoreTarget,
        bucket: Bucket | None,
        inventory: Inventory,
        report: Report,
    ) -> None:
        self._chunks = chunks
        self._records = records
        self._bucket = bucket
        self._reader = ChunkReader(chunks.stream, bucket)
        self._inventory = inventory
        self._report = report
        self._places: dict[str, int] = {}
        """The place of each stored chunk, by its subject."""
        self._present: dict[tuple[str, BlobKind, str], tuple[float, str]] = {}
        """For each blob that the store already had, its time and its fingerprint."""

    async def add(self, entries: Iterable[ArchiveEntry]) -> None:
        async for stored in scan(self._records.stream):
            # The store's barrier messages are empty.
            if stored.data and (record := await self._reader.whole(stored.data)):
                self._note_present(record)
        joiner = RecordJoiner()
        async for batch in batches(entries):
            await self._add_chunks([entry.message() for entry in batch if entry.tag is Tag.CHUNK])
            lacking = filter(None, map(self._if_lacking, filter(None, map(joiner.add, batch))))
            await self._records.append([await self._message_for(record) for record in lacking])

    def _note_present(self, record: BlobRecord) -> None:
        self._inventory.add_blob(record.owner)
        self._present[record.owner.key] = record.at, _fingerprint(record)
        # Records come in order, and the latest has the copy that the store uses.
        self._places.update((chunk_subject(record.owner, d), at) for d, _, at in record.chunks)

    async def _add_chunks(self, chunks: list[tuple[str, bytes]]) -> None:
        found = await gather(self._find(subject) for subject, _ in chunks)
        chunks = [chunk for chunk, is_there in zip(chunks, found, strict=True) if not is_there]
        if bucket := self._bucket:
            places = [bucket.new_place() for _ in chunks]
            writes = zip(places, (data for _, data in chunks), strict=True)
            await gather(with_retries(partial(bucket.write, *write)) for write in writes)
        else:
            places = await self._chunks.append(chunks)
        self._places.update(zip((subject for subject, _ in chunks), places, strict=True))

    async def _find(self, subject: str) -> bool:
        """Return whether the store has this chunk, and if so note its place."""
        if not (place := self._places.get(subject, 0)) and self._chunks.was_empty:
            return False
        if found := await self._reader.find(subject, place):
            self._places[subject] = found[0]
        return bool(found)

    def _if_lacking(self, saved: BlobRecord) -> BlobRecord | None:
        """Return the record to store, or None if the store has it or a later one of its name."""
        owner = saved.owner
        self._inventory.add_blob(owner)
        self._report.blobs[owner.kind] += 1
        chunks = [(d, n, self._places[chunk_subject(owner, d)]) for d, n, _ in saved.chunks]
        record = saved._replace(chunks=chunks)
        if present := self._present.get(owner.key):
            at, fingerprint = present
            # Only results can differ under one name. The other names hold the content's hash.
            is_superseded = at > saved.at and owner.kind is BlobKind.RESULTS
            if is_superseded or fingerprint == _fingerprint(record):
                return None
        return record

    async def _message_for(self, record: BlobRecord) -> tuple[str, bytes]:
        """Store what does not fit in the record's own message, and return that message."""
        continued: list[int] = []
        for part in record.continuations():
            continued += await self._chunks.append([(CONTINUATION_SUBJECT, part)])
        stored = record._replace(continued=tuple(continued)).encode()
        return record_subject(record.owner.kind), stored


def _fingerprint(record: BlobRecord) -> str:
    """Return a hash of the record, whenever and wherever it was written."""
    return digest_of(
        b"".join((record._replace(at=0, continued=()).encode(), *record.continuations()))
    )

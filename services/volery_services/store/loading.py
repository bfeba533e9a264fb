"""Reads the catalogue from the streams when a store takes the lead, and keeps the index for that.

The store serves once it has the index and the few records that are newer. A request then has the
records that it concerns read first, while all others are read in the background. Until they are,
each user's usage is an upper bound, and nothing is deleted.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Literal

import structlog
from nats.js.api import StreamConfig

from volery.errors import VoleryError
from volery.runtime import service_health
from volery.runtime.streams import StoredMessage, Stream
from volery.transport.bus import Bus
from volery_services.store.catalogue import FIRST_OBJECT, PAGE_SEQUENCES, Catalogue
from volery_services.store.chunk_store import ChunkStore
from volery_services.store.index import Finder, Page
from volery_services.store.records import BlobRecord
from volery_services.store.streams import CONTINUATION, BlobStream, read_range

log = structlog.get_logger()

INDEX = "VOLERY_BLOB_INDEX"

_SUBJECT = "volery.blob-index"
_ANSWER_S = 5.0
_WAIT_S = 1.5
_RETRY_S, _DAMAGED_RETRY_S = 0.5, 10.0
_PAGES_PER_UPDATE = 100


async def wait_briefly(
    event: asyncio.Event,
    code: Literal["unavailable", "rate_limited"],
    work: str = "reading its list of files",
) -> None:
    """Wait for the store's own work, or raise the error that makes the caller send again."""
    if not event.is_set():
        try:
            async with asyncio.timeout(_WAIT_S):
                await event.wait()
        except TimeoutError:
            raise VoleryError(code, f"the store is {work}") from None


class Loader:
    def __init__(
        self,
        bus: Bus,
        catalogue: Catalogue,
        records: BlobStream,
        chunks: ChunkStore,
        check_lead: Callable[[], None],
    ) -> None:
        self.is_done = asyncio.Event()
        self._catalogue = catalogue
        self._records = records
        self._chunks = chunks
        self._check_lead = check_lead
        config = StreamConfig(INDEX, subjects=[f"{_SUBJECT}.*"], max_msgs_per_subject=1)
        self._index = Stream(bus, config, _ANSWER_S)
        self._stored: dict[int, tuple[int, int]] = {}
        """The sequence and checksum of each page that the index holds."""
        self._unread: list[Page] = []
        self._finder: Finder | None = None
        self._asked: set[int] = set()
        self._chunks_end = 0

    @property
    def _next_page(self) -> int:
        """The index covers all records before this page. A page that it lacks there is empty."""
        return max(self._stored, default=-1) + 1

    async def open(self) -> None:
        """Read enough for the store to serve."""
        records_end, self._chunks_end = await self._records.open(), await self._chunks.stream.open()
        self._unread = await self._read_index(records_end)
        for page in self._unread:
            self._catalogue.used.update(page.head.used)
        newer = range(max(self._next_page * PAGE_SEQUENCES, 1), records_end)
        await self._add_all(self._records.read_all(newer))
        named = len(self._records.known) + sum(page.row_count for page in self._unread)
        if self._unread and named >= await self._records.count():
            self._finder = Finder(self._unread)
        else:  # If the index does not name every record, a blob could seem to be gone.
            await self.read_the_rest()
        # Sequences that a power failure has freed are about to be used again.
        await self._records.remove(self._catalogue.dead_records)
        self._catalogue.dead_records.clear()

    async def read_for(self, keys: Iterable[int]) -> None:
        """Make sure that the catalogue has the blobs with these keys of the index."""
        if finder := self._finder:
            wanted = set(keys) - self._asked
            sequences = {each for key in wanted for each in finder.sequences_for(key)}
            await self._add_all(self._records.read_each(sorted(sequences - self._records.known)))
            self._asked |= wanted

    async def read_the_rest(self) -> None:
        """Read all that the index covers. After a failure, another call carries on."""
        while self._unread:
            page = self._unread[-1].head
            start = self._unread[-2].head.end if len(self._unread) > 1 else 1
            await self._add_all(self._records.read_all(range(start, page.end)))
            self._catalogue.used.subtract(page.used)
            self._unread.pop()
            self._check_lead()
        # A record that was read later may use these chunks. If none does, they are orphans.
        self._chunks.forget(self._catalogue.dead_chunks)
        self._catalogue.dead_chunks.clear()
        self._chunks.note_in_use(self._catalogue.places())
        self._catalogue.changed_pages.update(self._stored)
        self._finder, self._asked = None, set()
        self.is_done.set()

    async def read_in_background(self) -> None:
        logged = ""
        while not self.is_done.is_set():
            try:
                await self.read_the_rest()
            except VoleryError as error:
                if error.message != logged:
                    log.warning("cannot read the list of files", cause=(logged := error.message))
                await asyncio.sleep(_RETRY_S if error.code == "unavailable" else _DAMAGED_RETRY_S)

    async def update_index(self) -> None:
        """Write some of the pages that are new or have changed, the new ones first and in order."""
        changed, first_new = self._catalogue.changed_pages, self._next_page
        closed = self._records.answered_to // PAGE_SEQUENCES
        due = sorted(number for number in changed if first_new <= number < closed)
        # An empty last page still shows how far the index reaches.
        due += [closed - 1] if first_new < closed and closed - 1 not in due else []
        due += [number for number in changed if number < first_new and self.is_done.is_set()]
        for number in due[:_PAGES_PER_UPDATE]:
            changed.discard(number)
            try:
                await self._write_page(number, is_last=number >= self._next_page - 1)
            except VoleryError:
                changed.add(number)
                raise

    async def _write_page(self, number: int, is_last: bool) -> None:
        self._check_lead()
        if not (blobs := self._catalogue.pages[number]):
            del self._catalogue.pages[number]
        sequence, checksum = self._stored.get(number, (0, 0))
        data = Page.of(number, blobs).encode()
        if not (blobs or is_last):
            if sequence:
                await self._index.remove(sequence)
                del self._stored[number]
        elif not sequence or zlib.crc32(data) != checksum:
            if number >= self._next_page > 0:  # The last page so far can go if it is empty.
                self._catalogue.changed_pages.add(self._next_page - 1)
            sequence = await self._index.append(f"{_SUBJECT}.{number}", data)
            self._stored[number] = sequence, zlib.crc32(data)
        await asyncio.sleep(0)

    async def _read_index(self, records_end: int) -> list[Page]:
        """Return the pages in order, and remove those that reach past the end of a stream."""
        await self._index.open()
        pages = []
        async for stored in read_range(self._index, f"{_SUBJECT}.*", await self._index.bounds()):
            pages.append(page := Page.decode(stored.data))
            self._stored[page.head.number] = stored.sequence, zlib.crc32(stored.data)
        pages.sort(key=lambda page: page.head.number)
        # That happens if a power failure loses the end of one stream and not of another.
        is_past = [p.head.end > records_end or p.head.last_chunk >= self._chunks_end for p in pages]
        while True in is_past:
            is_past.pop()
            await self._index.remove(self._stored.pop(pages.pop().head.number)[0])
        return pages

    async def _add_all(self, messages: AsyncIterator[StoredMessage]) -> None:
        known = self._records.known
        async for stored in messages:
            service_health.mark_alive("sweeping")
            if stored.sequence not in known:
                record = await self._whole(BlobRecord.decode(stored.data))
                # Others may have read it meanwhile, and once all is read, even have removed it.
                if stored.sequence not in known and not self.is_done.is_set():
                    known.add(stored.sequence)
                    self._add(record, stored.sequence)

    async def _whole(self, record: BlobRecord) -> BlobRecord | None:
        """Return the record with all its references, or None if a power failure lost a part."""
        for sequence in record.continued:
            is_there = sequence < self._chunks_end
            if not (data := is_there and await self._chunks.stream.read(CONTINUATION, sequence)):
                return None
            record.extend(data)
        is_lost = any(self._chunks_end <= place < FIRST_OBJECT for *_, place in record.chunks)
        return None if is_lost else record

    def _add(self, record: BlobRecord | None, sequence: int) -> None:
        catalogue, chunks = self._catalogue, []
        if not record:
            catalogue.dead_records.append(sequence)
            return
        for digest, size, place in record.chunks:
            chunks.append(chunk := catalogue.add_chunk(record.owner, digest, size))
            chunk.place = max(chunk.place, place)
        size = len(record.data) + sum(chunk.size for chunk in chunks[record.list_chunks :])
        catalogue.attach(blob := catalogue.begin(record.owner, size, record.at), chunks)
        blob.list_chunks, blob.continued = record.list_chunks, record.continued
        blob.place_sum = sum(place for *_, place in record.chunks)
        catalogue.commit(blob, sequence, time.time())

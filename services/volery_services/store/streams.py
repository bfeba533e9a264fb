"""The two streams that hold files: one of chunks, and one with a record for each blob.

Their names and subjects contain the word "parcels" for blobs. They are stored and must not change.
"""

from collections.abc import AsyncIterator, Callable

from nats.js.api import DiscardPolicy, StreamConfig

from volery.errors import VoleryError
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.runtime.streams import StoredMessage, Stream, gather
from volery.transport.bus import Bus
from volery_services.store.catalogue import scope_of

BLOBS = "VOLERY_PARCELS"
CHUNKS = "VOLERY_CHUNKS"
CONTINUATION = "continuation"
"""The topic in the chunk stream under which a long record goes on."""
CONTINUATION_SUBJECT = f"volery.chunks.{CONTINUATION}"

_BARRIER = "barrier"
_ANSWER_S = 5.0
_AT_ONCE = 32
_READS_PER_AUDIT = 10_000


def record_subject(kind: BlobKind) -> str:
    """Return the subject of the records of this kind, for a backup to read and write them."""
    return f"volery.parcels.{kind}"


def chunk_subject(owner: BlobOwner, digest: str) -> str:
    """Return the subject of a blob's chunk, for a backup to read and write it."""
    return f"volery.chunks.{scope_of(owner)}.{digest}"


async def read_range(stream: Stream, subject: str, bounds: range) -> AsyncIterator[StoredMessage]:
    """Yield the messages within `bounds`, unordered, as parts of it are read concurrently."""
    step = len(bounds) // _AT_ONCE + 1
    spans = [bounds[first : first + step] for first in range(0, len(bounds), step)]
    while spans:
        found, rests = await gather(stream.next(subject, span.start) for span in spans), []
        for span, stored in zip(spans, found, strict=True):
            if stored and stored.sequence in span:
                rests.append(range(stored.sequence + 1, span.stop))
                yield stored
        spans = list(filter(None, rests))


class BlobStream:
    """One of the two streams. It drops nothing itself. `known` has the sequences accounted for."""

    def __init__(self, bus: Bus, name: str, max_bytes: int, check_lead: Callable[[], None]) -> None:
        self.known: set[int] = set()
        self._prefix = f"volery.{name}"
        config = StreamConfig(
            f"VOLERY_{name.upper()}",
            subjects=[f"{self._prefix}.>"],
            max_bytes=max_bytes,
            discard=DiscardPolicy.NEW,
            allow_direct=True,
        )
        self._stream = Stream(bus, config, _ANSWER_S)
        self._check_lead = check_lead
        self._audited_to = self._settled_to = 0
        self._end = 0
        self._ends_at_writes: list[int] = []

    @property
    def answered_to(self) -> int:
        """No write that is still waiting for its answer can get a sequence below this one."""
        return min(self._ends_at_writes, default=self._end)

    async def open(self) -> int:
        """Create the stream if needed, and return a sequence beyond all that it holds."""
        # The end is found by writing, since a read may come from a stale replica.
        await self._stream.open()
        await self.remove([end := await self.append(_BARRIER, b"")])
        return end

    async def append(self, topic: str, data: bytes) -> int:
        """Store a message, and raise unless this instance leads both before and after the write."""
        # The next leader is thus sure to find every write that was reported as successful.
        self._check_lead()
        self._ends_at_writes.append(end := self._end)
        try:
            sequence = await self._stream.append(f"{self._prefix}.{topic}", data)
        finally:
            self._ends_at_writes.remove(end)
        self._end = max(self._end, sequence + 1)
        self._check_lead()
        self.known.add(sequence)
        return sequence

    async def read(self, topic: str, sequence: int) -> bytes | None:
        """Return the message at `sequence`, or None if it is lost."""
        stored = await self._stream.get_quickly(sequence)
        if not stored and sequence >= (await self._stream.bounds()).stop:
            raise VoleryError("unavailable", f"stream {self._stream.name} lags behind")
        return stored.data if stored and stored.subject == f"{self._prefix}.{topic}" else None

    async def count(self) -> int:
        return (await self._stream.bounds_and_count())[1]

    async def read_all(self, sequences: range) -> AsyncIterator[StoredMessage]:
        """Yield the messages with these sequences, unordered.

        A barrier is still there if its writer died or lost the lead. It is left to `orphans`.
        """
        async for stored in read_range(self._stream, f"{self._prefix}.>", sequences):
            if stored.subject != f"{self._prefix}.{_BARRIER}":
                yield stored

    async def read_each(self, sequences: list[int]) -> AsyncIterator[StoredMessage]:
        """Yield the messages with these sequences, but for those that are gone."""
        for first in range(0, len(sequences), _AT_ONCE):
            for stored in await gather(map(self._stream.get, sequences[first : first + _AT_ONCE])):
                if stored and stored.subject != f"{self._prefix}.{_BARRIER}":
                    yield stored

    async def remove(self, sequences: list[int]) -> None:
        for first in range(0, len(sequences), _AT_ONCE):
            self._check_lead()
            await gather(map(self._stream.remove, batch := sequences[first : first + _AT_ONCE]))
            self.known.difference_update(batch)

    async def orphans(self) -> list[int]:
        """Return messages whose writer timed out or died. Each call checks a further range."""
        bounds, count = await self._stream.bounds_and_count()
        settled_to, self._settled_to = self._settled_to, bounds.stop
        if count == len(self.known):
            self._audited_to = settled_to
        orphans, reads = [], 0
        for sequence in range(max(self._audited_to, bounds.start), settled_to):
            if sequence not in self.known:
                if await self._stream.get(sequence) and sequence not in self.known:
                    orphans.append(sequence)
                if (reads := reads + 1) >= _READS_PER_AUDIT:
                    settled_to = sequence + 1
                    break
        self._audited_to = max(self._audited_to, settled_to)
        return orphans

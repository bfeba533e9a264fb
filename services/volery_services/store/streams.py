"""The two streams that hold files: one of chunks, and one with a record for each blob."""

import struct
import sys
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Self

from nats.js.api import DiscardPolicy, StreamConfig

from volery.errors import VoleryError
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.runtime.streams import Stored, Stream
from volery.transport.bus import Bus
from volery.wire import Message, decode, encode
from volery_services.store.asking import gather
from volery_services.store.catalogue import scope_of

BLOBS = "VOLERY_PARCELS"
CHUNKS = "VOLERY_CHUNKS"

_FORMAT = 1
_MENTION = struct.Struct("<32sIQ")
_ANSWER_S = 5.0
_AT_ONCE = 32
_LOOKS_PER_AUDIT = 10_000


class _Head(Message):
    format: int
    claim: BlobOwner
    at: float
    is_small: bool


class Record(NamedTuple):
    """A line of JSON, and then a small blob itself, or a larger one's list of chunks."""

    claim: BlobOwner
    at: float
    chunks: list[tuple[str, int, int]]
    """Each one's digest, size and sequence."""
    data: bytes = b""

    def encode(self) -> bytes:
        head = _Head(format=_FORMAT, claim=self.claim, at=self.at, is_small=not self.chunks)
        mentions = (_MENTION.pack(bytes.fromhex(digest), *rest) for digest, *rest in self.chunks)
        return b"".join((encode(head), b"\n", self.data, *mentions))

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        line, _, body = stored.partition(b"\n")
        if (head := decode(_Head, line)).format != _FORMAT:
            message = f"the store has files of format {head.format}, from a later release of Volery"
            raise VoleryError("damaged", message)
        claim = head.claim._replace(
            user=sys.intern(head.claim.user), job_token=sys.intern(head.claim.job_token)
        )
        if head.is_small:
            return cls(claim, head.at, [], body)
        mentions = _MENTION.iter_unpack(body)
        return cls(claim, head.at, [(digest.hex(), size, at) for digest, size, at in mentions])


def record_subject(kind: BlobKind) -> str:
    """Return the subject of the records of this kind, for a backup to read and write them."""
    return f"volery.parcels.{kind}"


def chunk_subject(claim: BlobOwner, digest: str) -> str:
    """Return the subject of a blob's chunk, for a backup to read and write it."""
    return f"volery.chunks.{scope_of(claim)}.{digest}"


class Shelf:
    """A stream that drops nothing by itself, and the sequences in it that are accounted for."""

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

    async def open(self) -> int:
        """Return a sequence past all that is stored. A write shows it, as a read may be stale."""
        await self._stream.open()
        await self.remove([end := await self.append("barrier", b"")])
        return end

    async def append(self, topic: str, data: bytes) -> int:
        """It succeeds only within the lease, so whoever leads next finds all that has."""
        self._check_lead()
        sequence = await self._stream.append(f"{self._prefix}.{topic}", data)
        self._check_lead()
        self.known.add(sequence)
        return sequence

    async def read(self, topic: str, sequence: int) -> bytes | None:
        """None if it is lost."""
        stored = await self._stream.get_quickly(sequence)
        if not stored and sequence >= (await self._stream.bounds()).stop:
            raise VoleryError("unavailable", f"stream {self._stream.name} lags behind")
        return stored.data if stored and stored.subject == f"{self._prefix}.{topic}" else None

    async def before(self, end: int) -> AsyncIterator[Stored]:
        """In no order: several readers each walk a stretch."""
        bounds = range((await self._stream.bounds()).start, end)
        step = len(bounds) // _AT_ONCE + 1
        stretches = [bounds[first : first + step] for first in range(0, len(bounds), step)]
        while stretches:
            subject, rests = f"{self._prefix}.>", []
            found = await gather(self._stream.next(subject, each.start) for each in stretches)
            for stretch, stored in zip(stretches, found, strict=True):
                if stored and stored.sequence in stretch:
                    self.known.add(stored.sequence)
                    rests.append(range(stored.sequence + 1, stretch.stop))
                    yield stored
            stretches = list(filter(None, rests))

    async def remove(self, sequences: list[int]) -> None:
        for first in range(0, len(sequences), _AT_ONCE):
            self._check_lead()
            await gather(map(self._stream.remove, some := sequences[first : first + _AT_ONCE]))
            self.known.difference_update(some)

    async def strays(self) -> list[int]:
        """What was stored although its writer timed out or died. Each call looks a bit further."""
        bounds, count = await self._stream.census()
        settled_to, self._settled_to = self._settled_to, bounds.stop
        if count == len(self.known):
            self._audited_to = settled_to
        strays, looks = [], 0
        for sequence in range(max(self._audited_to, bounds.start), settled_to):
            if sequence not in self.known:
                if await self._stream.get(sequence) and sequence not in self.known:
                    strays.append(sequence)
                if (looks := looks + 1) >= _LOOKS_PER_AUDIT:
                    settled_to = sequence + 1
                    break
        self._audited_to = max(self._audited_to, settled_to)
        return strays

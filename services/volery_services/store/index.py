"""An index that says where a blob's record may lie, for a new leader. This module is pure.

A page covers a range of sequences that no write can enter any more, and records only ever leave it.
So even an old page names every record in its range. It is only a hint: the records are the truth.
"""

import struct
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.wire import Message, decode, encode
from volery_services.store.catalogue import FIRST_OBJECT, PAGE_SEQUENCES, StoredBlob, scope_of

_ROW = struct.Struct("<III")
"""A record's offset in its page, and the keys of its name and of its scope."""


def key_of_name(kind: BlobKind, name: str) -> int:
    return zlib.crc32(f"{kind} {name}".encode())


def key_of_scope(owner: BlobOwner) -> int:
    return zlib.crc32(scope_of(owner).encode())


class PageHead(Message):
    number: int
    used: dict[str, int]
    """For each user, at least what the page's blobs count against the quota."""
    last_chunk: int
    """The highest sequence in the chunk stream that the page's blobs refer to."""

    @property
    def end(self) -> int:
        return (self.number + 1) * PAGE_SEQUENCES


class Page(NamedTuple):
    head: PageHead
    rows: bytes

    @classmethod
    def of(cls, number: int, blobs: Iterable[StoredBlob]) -> Self:
        used, last_chunk, rows = Counter[str](), 0, []
        for blob in sorted(blobs, key=lambda blob: blob.sequence):
            owner, places = blob.owner, (chunk.place for chunk in blob.chunks)
            used[owner.user] += blob.full_size
            in_stream = [place for place in places if place < FIRST_OBJECT]
            last_chunk = max([last_chunk, *in_stream, *blob.continued])
            keys = key_of_name(owner.kind, owner.name), key_of_scope(owner)
            rows.append(_ROW.pack(blob.sequence % PAGE_SEQUENCES, *keys))
        return cls(PageHead(number=number, used=used, last_chunk=last_chunk), b"".join(rows))

    def encode(self) -> bytes:
        return encode(self.head) + b"\n" + self.rows

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        line, _, rows = stored.partition(b"\n")
        return cls(decode(PageHead, line), rows)

    @property
    def row_count(self) -> int:
        return len(self.rows) // _ROW.size


class Finder:
    """Looks keys up in many pages, without making a Python object for each of their rows."""

    def __init__(self, pages: list[Page]) -> None:
        import numpy as np  # Only a store that has an index pays for this import.

        rows = np.frombuffer(b"".join(page.rows for page in pages), "<u4").reshape(-1, 3)
        starts = [page.head.number * PAGE_SEQUENCES for page in pages]
        self._sequences = np.repeat(starts, [page.row_count for page in pages]) + rows[:, 0]
        # Each entry has a key in its upper half, and the number of its row in the lower.
        numbers = np.arange(len(rows), dtype=np.uint64)[:, None]
        self._entries = np.sort(rows[:, 1:].astype(np.uint64) << 32 | numbers, axis=None)

    def sequences_for(self, key: int) -> list[int]:
        bounds = (
            self._entries.dtype.type(key << 32),
            self._entries.dtype.type(key << 32 | 2**32 - 1),
        )
        first, end = self._entries.searchsorted(bounds)
        found: list[int] = self._sequences[self._entries[first:end] & 2**32 - 1].tolist()
        return found

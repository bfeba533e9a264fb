"""The stored form of a blob's record, which names its owner and its chunks. This module is pure."""

import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple, Self

from volery.errors import VoleryError
from volery.messages.store_queries import BlobOwner
from volery.wire import Message, decode
from volery_services.store.catalogue import FIRST_OBJECT

Reference = tuple[str, int, int]
"""A chunk's digest, size and place."""

_PLAIN_FORMAT, _FORMAT = 1, 2
_REFERENCE = struct.Struct("<32sIQ")
_REFERENCES_PER_MESSAGE = 11_000


class _Head(Message):
    format: int
    claim: BlobOwner
    """The blob's owner. The field's name is stored."""
    at: float
    is_small: bool
    list_chunks: int = 0
    continued: tuple[int, ...] = ()


class BlobRecord(NamedTuple):
    """A blob as stored: a line of JSON, then a small blob's data or else references to chunks."""

    owner: BlobOwner
    at: float
    chunks: list[Reference]
    data: bytes = b""
    list_chunks: int = 0
    """So many of the first chunks hold the list of the others."""
    continued: tuple[int, ...] = ()
    """The sequences in the chunk stream of the references that do not fit in one message."""

    def encode(self) -> bytes:
        """Return the record's own message. `continuations` has the rest."""
        is_plain = not self.list_chunks and all(place < FIRST_OBJECT for *_, place in self.chunks)
        head = _Head(
            format=_PLAIN_FORMAT if is_plain else _FORMAT,
            claim=self.owner,
            at=self.at,
            is_small=not self.chunks,
            list_chunks=self.list_chunks,
            continued=self.continued,
        )
        line = head.model_dump_json(exclude_defaults=True).encode()
        return b"".join((line, b"\n", self.data, _packed(self.chunks[:_REFERENCES_PER_MESSAGE])))

    def continuations(self) -> list[bytes]:
        starts = range(_REFERENCES_PER_MESSAGE, len(self.chunks), _REFERENCES_PER_MESSAGE)
        return [_packed(self.chunks[at : at + _REFERENCES_PER_MESSAGE]) for at in starts]

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        """Read a record's own message. If it is `continued`, pass the rest to `extend`."""
        line, _, body = stored.partition(b"\n")
        if not _PLAIN_FORMAT <= (head := decode(_Head, line)).format <= _FORMAT:
            message = f"the store has files of format {head.format}, from a later release of Volery"
            raise VoleryError("damaged", message)
        owner = head.claim
        owner = owner._replace(user=sys.intern(owner.user), job_token=sys.intern(owner.job_token))
        if head.is_small:
            return cls(owner, head.at, [], body)
        record = cls(owner, head.at, [], b"", head.list_chunks, head.continued)
        record.extend(body)
        return record

    def extend(self, continuation: bytes) -> None:
        if len(continuation) % _REFERENCE.size:
            raise VoleryError("damaged", f"the record of {self.owner.name} is cut short")
        references = _REFERENCE.iter_unpack(continuation)
        self.chunks.extend((digest.hex(), size, place) for digest, size, place in references)


def _packed(references: Iterable[Reference]) -> bytes:
    return b"".join(_REFERENCE.pack(bytes.fromhex(digest), *rest) for digest, *rest in references)

"""The binary frames in which a request to the store, and its reply, travel a piece at a time.

A frame goes to its verb's usual subject, and starts with a byte that no JSON starts with. Errors
come back unframed, as for any request. Frames are not public.
"""

import struct
from typing import NamedTuple, Self

from volery import limits
from volery.errors import VoleryError

MARK = b"\x01"
ID_BYTES = 12

_REQUEST = struct.Struct(f"<c{ID_BYTES}sIIII")
_REPLY = struct.Struct("<cfIi")

MAX_PIECE_BYTES = limits.MESSAGE_BYTES - _REQUEST.size


class RequestPiece(NamedTuple):
    """Carries some bytes of a request, and asks for some of its reply once the request is whole."""

    id: bytes
    """A random value that all the pieces of one request share."""
    size: int
    """The bytes of the whole request."""
    offset: int
    reply_offset: int
    reply_limit: int
    data: bytes | memoryview

    def encode(self) -> bytes:
        return _REQUEST.pack(MARK, *self[:-1]) + self.data

    @classmethod
    def decode(cls, frame: bytes) -> Self:
        if len(frame) >= _REQUEST.size:
            _, name, size, offset, reply_offset, limit = _REQUEST.unpack_from(frame)
            data = memoryview(frame)[_REQUEST.size :]
            if offset + len(data) <= size <= limits.MESSAGE_BYTES and limit <= MAX_PIECE_BYTES:
                return cls(name, size, offset, reply_offset, limit, data)
        raise VoleryError("invalid", "the message is neither JSON nor a piece of a request")


class ReplyPiece(NamedTuple):
    held_s: float
    """The time that the store took over the piece. The rest of the round trip is the link's."""
    received: int
    """How many bytes from the start of the request the store has."""
    size: int = -1
    """The bytes of the whole reply, or -1 while the request is not whole."""
    data: bytes | memoryview = b""

    def encode(self) -> bytes:
        return _REPLY.pack(MARK, *self[:-1]) + self.data

    @classmethod
    def decode(cls, frame: bytes) -> Self:
        if len(frame) < _REPLY.size or not frame.startswith(MARK):
            raise VoleryError("invalid", "the store's answer is not a piece of a reply")
        _, held_s, received, size = _REPLY.unpack_from(frame)
        return cls(held_s, received, size, memoryview(frame)[_REPLY.size :])

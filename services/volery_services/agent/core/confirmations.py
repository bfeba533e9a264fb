"""Encodes a node's question to a member of the committee, and the member's confirmation.

Both are signed and have one size, so a forged sender address amplifies nothing.
"""

import hashlib
import hmac
import struct
from typing import NamedTuple, Self

_BODY = struct.Struct("!2s?8s8sQd")
_MAGIC = b"VC"
_SIGNATURE_BYTES = 16

SIZE = _BODY.size + _SIGNATURE_BYTES


class Packet(NamedTuple):
    is_confirmation: bool
    asker: bytes
    run: bytes
    """The asking agent's random id, so that no confirmation can be replayed to its successor."""
    number: int
    away_s: float = 0
    """In a confirmation, for how long the head cannot have known the member to be quiet."""

    @classmethod
    def peek(cls, data: bytes) -> Self | None:
        """Parse a datagram without checking its signature, which is left to `is_signed`."""
        if len(data) != SIZE or not data.startswith(_MAGIC):
            return None
        return cls(*_BODY.unpack_from(data)[1:])

    def signed(self, key: str) -> bytes:
        body = _BODY.pack(_MAGIC, *self)
        signature = hashlib.blake2s(body, key=bytes.fromhex(key), digest_size=_SIGNATURE_BYTES)
        return body + signature.digest()

    def is_signed(self, data: bytes, key: str) -> bool:
        return hmac.compare_digest(data, self.signed(key))

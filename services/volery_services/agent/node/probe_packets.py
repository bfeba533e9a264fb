"""Encodes the UDP probe and its answer, which have equal sizes and are signed."""

import hashlib
import hmac
import struct
from typing import NamedTuple

_BODY = struct.Struct("!2s?QQ")
_MAGIC = b"V1"
_SIGNATURE_BYTES = 16

SIZE = _BODY.size + _SIGNATURE_BYTES


class Packet(NamedTuple):
    is_answer: bool
    nonce: int
    held_ns: int = 0
    """How long the probe waited on the answering host, to be subtracted from the round trip."""

    def signed(self, key: bytes, probed_host: str) -> bytes:
        body = _BODY.pack(_MAGIC, *self)
        return body + _signature(key, body, probed_host)


def peek(data: bytes) -> Packet | None:
    """Parse a datagram without checking its signature, which is left to `is_genuine`."""
    if len(data) != SIZE or not data.startswith(_MAGIC):
        return None
    return Packet(*_BODY.unpack_from(data)[1:])


def is_genuine(data: bytes, key: bytes, probed_host: str) -> bool:
    """Check the signature. It covers the host name, so a reused address cannot impersonate it."""
    body, signature = data[: _BODY.size], data[_BODY.size :]
    return hmac.compare_digest(signature, _signature(key, body, probed_host))


def _signature(key: bytes, body: bytes, host: str) -> bytes:
    return hashlib.blake2s(body + host.encode(), key=key, digest_size=_SIGNATURE_BYTES).digest()

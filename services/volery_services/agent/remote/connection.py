"""A framed TCP connection between two ranks that authenticate with their attempt's secret."""

import hmac
import json
import os
import socket
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

_HEADER = struct.Struct("!BI")
_LARGEST_FRAME_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_NONCE_BYTES = 16
_HANDSHAKE_S = 10.0


class GangFile(NamedTuple):
    """The addresses and the secret from the gang file that the agent wrote for this rank."""

    address: str
    port: int
    ports: dict[str, int]
    """For each address, the port of the lowest rank there."""
    secret: str
    timeout_s: float

    @classmethod
    def read(cls, gang_file: str) -> Self:
        gang = json.loads(Path(gang_file).read_bytes())
        places = [(address, port) for _node, _host, address, port in gang["peers"]]
        address, port = places[gang["rank"]]
        return cls(address, port, dict(reversed(places)), gang["secret"], gang["grace_s"])


class FrameType(IntEnum):
    STDIN = 0
    STDOUT = 1
    STDERR = 2
    COMMAND = 3
    EXIT = 4


class PeerConnection:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def authenticate(self, secret: str, *, as_server: bool) -> None:
        """Authenticate both ways without sending the secret. Raise `OSError` if the peer fails."""

        def proof(is_server: bool, nonces: bytes) -> bytes:
            return hmac.digest(secret.encode(), bytes([is_server]) + nonces, "sha256")

        self._connection.settimeout(_HANDSHAKE_S)
        self._connection.sendall(ours := os.urandom(_NONCE_BYTES))
        theirs = self._read(_NONCE_BYTES)
        self._connection.sendall(proof(as_server, theirs + ours))
        expected = proof(not as_server, ours + theirs)
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise PermissionError("it is not a rank of this attempt")
        self._connection.settimeout(None)

    def send(self, frame_type: FrameType, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(_HEADER.pack(frame_type, len(data)) + data)

    def forward(self, descriptor: int, frame_type: FrameType) -> None:
        """Send what the descriptor yields, then an empty frame. Stop if either side breaks."""
        try:
            while data := os.read(descriptor, _READ_BYTES):
                self.send(frame_type, data)
            self.send(frame_type, b"")
        except OSError:
            return

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield the type and data of each frame. Raise `OSError` when the peer has gone."""
        while True:
            frame_type, size = _HEADER.unpack(self._read(_HEADER.size))
            if size > _LARGEST_FRAME_BYTES:
                raise ConnectionError("it sent too much at once")
            yield frame_type, self._read(size)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data))):
                raise ConnectionError("it closed the connection")
            data += more
        return data

"""A connection between two ranks that have each shown that they know the attempt's secret."""

import hmac
import os
import socket
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum

_HEADER = struct.Struct("!BI")
_LARGEST_FRAME_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_NONCE_BYTES = 16
_GREETING_S = 10.0


class Channel(IntEnum):
    STDIN = 0
    STDOUT = 1
    STDERR = 2
    COMMAND = 3
    EXIT = 4


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def greet(self, secret: str, *, as_server: bool) -> None:
        """Raises `OSError` for a stranger. The secret itself is never sent."""

        def proof(is_server: bool, nonces: bytes) -> bytes:
            return hmac.digest(secret.encode(), bytes([is_server]) + nonces, "sha256")

        self._connection.settimeout(_GREETING_S)
        self._connection.sendall(ours := os.urandom(_NONCE_BYTES))
        theirs = self._read(_NONCE_BYTES)
        self._connection.sendall(proof(as_server, theirs + ours))
        expected = proof(not as_server, ours + theirs)
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise PermissionError("it is not a rank of this attempt")
        self._connection.settimeout(None)

    def send(self, channel: Channel, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(_HEADER.pack(channel, len(data)) + data)

    def forward(self, descriptor: int, channel: Channel) -> None:
        """Send all that can be read, and then an empty frame. Stop if either side breaks."""
        try:
            while data := os.read(descriptor, _READ_BYTES):
                self.send(channel, data)
            self.send(channel, b"")
        except OSError:
            return

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Raises `OSError` when the other side has gone."""
        while True:
            channel, size = _HEADER.unpack(self._read(_HEADER.size))
            if size > _LARGEST_FRAME_BYTES:
                raise ConnectionError("it sent too much at once")
            yield channel, self._read(size)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data))):
                raise ConnectionError("it closed the connection")
            data += more
        return data

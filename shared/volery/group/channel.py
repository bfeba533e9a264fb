"""Reads and writes the non-blocking TCP connection to one other rank."""

import select
import socket

from volery.group.steps import Step

_SMALL_BYTES = 8192  # Smaller reads and writes are buffered, to save system calls.


class ConnectionLost(Exception):
    """The connection to rank `peer` failed or was closed."""

    def __init__(self, peer: int, cause: str) -> None:
        self.peer, self.cause = peer, cause


class PeerChannel:
    """A connection that one step may read while another writes. Large buffers are not copied."""

    def __init__(self, peer: int, connection: socket.socket) -> None:
        self.peer = peer
        self.socket = connection
        self._unsent = bytearray()
        self._read_ahead = memoryview(b"")

    def write(self, data: bytes | memoryview) -> Step[None]:
        """Send `data`, or if it is small, buffer it until `flush`."""
        if len(self._unsent) + len(data) < _SMALL_BYTES:
            self._unsent += data
        else:
            yield from self.send(data)

    def send(self, data: bytes | memoryview) -> Step[None]:
        yield from self.flush()
        yield from self._send(memoryview(data))

    def flush(self) -> Step[None]:
        if self._unsent:
            unsent, self._unsent = self._unsent, bytearray()
            yield from self._send(memoryview(unsent))

    def read(self, size: int) -> Step[bytes]:
        data = bytearray(size)
        yield from self.fill(memoryview(data))
        return bytes(data)

    def fill(self, view: memoryview) -> Step[None]:
        while view:
            if self._read_ahead:
                count = min(len(view), len(self._read_ahead))
                view[:count], self._read_ahead = self._read_ahead[:count], self._read_ahead[count:]
                view = view[count:]
            elif len(view) < _SMALL_BYTES:
                ahead = memoryview(bytearray(_SMALL_BYTES))
                self._read_ahead = ahead[: (yield from self._receive(ahead))]
            else:
                view = view[(yield from self._receive(view)) :]

    def _send(self, view: memoryview) -> Step[None]:
        while view:
            try:
                view = view[self.socket.send(view, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                pass
            except OSError as error:
                raise ConnectionLost(self.peer, error.strerror or str(error)) from None
            if view:
                yield self.socket.fileno(), select.POLLOUT

    def _receive(self, view: memoryview) -> Step[int]:
        while True:
            try:
                if count := self.socket.recv_into(view):
                    return count
                raise ConnectionLost(self.peer, "it was closed")
            except BlockingIOError:
                pass
            except OSError as error:
                raise ConnectionLost(self.peer, error.strerror or str(error)) from None
            yield self.socket.fileno(), select.POLLIN

"""Opens authenticated connections between the ranks of one attempt.

The listener sends a nonce. The caller answers with its rank, the connection's purpose, its own
nonce, and a proof that it knows the attempt's secret. The listener sends its own proof, or
disconnects.
"""

import contextlib
import enum
import errno
import hmac
import math
import secrets
import select
import socket
import struct
from collections.abc import Iterable
from typing import Any

from volery.errors import VoleryError
from volery.group.steps import Step
from volery.messages.protocol import Gang, Peer

_FORMAT = b"volery.group 1"
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_HELLO = struct.Struct(f"!IB{_NONCE_BYTES}s")
_MAX_UNKNOWN_CALLERS = 64
_KEEPALIVES, _MAX_KEEPALIVE_S = 8, 32767


class Purpose(enum.IntEnum):
    DATA = 0
    WATCH = 1


Caller = tuple[int, Purpose]


class Connector:
    """Listens on this rank's port, and runs the handshake as either the caller or the listener."""

    def __init__(self, gang: Gang, silence_limit_s: float) -> None:
        self._gang = gang
        self._keepalive_s = min(math.ceil(silence_limit_s / _KEEPALIVES), _MAX_KEEPALIVE_S)
        me = gang.peers[gang.rank]
        family, address = _resolve(me)
        try:
            self._listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            message = f"cannot listen on {me.address}, port {me.port}: {error.strerror}"
            raise VoleryError("unavailable", message) from None
        self._listener.setblocking(False)
        self._handshakes: dict[socket.socket, bytes] = {}
        """For each unauthenticated connection, our nonce followed by the bytes received so far."""
        self._events = select.epoll()
        self._events.register(self._listener, select.EPOLLIN)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # Else a forked child keeps the port open.
        for connection in [self._listener, *self._handshakes]:
            connection.close()
        self._events.close()

    def dial(self, rank: int, purpose: Purpose) -> Step[socket.socket]:
        """Connect to `rank`, retrying until it accepts us, since it may not be listening yet."""
        family, address = _resolve(self._gang.peers[rank])
        while True:
            with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
                connection = cleanup.enter_context(socket.socket(family))
                self._set_options(connection)
                yield from _connect(connection, address)
                if (yield from self._authenticate(connection, rank, purpose)):
                    cleanup.pop_all()
                    return connection
            yield None

    def accept(self, expected: Iterable[Caller]) -> Step[tuple[Caller, socket.socket]]:
        """Accept the next of the `expected` callers. Handshakes overlap, so none delays another."""
        awaited = set(expected)
        while True:
            yield self._events.fileno(), select.POLLIN
            callers = {connection.fileno(): connection for connection in self._handshakes}
            for descriptor, _ in self._events.poll(0):
                connection = callers.get(descriptor)
                if connection and (caller := self._read_answer(connection, awaited)):
                    return caller, connection
            self._challenge(room=len(awaited) + _MAX_UNKNOWN_CALLERS)

    def _authenticate(self, connection: socket.socket, rank: int, purpose: Purpose) -> Step[bool]:
        nonce = yield from _read(connection, _NONCE_BYTES)
        hello = _HELLO.pack(self._gang.rank, purpose, secrets.token_bytes(_NONCE_BYTES))
        connection.sendall(hello + self._proof(b"caller", rank, nonce + hello), socket.MSG_NOSIGNAL)
        proof = yield from _read(connection, _PROOF_BYTES)
        return hmac.compare_digest(proof, self._proof(b"listener", rank, nonce + hello))

    def _challenge(self, room: int) -> None:
        """Accept a connection and send a nonce. With no `room`, drop the oldest, which redials."""
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if len(self._handshakes) >= room:
            self._release(next(iter(self._handshakes))).close()
        self._set_options(connection)
        self._handshakes[connection] = nonce = secrets.token_bytes(_NONCE_BYTES)
        self._events.register(connection, select.EPOLLIN)
        with contextlib.suppress(OSError):  # `_read_answer` will get the same error.
            connection.send(nonce, socket.MSG_NOSIGNAL)

    def _read_answer(self, connection: socket.socket, awaited: set[Caller]) -> Caller | None:
        """Read more of a caller's answer. Return the caller if authenticated and expected."""
        missing = _NONCE_BYTES + _HELLO.size + _PROOF_BYTES - len(self._handshakes[connection])
        with contextlib.suppress(OSError):
            self._handshakes[connection] += (answer := connection.recv(missing))
            if 0 < len(answer) < missing:
                return None
            if answer and (caller := self._verify(connection)) in awaited:
                transcript = self._handshakes[connection][:-_PROOF_BYTES]
                proof = self._proof(b"listener", self._gang.rank, transcript)
                connection.sendall(proof, socket.MSG_NOSIGNAL)
                self._release(connection)
                return caller
        self._release(connection).close()
        return None

    def _verify(self, connection: socket.socket) -> Caller | None:
        received = self._handshakes[connection]
        transcript, proof = received[:-_PROOF_BYTES], received[-_PROOF_BYTES:]
        if not hmac.compare_digest(proof, self._proof(b"caller", self._gang.rank, transcript)):
            return None
        rank, purpose, _ = _HELLO.unpack(transcript[_NONCE_BYTES:])
        return rank, Purpose(purpose)

    def _release(self, connection: socket.socket) -> socket.socket:
        self._events.unregister(connection)
        del self._handshakes[connection]
        return connection

    def _proof(self, role: bytes, listener: int, transcript: bytes) -> bytes:
        text = b"%s %s %d %s" % (_FORMAT, role, listener, transcript)
        return hmac.digest(self._gang.secret.encode(), text, "sha256")

    def _set_options(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Watchers monitor only the backbone. Keepalives detect a lasting cut on any other path.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, self._keepalive_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, self._keepalive_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVES + 1)


def _resolve(peer: Peer) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(peer.address, peer.port, type=socket.SOCK_STREAM)
    except OSError as error:
        message = f"cannot find {peer.address}, the address of node {peer.node}: {error.strerror}"
        raise VoleryError("unavailable", message) from None
    family, _, _, _, address = found[0]
    return family, address


def _connect(connection: socket.socket, address: Any) -> Step[None]:
    if connection.connect_ex(address) == errno.EINPROGRESS:
        yield connection.fileno(), select.POLLOUT
    # `getpeername` raises if the connection failed. The two addresses are equal if TCP connected
    # the socket to itself, which can happen when it dials an unused port on its own host.
    if connection.getpeername() == connection.getsockname():
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionRefusedError


def _read(connection: socket.socket, size: int) -> Step[bytes]:
    """Read exactly `size` bytes, with no read-ahead, since other code takes the socket over."""
    data = b""
    while len(data) < size:
        yield connection.fileno(), select.POLLIN
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data

"""Connects the ranks of one attempt, and nobody else.

The listener sends a nonce. The caller answers with who it is, a nonce of its own and a proof that
it knows the attempt's secret. The listener returns its own proof, or hangs up.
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
_CLAIM = struct.Struct(f"!IB{_NONCE_BYTES}s")
_MOST_STRANGERS = 64
_KEEPALIVES, _LONGEST_KEEPALIVE_S = 8, 32767


class Purpose(enum.IntEnum):
    DATA = 0
    WATCH = 1


Caller = tuple[int, Purpose]


class Door:
    def __init__(self, gang: Gang, patience_s: float) -> None:
        self._gang = gang
        self._keepalive_s = min(math.ceil(patience_s / _KEEPALIVES), _LONGEST_KEEPALIVE_S)
        me = gang.peers[gang.rank]
        family, where = _resolve(me)
        try:
            self._listener = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            message = f"cannot listen on {me.address}, port {me.port}: {error.strerror}"
            raise VoleryError("unavailable", message) from None
        self._listener.setblocking(False)
        self._unproven: dict[socket.socket, bytes] = {}
        """Each caller's nonce, and then as much as it has answered."""
        self._events = select.epoll()
        self._events.register(self._listener, select.EPOLLIN)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # Or a forked child would go on holding the port.
        for connection in [self._listener, *self._unproven]:
            connection.close()
        self._events.close()

    def dial(self, rank: int, purpose: Purpose) -> Step[socket.socket]:
        """Keep trying until `rank` lets us in. It may not have started to listen yet."""
        family, where = _resolve(self._gang.peers[rank])
        while True:
            with contextlib.ExitStack() as unless_admitted, contextlib.suppress(OSError):
                connection = unless_admitted.enter_context(socket.socket(family))
                self._tune(connection)
                yield from _connect(connection, where)
                if (yield from self._introduce(connection, rank, purpose)):
                    unless_admitted.pop_all()
                    return connection
            yield None

    def admit(self, expected: Iterable[Caller]) -> Step[tuple[Caller, socket.socket]]:
        """The next of these to call. Callers are served together, so none holds up another."""
        awaited = set(expected)
        while True:
            yield self._events.fileno(), select.POLLIN
            callers = {connection.fileno(): connection for connection in self._unproven}
            for descriptor, _ in self._events.poll(0):
                connection = callers.get(descriptor)
                if connection and (caller := self._hear(connection, awaited)):
                    return caller, connection
            self._challenge(room=len(awaited) + _MOST_STRANGERS)

    def _introduce(self, connection: socket.socket, rank: int, purpose: Purpose) -> Step[bool]:
        nonce = yield from _read(connection, _NONCE_BYTES)
        claim = _CLAIM.pack(self._gang.rank, purpose, secrets.token_bytes(_NONCE_BYTES))
        connection.sendall(claim + self._proof(b"caller", rank, nonce + claim), socket.MSG_NOSIGNAL)
        proof = yield from _read(connection, _PROOF_BYTES)
        return hmac.compare_digest(proof, self._proof(b"listener", rank, nonce + claim))

    def _challenge(self, room: int) -> None:
        """Take a new caller, in place of the oldest if need be. A dropped rank dials again."""
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if len(self._unproven) >= room:
            self._release(next(iter(self._unproven))).close()
        self._tune(connection)
        self._unproven[connection] = nonce = secrets.token_bytes(_NONCE_BYTES)
        self._events.register(connection, select.EPOLLIN)
        with contextlib.suppress(OSError):  # `_hear` will meet the same error.
            connection.send(nonce, socket.MSG_NOSIGNAL)

    def _hear(self, connection: socket.socket, awaited: set[Caller]) -> Caller | None:
        missing = _NONCE_BYTES + _CLAIM.size + _PROOF_BYTES - len(self._unproven[connection])
        with contextlib.suppress(OSError):
            self._unproven[connection] += (answer := connection.recv(missing))
            if 0 < len(answer) < missing:
                return None
            if answer and (caller := self._verify(connection)) in awaited:
                said = self._unproven[connection][:-_PROOF_BYTES]
                proof = self._proof(b"listener", self._gang.rank, said)
                connection.sendall(proof, socket.MSG_NOSIGNAL)
                self._release(connection)
                return caller
        self._release(connection).close()
        return None

    def _verify(self, connection: socket.socket) -> Caller | None:
        heard = self._unproven[connection]
        said, proof = heard[:-_PROOF_BYTES], heard[-_PROOF_BYTES:]
        if not hmac.compare_digest(proof, self._proof(b"caller", self._gang.rank, said)):
            return None
        rank, purpose, _ = _CLAIM.unpack(said[_NONCE_BYTES:])
        return rank, Purpose(purpose)

    def _release(self, connection: socket.socket) -> socket.socket:
        self._events.unregister(connection)
        del self._unproven[connection]
        return connection

    def _proof(self, role: bytes, listener: int, said: bytes) -> bytes:
        text = b"%s %s %d %s" % (_FORMAT, role, listener, said)
        return hmac.digest(self._gang.secret.encode(), text, "sha256")

    def _tune(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The watchers see only their own paths. This ends a wait on another that is cut for good.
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
    family, _, _, _, where = found[0]
    return family, where


def _connect(connection: socket.socket, where: Any) -> Step[None]:
    if connection.connect_ex(where) == errno.EINPROGRESS:
        yield connection.fileno(), select.POLLOUT
    # `getpeername` raises if the connection failed. And TCP lets a socket that dials a free port
    # of its own host be given that very port, and so answer itself.
    if connection.getpeername() == connection.getsockname():
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionRefusedError


def _read(connection: socket.socket, size: int) -> Step[bytes]:
    """Not a byte more, since the connection changes hands afterwards."""
    data = b""
    while len(data) < size:
        yield connection.fileno(), select.POLLIN
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data

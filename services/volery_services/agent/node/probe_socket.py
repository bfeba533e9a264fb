"""The node's UDP socket, for probes and the committee. It gives the kernel's arrival times."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from volery.errors import VoleryError

_SO_TIMESTAMPNS = 35  # Python's socket module lacks the name.
_TIMESPEC = struct.Struct("@ll")
_LONGEST_BYTES = 64
_BUFFER_BYTES = 4 << 20  # In an outage, every busy node asks a member once a heartbeat.
_READS_PER_TURN = 64
"""This limit keeps a flood of datagrams from delaying the agent's heartbeats."""


class Datagram(NamedTuple):
    data: bytes
    sender: Any
    arrived_ns: int
    """The arrival time, on the clock of `time.time_ns`."""


class ProbeSocket:
    def __init__(self, address: str, port: int) -> None:
        try:
            self._socket = _bound(address, port)
        except (OSError, OverflowError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"cannot listen for probes on {address}, UDP port {port}: {cause}"
            raise VoleryError("conflict", message) from None
        self.address, self.port = self._socket.getsockname()[:2]
        self._handlers: list[Callable[[Datagram], None]] = []
        asyncio.get_running_loop().add_reader(self._socket, self._on_readable)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()

    @contextlib.contextmanager
    def receiving(self, handle: Callable[[Datagram], None]) -> Iterator[None]:
        """Pass every datagram to `handle`, which must ignore those that are not its own."""
        self._handlers.append(handle)
        try:
            yield
        finally:
            self._handlers.remove(handle)

    def send(self, data: bytes, to: Any) -> None:
        # A firewall, a missing route or a full buffer just counts as a lost probe.
        with contextlib.suppress(OSError):
            self._socket.sendto(data, to)

    def _on_readable(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                data, stamps, _flags, sender = self._socket.recvmsg(_LONGEST_BYTES, 64)
            except OSError:
                return
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            for handle in self._handlers:
                handle(Datagram(data, sender, seconds * 10**9 + nanoseconds))


def _bound(address: str, port: int) -> socket.socket:
    family, kind, _, _, where = socket.getaddrinfo(address, None, type=socket.SOCK_DGRAM)[0]
    with contextlib.ExitStack() as on_failure:
        udp = on_failure.enter_context(socket.socket(family, kind))
        udp.setblocking(False)
        udp.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        udp.bind((where[0], port, *where[2:]))
        on_failure.pop_all()
    return udp

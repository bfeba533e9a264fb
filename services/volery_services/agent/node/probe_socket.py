"""A UDP socket that returns the kernel's arrival time with each datagram."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from volery.errors import VoleryError
from volery_services.agent.node import probe_packets

_SO_TIMESTAMPNS = 35  # Python's socket module lacks the name.
_TIMESPEC = struct.Struct("@ll")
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

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, data: bytes, to: Any) -> None:
        # A firewall, a missing route or a full buffer just counts as a lost probe.
        with contextlib.suppress(OSError):
            self._socket.sendto(data, to)

    def receive(self) -> Iterator[Datagram]:
        for _ in range(_READS_PER_TURN):
            try:
                data, stamps, _flags, sender = self._socket.recvmsg(probe_packets.SIZE + 1, 64)
            except OSError:
                return
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            yield Datagram(data, sender, seconds * 10**9 + nanoseconds)


def _bound(address: str, port: int) -> socket.socket:
    family, kind, _, _, where = socket.getaddrinfo(address, None, type=socket.SOCK_DGRAM)[0]
    with contextlib.ExitStack() as on_failure:
        udp = on_failure.enter_context(socket.socket(family, kind))
        udp.setblocking(False)
        udp.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        udp.bind((where[0], port, *where[2:]))
        on_failure.pop_all()
    return udp

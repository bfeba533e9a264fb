"""Finds TCP ports that will still be free when a task comes to listen on them.

They are outside the kernel's ephemeral range. Each is reserved by binding an abstract Unix socket,
which all agents in the same network namespace see, and which disappears with its agent.
"""

import contextlib
import errno
import functools
import itertools
import random
import socket
from collections.abc import Iterator
from pathlib import Path

_EPHEMERAL = Path("/proc/sys/net/ipv4/ip_local_port_range")
_HIGHEST_FIRST = range(65_535, 1_023, -1)
_CANDIDATES = 4_096


class PortReservations(contextlib.ExitStack):
    """Reserves ports, so that no other rank gets them until this is closed."""

    def pick(self, address: str) -> int:
        """Reserve and return a free port for a server that will be reached at `address`."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        for port in itertools.islice(_in_rotation(), _CANDIDATES):
            if _is_free(port, family) and self.hold(port):
                return port
        raise OSError(errno.EADDRINUSE, "no port is free")

    def hold(self, port: int) -> bool:
        """Reserve this port, even if it is in use. Return False if it is already reserved."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as trial:
            trial.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0volery-port-{port}")
            self.push(trial.pop_all())
            return True
        return False


def candidates(ephemeral: range) -> list[int]:
    """Return the highest ports, using ephemeral ones only if there are too few others."""
    return sorted(_HIGHEST_FIRST, key=ephemeral.__contains__)[:_CANDIDATES]


@functools.cache
def _in_rotation() -> Iterator[int]:
    """Cycle through the ports in random order, so that reuse and clashes are rare."""
    first, last = map(int, _EPHEMERAL.read_text().split())
    ports = candidates(range(first, last + 1))
    return itertools.cycle(random.sample(ports, len(ports)))


def _is_free(port: int, family: socket.AddressFamily) -> bool:
    with socket.socket(family) as trial:
        try:
            trial.bind(("", port))
        except OSError:
            return False
    return True

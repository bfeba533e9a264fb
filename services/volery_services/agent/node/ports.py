"""Finds TCP ports that will still be free when a task comes to listen on them.

They lie outside the range from which the kernel gives ports to outgoing connections. Each is
claimed by an abstract Unix socket, which all agents on the same network stack see, and which
goes when its agent does.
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


class Claims(contextlib.ExitStack):
    """Ports that are handed to nobody else until this is closed."""

    def pick(self, address: str) -> int:
        """A free port for a server that is to be reached at `address`."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        for port in itertools.islice(_in_rotation(), _CANDIDATES):
            if _is_free(port, family) and self.hold(port):
                return port
        raise OSError(errno.EADDRINUSE, "no port is free")

    def hold(self, port: int) -> bool:
        """Claim a port that may be in use already. False if it has been claimed before."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as trial:
            trial.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0volery-port-{port}")
            self.push(trial.pop_all())
            return True
        return False


def candidates(ephemeral: range) -> list[int]:
    """The highest ports, with those that the kernel may give away as a last resort."""
    return sorted(_HIGHEST_FIRST, key=ephemeral.__contains__)[:_CANDIDATES]


@functools.cache
def _in_rotation() -> Iterator[int]:
    """So that a port rests between two tasks, and agents on one machine seldom try the same."""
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

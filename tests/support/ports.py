import random
import socket

_BLOCK = 8
_BELOW_EPHEMERAL = range(12_000, 30_000, _BLOCK)


def claim_ports():
    """The first of some free ports in a row, and a socket that keeps other tests off them."""
    for first in random.sample(_BELOW_EPHEMERAL, 100):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0volery-test-ports-{first}")
            for port in range(first, first + _BLOCK):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            return first, claim
    raise RuntimeError("no free ports")

"""Groups on loopback with no cluster behind them, their ranks being threads or processes."""

import concurrent.futures
import contextlib
import secrets
import socket

from volery.group.joining import connect
from volery.protocol import Gang, Link, Peer

RACKS = [Link("a1", "a2", 30), Link("a2", "b1", 10_000), Link("b1", "b2", 40)]


@contextlib.contextmanager
def describe(hosts, links=(), grace_s=60):
    """A `Gang` for each rank, given their hosts or just their number."""
    hosts = ["here"] * hosts if isinstance(hosts, int) else hosts
    links = [link for link in links if {link.a, link.b} <= set(hosts)]
    with contextlib.ExitStack() as stack:
        peers = []
        for rank, host in enumerate(hosts):
            # Bound but not listening, this keeps the port from everyone but the rank.
            claim = stack.enter_context(socket.socket())
            claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            claim.bind(("127.0.0.1", 0))
            peers.append(Peer(f"n{rank}", host, *claim.getsockname()))
        shared = {"peers": peers, "secret": secrets.token_hex(), "links": links, "grace_s": grace_s}
        yield [Gang(rank=rank, **shared) for rank in range(len(peers))]


class Threads:
    """A joined group, with a thread for each rank."""

    def __init__(self, hosts, links=(), grace_s=60):
        with describe(hosts, links, grace_s) as gangs:
            self._pool = concurrent.futures.ThreadPoolExecutor(len(gangs))
            self.groups = list(self._pool.map(connect, gangs))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        list(self._pool.map(lambda group: group.close(), self.groups))
        self._pool.shutdown()

    def start(self, rank, action):
        return self._pool.submit(action, self.groups[rank])

    def run(self, action):
        """What `action` returns on each rank."""
        return list(self._pool.map(action, self.groups))

    def fail(self, action, ranks=None):
        """What `action` raises on each of these ranks, or on all."""
        calls = [self.start(rank, action) for rank in ranks or range(len(self.groups))]
        errors = [call.exception(timeout=60) for call in calls]
        assert None not in errors, errors
        return errors

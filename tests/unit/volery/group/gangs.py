"""Builds groups on loopback without a cluster. Their ranks are threads or processes."""

import concurrent.futures
import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys

from volery.group import Group
from volery.group.mesh import Mesh
from volery.messages.protocol import Gang, HostPair, Peer

RACKS = [HostPair("a1", "a2", 30), HostPair("a2", "b2", 10_000), HostPair("b1", "b2", 40)]

_JOIN = """
import os, signal, sys
from volery.group import Group
from volery.group.mesh import Mesh
from volery.messages.protocol import Gang
group = Group(Mesh(Gang.model_validate_json(sys.argv[1])), timeout_s=120)
"""


@contextlib.contextmanager
def describe(hosts, links=(), grace_s=60):
    """Yield a `Gang` for each rank, given the ranks' hosts or just their number."""
    hosts = ["here"] * hosts if isinstance(hosts, int) else hosts
    links = [link for link in links if {link.a, link.b} <= set(hosts)]
    with contextlib.ExitStack() as stack:
        peers = []
        for rank, host in enumerate(hosts):
            # A socket that is bound but not listening reserves the port for the rank.
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            peers.append(Peer(f"n{rank}", host, *reservation.getsockname()))
        shared = {"peers": peers, "secret": secrets.token_hex(), "links": links, "grace_s": grace_s}
        yield [Gang(rank=rank, **shared) for rank in range(len(peers))]


def connect(gang, timeout_s=120):
    return Group(Mesh(gang), timeout_s)


class Threads:
    """A joined group with a thread for each rank, except that a rank in `programs` is a process."""

    def __init__(self, hosts, links=(), grace_s=60, programs=None):
        with describe(hosts, links, grace_s) as gangs:
            self.processes = {rank: spawn(gangs[rank], p) for rank, p in (programs or {}).items()}
            here = [gang for gang in gangs if gang.rank not in self.processes]
            self._pool = concurrent.futures.ThreadPoolExecutor(len(gangs))
            self.groups = {group.rank: group for group in self._pool.map(connect, here)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self.run(lambda group: group.close())
        self._pool.shutdown()

    def start(self, action, ranks=None):
        return [self._pool.submit(action, self.groups[rank]) for rank in ranks or self.groups]

    def run(self, action, ranks=None):
        """Run `action` on these ranks, or on all, and return its results."""
        return [call.result() for call in self.start(action, ranks)]

    def fail(self, action, ranks=None):
        """Run `action` on these ranks, or on all, and return the exception that each must raise."""
        return errors_of(self.start(action, ranks))


def errors_of(calls):
    errors = [call.exception(timeout=60) for call in calls]
    assert None not in errors, errors
    return errors


def spawn(gang, program):
    """Run `program` with `group` joined, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-c", _JOIN + program, gang.model_dump_json()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )

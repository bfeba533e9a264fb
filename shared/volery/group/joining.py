"""How a rank finds its group."""

import atexit
import os
import socket
import time

from volery import task
from volery.group.mesh import Mesh
from volery.group.operators import Group
from volery.messages.protocol import Gang, Peer

_DEFERENCE_S = 1


def join(timeout_s: float = 600) -> Group:
    """Connect to the other ranks of this task, waiting up to `timeout_s` for them to do the same.

    Outside a job the group has this process as its only rank.
    """
    if "VOLERY_SOCKET" in os.environ:
        gang = task.gang()
    else:
        here = Peer(socket.gethostname(), socket.gethostname(), address="", port=0)
        gang = Gang(rank=0, peers=[here], secret="", links=[], grace_s=0)
    mesh = Mesh(gang, departed=lambda: task.gang().departed)
    atexit.register(_let_the_cause_exit_first, mesh)
    return Group(mesh, timeout_s)


def _let_the_cause_exit_first(mesh: Mesh) -> None:
    """A job's status names the first rank to fail, which should not be one that was only told."""
    if mesh.failed_by_peer:
        time.sleep(_DEFERENCE_S)

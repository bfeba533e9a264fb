"""Runs one rank of a benchmark. Rank 0 prints the times as JSON.

MPI's environments run this file too, so it imports each library only when asked to use it.
"""

import json
import sys
import time

import numpy as np

ELEMENTS = (64 << 20) // 4
RUNS, SMALL_CALLS = 7, 100


def measure(operations, barrier, slowest, runs=RUNS):
    """Return, by operation, the slowest rank's seconds in each run after a warm-up run."""
    times = {name: [] for name in operations}
    for name, operation in operations.items():
        for _ in range(1 + runs):
            barrier()
            began_at = time.perf_counter()
            operation()
            times[name].append(slowest(time.perf_counter() - began_at))
    return {name: seconds[1:] for name, seconds in times.items()}


def with_mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    big, total = np.ones(ELEMENTS, "f4"), np.zeros(ELEMENTS, "f4")
    part, one, count = np.zeros(ELEMENTS // world.size, "f4"), np.ones(1), np.zeros(1)
    operations = {
        "scatter": lambda: world.Scatter(big if world.rank == 0 else None, part),
        "broadcast": lambda: world.Bcast(big),
        "allreduce": lambda: world.Allreduce(big, total),
        "small": lambda: [world.Allreduce(one, count) for _ in range(SMALL_CALLS)],
    }
    times = measure(operations, world.Barrier, lambda s: world.allreduce(s, MPI.MAX))
    assert (part == 1).all()
    assert (total == world.size).all()
    return world.rank, {"name": MPI.get_vendor()[0], "times": times}


def with_volery():
    import volery.group

    big, one, latest = np.ones(ELEMENTS, "f4"), np.ones(1), {}
    with volery.group.join() as group:
        operations = {
            "scatter": lambda: latest.update(part=group.scatter(big)),
            "broadcast": lambda: latest.update(copy=group.broadcast(big)),
            "allreduce": lambda: latest.update(total=group.allreduce(big)),
            "small": lambda: [group.allreduce(one) for _ in range(SMALL_CALLS)],
        }
        times = measure(operations, group.barrier, lambda s: group.allreduce(s, reduce=max))
    assert latest["part"].sum() * group.size == latest["copy"].sum() == ELEMENTS
    assert (latest["total"] == group.size).all()
    return group.rank, {"times": times}


def across_racks():
    """Time one broadcast alternately on the measured tree and on a tree by rank number."""
    from volery import task
    from volery.group import Group
    from volery.group.mesh import Mesh
    from volery.group.routing import tree_edges
    from volery.messages.protocol import HostPair

    placed, big = task.gang(), np.ones(ELEMENTS, "f4")
    peers = sorted(placed.peers, key=lambda peer: peer.host[::-1])  # a1, b1, a2, b2, ...
    gang = placed.model_copy(
        update={"peers": peers, "rank": peers.index(placed.peers[placed.rank])}
    )
    # Routing keeps links that are each far longer than the last, so these force a binary tree.
    by_number = [
        HostPair(peers[(r - 1) // 2].host, peers[r].host, 9**r) for r in range(1, len(peers))
    ]
    gangs = {"measured": gang, "by rank number": gang.model_copy(update={"links": by_number})}
    times = {name: [] for name in gangs}
    for name in [*gangs] * 3:
        with Group(Mesh(gangs[name]), timeout_s=60) as group:
            times[name] += measure(
                {name: lambda: group.broadcast(big)},
                group.barrier,
                lambda s: group.allreduce(s, reduce=max),
                runs=1,
            )[name]
    trees = {name: tree_edges(peers, each.links) for name, each in gangs.items()}
    return gang.rank, {"peers": peers, "links": gang.links, "trees": trees, "times": times}


if __name__ == "__main__":
    rank, report = {"mpi": with_mpi, "volery": with_volery, "racks": across_racks}[sys.argv[1]]()
    if rank == 0:
        print(json.dumps(report))

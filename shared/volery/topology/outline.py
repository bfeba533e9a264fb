"""Summarises a snapshot for `volery topology`: its tree of clusters, with round trips per level."""

import numpy as np
from numpy.typing import NDArray

from volery.messages.topology import Host
from volery.topology.clustering import HostGroup, hierarchy
from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats, plain
from volery.topology.snapshot import Topology, table_of
from volery.topology.table import DistanceTable
from volery.wire import Message

_PAIRS_LISTED = 100


class Branch(Message):
    """A cluster and the round trips inside it, or a group of `parts` and the trips between them."""

    name: str | None
    hosts: list[str]
    median_us: float | None
    max_us: float | None
    unreachable_pairs: int
    unknown_pairs: int
    parts: list["Branch"]


class Outline(Message):
    version: int
    taken_at: float | None
    hosts: list[Host]
    clusters: dict[str, list[str]]
    tree: Branch
    pairs: dict[str, int]
    """The number of host pairs that are measured, estimated, unreachable and unknown."""
    unreachable: list[tuple[str, str]]
    """Up to 100 of the unreachable pairs."""


def outline(topology: Topology) -> Outline:
    table, clusters = table_of(topology), topology.clusters()
    cluster_of = {host: name for name, hosts in clusters.items() for host in hosts}
    names = [cluster_of.get(host) for host in topology.hosts]

    def branch(group: HostGroup) -> Branch:
        rtts = _pairs_across(table.matrix, group)
        known = rtts[rtts < UNKNOWN]
        return Branch(
            name=names[group.members[0]] if group.members and not group.parts else None,
            hosts=[topology.hosts[host] for host in group.members],
            median_us=plain(np.median(known)) if len(known) else None,
            max_us=plain(known.max()) if len(known) else None,
            unreachable_pairs=int((rtts == UNREACHABLE).sum()),
            unknown_pairs=int((rtts == UNKNOWN).sum()),
            parts=[branch(part) for part in group.parts],
        )

    cut = np.argwhere(np.triu(table.matrix == UNREACHABLE))[:_PAIRS_LISTED].tolist()
    return Outline(
        version=topology.version,
        taken_at=table.measurements.taken_at,
        hosts=[
            host.model_copy(update={"cluster": name})
            for host, name in zip(table.measurements.hosts, names, strict=True)
        ],
        clusters=clusters,
        tree=branch(cluster_tree(topology)),
        pairs=_count_sources(table),
        unreachable=[(topology.hosts[a], topology.hosts[b]) for a, b in cut],
    )


def cluster_tree(topology: Topology) -> HostGroup:
    """Return a tree whose leaves are the natural clusters, grouped by their shortest links."""
    table = table_of(topology)
    leaves = [HostGroup(table.indices(hosts).tolist()) for hosts in topology.clusterize()]
    if len(leaves) < 2:
        return leaves[0] if leaves else HostGroup([])
    to_hosts = np.array([table.matrix[leaf.members].min(axis=0) for leaf in leaves])
    between = np.array([to_hosts[:, leaf.members].min(axis=1) for leaf in leaves])

    def expanded(group: HostGroup) -> HostGroup:
        parts = [expanded(part) for part in group.parts] or [leaves[at] for at in group.members]
        members = sorted(host for part in parts for host in part.members)
        return parts[0] if len(parts) == 1 else HostGroup(members, tuple(parts))

    return expanded(hierarchy(between))


def _pairs_across(matrix: Floats, group: HostGroup) -> Floats:
    """Return the distances between a group's parts, or between its hosts if it has no parts."""
    part_of = np.arange(len(matrix))
    for part in group.parts:
        part_of[part.members] = part.members[0]
    members = np.array(group.members, np.intp)
    across: NDArray[np.bool_] = part_of[members, None] < part_of[members]
    return matrix[np.ix_(members, members)][across]


def _count_sources(table: DistanceTable) -> dict[str, int]:
    matrix, measurements = table.matrix, table.measurements
    unreachable, unknown = (int((matrix == case).sum()) // 2 for case in (UNREACHABLE, UNKNOWN))
    known = len(matrix) * (len(matrix) - 1) // 2 - unreachable - unknown
    measured = known if measurements.taken_at is None else len(measurements.links.working)
    return {
        "measured": measured,
        "estimated": known - measured,
        "unreachable": unreachable,
        "unknown": unknown,
    }

"""Carries cluster names from one snapshot to the next, and says what really changed. Pure."""

import itertools
from collections import Counter
from collections.abc import Iterator

from volery.topology import clustering
from volery.topology.measurements import UNKNOWN, Measurements
from volery.topology.messages import ClusterChanged, ReachChanged
from volery.topology.table import Table

_NAMES_PER_EVENT = 100


def cluster_names(table: Table, previous: Measurements) -> list[str | None]:
    """Each host's cluster. A name goes to the group that has most of its former hosts."""
    former = {host.name: host.cluster for host in previous.hosts}
    before = [former.get(name) for name in table.names]
    groups = clustering.natural(table.matrix, before)
    groups = [group for group in groups if not _is_unmeasured(table, group)]
    overlaps = Counter(
        (number, name)
        for number, group in enumerate(groups)
        for host in group
        if (name := before[host])
    )
    heirs: dict[int, str] = {}
    unclaimed = set(former.values())
    for (number, name), _ in overlaps.most_common():
        if number not in heirs and name in unclaimed:
            heirs[number] = name
            unclaimed.remove(name)
    taken = set(former.values())
    fresh = (name for number in itertools.count(1) if (name := f"c{number}") not in taken)
    names: list[str | None] = [None] * len(before)
    for number, group in enumerate(groups):
        name = heirs.get(number) or next(fresh)
        for host in group:
            names[host] = name
    return names


def cluster_events(previous: Measurements, current: Measurements) -> Iterator[ClusterChanged]:
    before, after = previous.clusters(), current.clusters()
    for name in sorted(before | after):
        were, are = set(before.get(name, ())), set(after.get(name, ()))
        if were != are:
            yield ClusterChanged(
                version=current.version,
                cluster=name,
                size=len(are),
                joined=sorted(are - were)[:_NAMES_PER_EVENT],
                left=sorted(were - are)[:_NAMES_PER_EVENT],
            )


def reach_event(previous: Measurements, current: Measurements) -> ReachChanged | None:
    were, are = _broken_pairs(previous), _broken_pairs(current)
    index = {host.name: number for number, host in enumerate(current.hosts)}
    # A pair that is no longer probed, as when its host is forgotten, has not healed.
    healed = [
        (a, b)
        for a, b in were - are
        if a in index and b in index and current.links.find(index[a], index[b]) is not None
    ]
    if not healed and are <= were:
        return None
    return ReachChanged(
        version=current.version,
        unreachable_pairs=len(are),
        broken=sorted(are - were)[:_NAMES_PER_EVENT],
        healed=sorted(healed)[:_NAMES_PER_EVENT],
    )


def _is_unmeasured(table: Table, group: list[int]) -> bool:
    others = len(table.names) - 1
    return len(group) == 1 and others > 0 and (table.matrix[group[0]] == UNKNOWN).sum() == others


def _broken_pairs(measurements: Measurements) -> set[tuple[str, str]]:
    broken, hosts = measurements.links.broken, measurements.hosts
    ends = zip(broken.a.tolist(), broken.b.tolist(), strict=True)
    return {(hosts[a].name, hosts[b].name) for a, b in ends}

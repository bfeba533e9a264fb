"""Gives clusters stable names, and delays a regrouping until it has lasted. This module is pure."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from volery.topology import clustering
from volery.topology.measurements import UNKNOWN, Measurements
from volery.topology.table import DistanceTable

REGROUP_DELAY_S = 12.0
"""A shorter path shows at once, but a longer one only after the agents' minimum filter has run
through. Until then a host that has moved is close to two racks, and would seem to join them."""


@dataclass(frozen=True)
class PendingChanges:
    regroupings: Mapping[frozenset[str], float] = field(default_factory=dict)
    """For each proposed group of hosts, the time since which it has been seen without a break."""
    newcomers: Mapping[str, float] = field(default_factory=dict)
    """When each new host was first named. Changes to its cluster apply without the delay."""


def name_clusters(
    table: DistanceTable, previous: Measurements, pending: PendingChanges, now: float
) -> tuple[dict[str, str], PendingChanges]:
    """Return the cluster's name for each host with a known distance, and the pending changes."""
    former = {h.name: h.cluster for h in previous.hosts if h.cluster and h.name in table.index}
    groups = _measured_groups(table, former)
    newcomers = {host: at for host, at in pending.newcomers.items() if now - at < REGROUP_DELAY_S}
    newcomers |= {host: now for group in groups for host in group if host not in former}
    forming = {former.get(host) for group in groups if newcomers.keys() & group for host in group}
    sizes = Counter(former.values())

    names, accepted, regroupings = dict[str, str](), [], {}
    for group in groups:
        origins = Counter(former[host] for host in group if host in former)
        unchanged = len(origins) == 1 and origins.total() == sizes[next(iter(origins))]
        if not unchanged and not origins.keys() <= forming:
            hosts = frozenset(group)
            since = regroupings[hosts] = pending.regroupings.get(hosts, now)
            if now - since < REGROUP_DELAY_S:
                names |= {host: former[host] for host in group}
                continue
        accepted.append(group)
    taken = {host.cluster for host in previous.hosts}
    return names | _assign_names(accepted, former, taken), PendingChanges(regroupings, newcomers)


def _measured_groups(table: DistanceTable, former: Mapping[str, str]) -> list[list[str]]:
    others = len(table.names) - 1
    return [
        [table.names[host] for host in group]
        for group in clustering.natural(table.matrix, [former.get(name) for name in table.names])
        if not others or (table.matrix[group[0]] == UNKNOWN).sum() < others
    ]


def _assign_names(
    groups: list[list[str]], former: Mapping[str, str], taken: set[str | None]
) -> dict[str, str]:
    """Name each host's group. An old name goes to the group with most of its former hosts."""
    overlaps = Counter(
        (number, former[host])
        for number, group in enumerate(groups)
        for host in group
        if host in former
    )
    inherited, unclaimed = dict[int, str](), set(former.values())
    for (number, name), _ in overlaps.most_common():
        if number not in inherited and name in unclaimed:
            inherited[number] = name
            unclaimed.remove(name)
    fresh = (name for number in itertools.count(1) if (name := f"c{number}") not in taken)
    names = [inherited.get(number) or next(fresh) for number in range(len(groups))]
    return {host: name for group, name in zip(groups, names, strict=True) for host in group}

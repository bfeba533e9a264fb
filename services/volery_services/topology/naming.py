"""Gives clusters names that last, and holds back a regrouping until it has proved real. Pure."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from volery.topology import clustering
from volery.topology.measurements import UNKNOWN, Measurements
from volery.topology.table import Table

PROBATION_S = 12.0
"""A shorter path shows at once, but a longer one only when the minimum filter has run through.
Until then a host that has moved is close to two racks, and would seem to join them."""


@dataclass(frozen=True)
class Probation:
    regroupings: Mapping[frozenset[str], float] = field(default_factory=dict)
    """Since when each proposed group has been seen without a break."""
    newcomers: Mapping[str, float] = field(default_factory=dict)
    """When each new host was first named. Its cluster is still forming, and need not wait."""


def name_clusters(
    table: Table, previous: Measurements, probation: Probation, now: float
) -> tuple[dict[str, str], Probation]:
    """The cluster of each host that has a known distance."""
    former = {h.name: h.cluster for h in previous.hosts if h.cluster and h.name in table.index}
    groups = _measured_groups(table, former)
    newcomers = {host: at for host, at in probation.newcomers.items() if now - at < PROBATION_S}
    newcomers |= {host: now for group in groups for host in group if host not in former}
    forming = {former.get(host) for group in groups if newcomers.keys() & group for host in group}
    sizes = Counter(former.values())

    names, accepted, regroupings = dict[str, str](), [], {}
    for group in groups:
        origins = Counter(former[host] for host in group if host in former)
        unchanged = len(origins) == 1 and origins.total() == sizes[next(iter(origins))]
        if not unchanged and not origins.keys() <= forming:
            hosts = frozenset(group)
            since = regroupings[hosts] = probation.regroupings.get(hosts, now)
            if now - since < PROBATION_S:
                names |= {host: former[host] for host in group}
                continue
        accepted.append(group)
    taken = {host.cluster for host in previous.hosts}
    return names | _inherit(accepted, former, taken), Probation(regroupings, newcomers)


def _measured_groups(table: Table, former: Mapping[str, str]) -> list[list[str]]:
    others = len(table.names) - 1
    return [
        [table.names[host] for host in group]
        for group in clustering.natural(table.matrix, [former.get(name) for name in table.names])
        if not others or (table.matrix[group[0]] == UNKNOWN).sum() < others
    ]


def _inherit(
    groups: list[list[str]], former: Mapping[str, str], taken: set[str | None]
) -> dict[str, str]:
    """A name goes to the group with most of its former hosts. The other groups get new ones."""
    overlaps = Counter(
        (number, former[host])
        for number, group in enumerate(groups)
        for host in group
        if host in former
    )
    heirs, unclaimed = dict[int, str](), set(former.values())
    for (number, name), _ in overlaps.most_common():
        if number not in heirs and name in unclaimed:
            heirs[number] = name
            unclaimed.remove(name)
    fresh = (name for number in itertools.count(1) if (name := f"c{number}") not in taken)
    names = [heirs.get(number) or next(fresh) for number in range(len(groups))]
    return {host: name for group, name in zip(groups, names, strict=True) for host in group}

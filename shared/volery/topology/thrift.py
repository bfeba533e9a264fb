"""Chooses whole hosts so that as few CPUs as possible stand idle, and then the closest."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from volery.topology.measurements import Indices
from volery.topology.proximity import Field, grow, seeds, tightest

_GROWTH_STEPS = 4_000


def least_wasteful(field: Field, cpus: Indices, wanted: int, bound: np.float32) -> Indices | None:
    """The group with the fewest CPUs among those no wider than `bound`, or else the tightest.

    Waste is the least possible wherever `bound` and unreachable pairs leave every choice open.
    """
    everything = _Cover(field, cpus, wanted, range(len(field)))
    useful = everything.useful_hosts()
    groups = []
    if (found := tightest(field.only(useful), wanted)) is not None:
        groups.append(_Cover(field, cpus, wanted, useful[found].tolist()).hosts())
        if cpus[groups[0]].sum() == everything.cost and field.diameter(groups[0]) <= bound:
            return groups[0]
    if len(useful) < len(field):
        if (found := tightest(field, wanted)) is not None:
            groups.append(_Cover(field, cpus, wanted, found.tolist()).hosts())
        groups += _grown_covers(field, useful, cpus, wanted, bound, everything.cost)
    groups += _grown_covers(field, np.arange(len(field)), cpus, wanted, bound, everything.cost)
    groups.append(everything.hosts())

    def rank(group: Indices) -> tuple[float, float]:
        diameter = field.diameter(group)
        return float(cpus[group].sum() if diameter <= bound else np.inf), float(diameter)

    best = min(groups, key=rank)
    return best if np.isfinite(field.diameter(best)) else None


def _grown_covers(
    field: Field, among: Indices, cpus: Indices, wanted: int, bound: np.float32, least: float
) -> Iterator[Indices]:
    """Widen a neighbourhood around each seed, until it holds a cover that cannot be beaten."""
    part, steps = field.only(among), 0
    centres = seeds(part, wanted)
    covers = {group: _Cover(field, cpus, wanted) for group in range(len(centres))}
    growing = list(covers)
    for newest, diameters in grow(part, centres):
        growing = [group for group in growing if diameters[group] <= bound]
        for group in growing:
            covers[group].add(int(among[newest[group]]))
        steps += len(growing)
        growing = [group for group in growing if covers[group].cost > least]
        if not growing or steps > _GROWTH_STEPS:
            break
    return (cover.hosts() for cover in covers.values() if cover.cost < np.inf)


class _Cover:
    """A knapsack that takes hosts one at a time: the fewest CPUs that hold each count of ranks."""

    def __init__(self, field: Field, cpus: Indices, wanted: int, hosts: Iterable[int] = ()) -> None:
        self._slots, self._cpus, self._wanted = field.slots, cpus, wanted
        self._costs = np.full(wanted + 1, np.inf)
        self._costs[0] = 0
        self._slots_of_shape = Counter[tuple[int, int]]()
        self._improved: list[tuple[int, NDArray[np.bool_]]] = []
        for host in hosts:
            self.add(host)

    @property
    def cost(self) -> float:
        return float(self._costs[-1])

    def add(self, host: int) -> None:
        shape = slots, cpus = int(self._slots[host]), int(self._cpus[host])
        if self._slots_of_shape[shape] >= self._wanted:
            return  # There are enough like it to hold every rank.
        self._slots_of_shape[shape] += slots
        with_host = np.concatenate((np.zeros(slots), self._costs[:-slots])) + cpus
        self._improved.append((host, with_host < self._costs))
        np.minimum(self._costs, with_host, out=self._costs)

    def hosts(self) -> Indices:
        chosen, ranks = [], self._wanted
        for host, improved in reversed(self._improved):
            if ranks > 0 and improved[ranks]:
                chosen.append(host)
                ranks -= int(self._slots[host])
        return np.sort(chosen)

    def useful_hosts(self) -> Indices:
        """The hosts that may be part of a cheapest cover."""
        return np.flatnonzero(self._cpus + self._costs[self._wanted - self._slots] <= self.cost)

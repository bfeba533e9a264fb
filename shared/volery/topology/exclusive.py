"""Chooses whole hosts for an exclusive job: first the fewest idle CPUs, then the least diameter."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from volery.topology.closest import HostPool, grow, seeds, tightest
from volery.topology.measurements import IndexArray

_GROWTH_STEPS = 4_000


def least_wasteful(
    pool: HostPool, cpus: IndexArray, wanted: int, bound: np.float32
) -> IndexArray | None:
    """Return the group with the fewest CPUs within diameter `bound`, or else the narrowest found.

    The result is optimal if neither `bound` nor an unreachable pair rules out any group.
    """
    everything = _Knapsack(pool, cpus, wanted, range(len(pool)))
    useful = everything.useful_hosts()
    groups = []
    if (found := tightest(pool.only(useful), wanted)) is not None:
        groups.append(_Knapsack(pool, cpus, wanted, useful[found].tolist()).hosts())
        if cpus[groups[0]].sum() == everything.cost and pool.diameter(groups[0]) <= bound:
            return groups[0]
    if len(useful) < len(pool):
        if (found := tightest(pool, wanted)) is not None:
            groups.append(_Knapsack(pool, cpus, wanted, found.tolist()).hosts())
        groups += _grown_groups(pool, useful, cpus, wanted, bound, everything.cost)
    groups += _grown_groups(pool, np.arange(len(pool)), cpus, wanted, bound, everything.cost)
    groups.append(everything.hosts())

    def cost_and_diameter(group: IndexArray) -> tuple[float, float]:
        diameter = pool.diameter(group)
        return float(cpus[group].sum() if diameter <= bound else np.inf), float(diameter)

    best = min(groups, key=cost_and_diameter)
    return best if np.isfinite(pool.diameter(best)) else None


def _grown_groups(
    pool: HostPool,
    among: IndexArray,
    cpus: IndexArray,
    wanted: int,
    bound: np.float32,
    least: float,
) -> Iterator[IndexArray]:
    """Grow a neighbourhood from each seed until it has a group costing `least`. Yield each best."""
    part, steps = pool.only(among), 0
    centres = seeds(part, wanted)
    knapsacks = {group: _Knapsack(pool, cpus, wanted, []) for group in range(len(centres))}
    growing = list(knapsacks)
    for newest, diameters in grow(part, centres):
        growing = [group for group in growing if diameters[group] <= bound]
        for group in growing:
            knapsacks[group].add(int(among[newest[group]]))
        steps += len(growing)
        growing = [group for group in growing if knapsacks[group].cost > least]
        if not growing or steps > _GROWTH_STEPS:
            break
    return (knapsack.hosts() for knapsack in knapsacks.values() if knapsack.cost < np.inf)


class _Knapsack:
    """Solves a knapsack incrementally: the fewest CPUs that hold each number of ranks."""

    def __init__(self, pool: HostPool, cpus: IndexArray, wanted: int, hosts: Iterable[int]) -> None:
        self._slots, self._cpus, self._wanted = pool.slots, cpus, wanted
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
            return  # Hosts of this size that were already added can hold every rank.
        self._slots_of_shape[shape] += slots
        with_host = np.concatenate((np.zeros(slots), self._costs[:-slots])) + cpus
        self._improved.append((host, with_host < self._costs))
        np.minimum(self._costs, with_host, out=self._costs)

    def hosts(self) -> IndexArray:
        """Return the cheapest set of the added hosts that holds all the ranks."""
        chosen, ranks = [], self._wanted
        for host, improved in reversed(self._improved):
            if ranks > 0 and improved[ranks]:
                chosen.append(host)
                ranks -= int(self._slots[host])
        return np.sort(chosen)

    def useful_hosts(self) -> IndexArray:
        """Return the hosts that could be part of a cheapest set."""
        return np.flatnonzero(self._cpus + self._costs[self._wanted - self._slots] <= self.cost)

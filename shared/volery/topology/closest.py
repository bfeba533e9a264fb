"""Finds a set of hosts with enough slots and the smallest diameter (largest pairwise distance).

The problem is NP-hard. So groups are grown greedily from the most promising hosts, and an exact
clique search then improves the best one while a budget lasts. The budget counts steps, not time, so
the same question always gets the same answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from volery.topology.measurements import UNREACHABLE, Floats, IndexArray

_SEEDS = 32
_GROWTH_CELLS = 16_000_000
"""Roughly the most matrix cells that greedy growth may read. Large groups get fewer seeds."""
_BLOCK_ROWS = 64
_COARSE_STEP = 0.97
_MAX_EXACT_HOSTS = 512
_EXACT_STEPS_PER_HOST = 60
_MIN_EXACT_STEPS = 1_500


@dataclass(frozen=True, eq=False)
class HostPool:
    """The hosts to choose from, in order of preference. A host is an index into these arrays."""

    padded: Floats
    rows: IndexArray
    """Each host's row in the matrix `padded`. Unknown hosts share its last row."""
    slots: IndexArray
    reach: Floats
    """Each host's distance to the farthest `--near` host. A group's diameter is at least this."""

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, hosts: IndexArray) -> "HostPool":
        return HostPool(self.padded, self.rows[hosts], self.slots[hosts], self.reach[hosts])

    def without_reach(self) -> "HostPool":
        return replace(self, reach=np.zeros_like(self.reach))

    def distances(self, hosts: IndexArray) -> Floats:
        """Return the diameter of each pair of one of `hosts` (rows) and any candidate (columns)."""
        if len(self) * 4 < len(self.padded):
            block = self.padded[self.rows[hosts, None], self.rows]
        else:
            block = self.padded[self.rows[hosts]].take(self.rows, axis=1)
        block[np.arange(len(hosts)), hosts] = 0
        if self.reach.any():
            np.maximum(block, self.reach, out=block)
            np.maximum(block, self.reach[hosts, None], out=block)
        return block

    def diameter(self, hosts: IndexArray) -> np.float32:
        return np.float32(self.only(hosts).distances(np.arange(len(hosts))).max())


def tightest(pool: HostPool, wanted: int) -> IndexArray | None:
    """Return the closest hosts that have `wanted` slots in all, or None if none are connected."""
    alone = np.flatnonzero((pool.slots >= wanted) & (pool.reach == pool.reach.min()))
    if len(alone):
        return alone[:1]
    centres = seeds(pool, wanted)
    best, diameter = _best_grown(pool, centres, wanted)
    nearby = _exact_search_hosts(pool, best, centres)
    if len(nearby) <= _MAX_EXACT_HOSTS:
        tighter = _tighten(pool.only(nearby), wanted, diameter)
        if tighter is not None:
            return np.sort(nearby[tighter])
    return np.sort(best) if diameter < UNREACHABLE else None


def seeds(pool: HostPool, wanted: int) -> IndexArray:
    """Return the hosts that have `wanted` slots within the smallest radius, best first."""
    typical_size = min(len(pool), wanted * len(pool) // int(pool.slots.sum()) + 1)
    count = min(_SEEDS, max(2, _GROWTH_CELLS // (typical_size * len(pool))))
    slots_by_row = np.bincount(pool.rows, pool.slots, len(pool.padded)).astype(np.float32)
    best, radii = np.empty(0, np.intp), np.empty(0, np.float32)
    for start in range(0, len(pool), _BLOCK_ROWS):
        hosts = np.arange(start, min(start + _BLOCK_ROWS, len(pool)))
        if len(best) == count:  # Counting is far cheaper than sorting, and rules out most hosts.
            inside = pool.padded[pool.rows[hosts]] < radii[-1]
            enough = np.einsum("ij,j->i", inside, slots_by_row) >= wanted
            hosts = hosts[enough & (pool.reach[hosts] < radii[-1])]
        best = np.concatenate((best, hosts))
        radii = np.concatenate((radii, _radii(pool, hosts, wanted)))
        kept = np.argsort(radii, kind="stable")[:count]
        best, radii = best[kept], radii[kept]
    return best


def grow(pool: HostPool, centres: IndexArray) -> Iterator[tuple[IndexArray, Floats]]:
    """Grow a group from each centre, always adding the host that increases its diameter least.

    Each step yields every group's newest host and its diameter, which is infinite if it cannot
    grow.
    """
    groups, newest = np.arange(len(centres)), centres
    farthest = pool.distances(centres)
    diameters = farthest[groups, newest]
    for _ in range(len(pool)):
        yield newest, diameters
        farthest[groups, newest] = UNREACHABLE
        newest = farthest.argmin(axis=1)
        diameters = np.maximum(diameters, farthest[groups, newest])
        np.maximum(farthest, pool.distances(newest), out=farthest)


def _radii(pool: HostPool, hosts: IndexArray, wanted: int) -> Floats:
    """Return, for each of `hosts`, the smallest radius around it that holds `wanted` slots."""
    # Positive floats sort as their bits do, so each key is a distance with the slots packed below.
    # numpy partitions plain values several times faster than it does indices.
    keys = pool.distances(hosts).view(np.int32).astype(np.int64) << 32 | pool.slots
    if wanted < len(pool):
        keys = np.partition(keys, wanted - 1, axis=1)[:, :wanted]
    keys.sort(axis=1)
    last = ((keys & 0xFFFFFFFF).cumsum(axis=1) >= wanted).argmax(axis=1)
    radii: Floats = (keys[np.arange(len(hosts)), last] >> 32).astype(np.int32).view(np.float32)
    return radii


def _best_grown(pool: HostPool, centres: IndexArray, wanted: int) -> tuple[IndexArray, np.float32]:
    held = np.zeros(len(centres), np.intp)
    steps: list[IndexArray] = []
    best, least = centres[:1], UNREACHABLE
    for newest, diameters in grow(pool, centres):
        steps.append(newest)
        held += pool.slots[newest]
        complete = np.where(held >= wanted, diameters, UNREACHABLE)
        if complete[group := complete.argmin()] < least:
            best, least = np.array([step[group] for step in steps]), complete[group]
        if diameters.min() >= least:
            break
    return best, least


def _exact_search_hosts(pool: HostPool, group: IndexArray, centres: IndexArray) -> IndexArray:
    """Return the hosts for the exact search: all if few, else those near the best group."""
    if len(pool) <= _MAX_EXACT_HOSTS or len(group) > _MAX_EXACT_HOSTS // 2:
        return np.arange(len(pool))
    nearness = pool.distances(np.append(centres, group[0])).min(axis=0)
    nearness[group] = -1
    return np.sort(np.argsort(nearness, kind="stable")[:_MAX_EXACT_HOSTS])


def _tighten(pool: HostPool, wanted: int, diameter: np.float32) -> IndexArray | None:
    """Search for groups of ever smaller diameter, until there is none or the budget is spent.

    It first demands a gain of 3% at each step. That is quicker to find or rule out, and limits how
    much is lost if the budget runs out.
    """
    search = CliqueSearch(max(_MIN_EXACT_STEPS, _EXACT_STEPS_PER_HOST * len(pool)))
    distances, best = pool.distances(np.arange(len(pool))), None
    for factor in _COARSE_STEP, 1:
        while search.steps > 0:
            if (found := search.find(distances < diameter * factor, pool.slots, wanted)) is None:
                break
            best, diameter = found, distances[found][:, found].max()
    return best


class CliqueSearch:
    """Finds cliques exactly, in any number of graphs, until it has visited `steps` hosts in all.

    A set of hosts is an integer with one bit for each host.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._neighbours: list[int] = []
        self._slots: list[int] = []

    def find(
        self, adjacent: NDArray[np.bool_], slots: IndexArray, wanted: int
    ) -> IndexArray | None:
        """Return a clique with at least `wanted` slots, or None if the budget finds none."""
        hosts = _prune(adjacent, slots, wanted)
        self.steps -= len(adjacent)
        if not len(hosts):
            return None
        graph = adjacent[hosts][:, hosts]
        np.fill_diagonal(graph, False)
        rows = np.packbits(graph, axis=1, bitorder="little")
        self._neighbours = [int.from_bytes(row.tobytes(), "little") for row in rows]
        self._slots = slots[hosts].tolist()
        found = self._extend((1 << len(hosts)) - 1, wanted)
        return None if found is None else hosts[found]

    def _extend(self, candidates: int, wanted: int) -> list[int] | None:
        if wanted <= 0:
            return []
        self.steps -= candidates.bit_count()
        needed = list(self._branching_hosts(candidates, wanted))
        if needed and all(candidates & ~self._neighbours[h] == 1 << h for h in _bits(candidates)):
            return list(_bits(candidates))
        for host in reversed(needed):
            if self.steps <= 0:
                break
            rest = self._extend(candidates & self._neighbours[host], wanted - self._slots[host])
            if rest is not None:
                return [host, *rest]
            candidates ^= 1 << host
        return None

    def _branching_hosts(self, uncoloured: int, wanted: int) -> Iterator[int]:
        """Yield hosts such that every clique with `wanted` slots contains at least one of them.

        The hosts are coloured greedily. A clique has at most one host of each colour, so the first
        colours, whose largest hosts add up to too few slots, are skipped.
        """
        neighbours, slots, bound = self._neighbours, self._slots, 0
        while uncoloured:
            free, largest = uncoloured, 0
            while free:
                bit = free & -free
                host = bit.bit_length() - 1
                uncoloured ^= bit
                free &= ~(neighbours[host] | bit)
                if slots[host] > largest:
                    largest = slots[host]
                if bound + largest >= wanted:
                    yield host
            bound += largest


def _bits(hosts: int) -> Iterator[int]:
    while hosts:
        yield (host := hosts.bit_length() - 1)
        hosts ^= 1 << host


def _prune(adjacent: NDArray[np.bool_], slots: IndexArray, wanted: int) -> IndexArray:
    """Drop hosts whose neighbours have too few slots. Return the rest, best connected first."""
    hosts = np.arange(len(adjacent))
    around = np.einsum("ij,j->i", adjacent, slots)
    while (weak := around < wanted).any():
        dropped, hosts = hosts[weak], hosts[~weak]
        around = around[~weak] - np.einsum("ij,i->j", adjacent[dropped], slots[dropped])[hosts]
    return hosts[np.argsort(-around, kind="stable")]

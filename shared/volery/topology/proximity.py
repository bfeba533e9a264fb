"""Finds the hosts of least diameter that hold enough slots.

The problem is NP-hard. So groups are grown greedily from the most promising hosts, and the best
is then tightened by exact search for as long as a budget lasts. Budgets count steps, not time,
so the same question always gets the same answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from volery.topology.cliques import CliqueSearch
from volery.topology.measurements import UNREACHABLE, Floats, Indices

_SEEDS = 32
_GROWTH_CELLS = 16_000_000
"""Fewer seeds are grown when the groups are so large that they would read more than this."""
_BLOCK_ROWS = 64
_STRIDE = 0.97
_EXACT_HOSTS = 512
_EXACT_STEPS_PER_HOST = 60
_LEAST_EXACT_STEPS = 1_500


@dataclass(frozen=True, eq=False)
class Field:
    """The hosts to choose from, in order of preference. A host is a position in these arrays."""

    padded: Floats
    rows: Indices
    """Each host's row in the matrix. Hosts that are not in it share the last."""
    slots: Indices
    reach: Floats
    """The least that any group with this host in it measures: its distance to `--near` hosts."""

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, hosts: Indices) -> "Field":
        return Field(self.padded, self.rows[hosts], self.slots[hosts], self.reach[hosts])

    def without_reach(self) -> "Field":
        return replace(self, reach=np.zeros_like(self.reach))

    def distances(self, hosts: Indices) -> Floats:
        """For each of `hosts` and each host of the field, what the two measure together."""
        if len(self) * 4 < len(self.padded):
            block = self.padded[self.rows[hosts, None], self.rows]
        else:
            block = self.padded[self.rows[hosts]].take(self.rows, axis=1)
        block[np.arange(len(hosts)), hosts] = 0
        if self.reach.any():
            np.maximum(block, self.reach, out=block)
            np.maximum(block, self.reach[hosts, None], out=block)
        return block

    def diameter(self, hosts: Indices) -> np.float32:
        return np.float32(self.only(hosts).distances(np.arange(len(hosts))).max())


def tightest(field: Field, wanted: int) -> Indices | None:
    """Hosts with `wanted` slots between them. None if no such hosts can all reach each other."""
    alone = np.flatnonzero((field.slots >= wanted) & (field.reach == field.reach.min()))
    if len(alone):
        return alone[:1]
    centres = seeds(field, wanted)
    best, diameter = _best_grown(field, centres, wanted)
    pool = _surroundings(field, best, centres)
    if len(pool) <= _EXACT_HOSTS:
        tighter = _tighten(field.only(pool), wanted, diameter)
        if tighter is not None:
            return np.sort(pool[tighter])
    return np.sort(best) if diameter < UNREACHABLE else None


def seeds(field: Field, wanted: int) -> Indices:
    """The hosts that have `wanted` slots within the least radius, best first."""
    typical_size = min(len(field), wanted * len(field) // int(field.slots.sum()) + 1)
    count = min(_SEEDS, max(2, _GROWTH_CELLS // (typical_size * len(field))))
    slots_by_row = np.bincount(field.rows, field.slots, len(field.padded)).astype(np.float32)
    best, radii = np.empty(0, np.intp), np.empty(0, np.float32)
    for start in range(0, len(field), _BLOCK_ROWS):
        hosts = np.arange(start, min(start + _BLOCK_ROWS, len(field)))
        if len(best) == count:  # Counting is far cheaper than sorting, and rules out most hosts.
            inside = field.padded[field.rows[hosts]] < radii[-1]
            enough = np.einsum("ij,j->i", inside, slots_by_row) >= wanted
            hosts = hosts[enough & (field.reach[hosts] < radii[-1])]
        best = np.concatenate((best, hosts))
        radii = np.concatenate((radii, _radii(field, hosts, wanted)))
        kept = np.argsort(radii, kind="stable")[:count]
        best, radii = best[kept], radii[kept]
    return best


def grow(field: Field, centres: Indices) -> Iterator[tuple[Indices, Floats]]:
    """Grow a group from each centre, always by the host that widens it least.

    Yields each group's newest host and its diameter, which is infinite once it cannot grow.
    """
    groups, newest = np.arange(len(centres)), centres
    farthest = field.distances(centres)
    diameters = farthest[groups, newest]
    for _ in range(len(field)):
        yield newest, diameters
        farthest[groups, newest] = UNREACHABLE
        newest = farthest.argmin(axis=1)
        diameters = np.maximum(diameters, farthest[groups, newest])
        np.maximum(farthest, field.distances(newest), out=farthest)


def _radii(field: Field, hosts: Indices, wanted: int) -> Floats:
    # Positive floats order as their bits do, so slots can ride in the low half of each key.
    # numpy partitions plain values several times faster than it does indices.
    keys = field.distances(hosts).view(np.int32).astype(np.int64) << 32 | field.slots
    if wanted < len(field):
        keys = np.partition(keys, wanted - 1, axis=1)[:, :wanted]
    keys.sort(axis=1)
    last = ((keys & 0xFFFFFFFF).cumsum(axis=1) >= wanted).argmax(axis=1)
    radii: Floats = (keys[np.arange(len(hosts)), last] >> 32).astype(np.int32).view(np.float32)
    return radii


def _best_grown(field: Field, centres: Indices, wanted: int) -> tuple[Indices, np.float32]:
    held = np.zeros(len(centres), np.intp)
    steps: list[Indices] = []
    best, least = centres[:1], UNREACHABLE
    for newest, diameters in grow(field, centres):
        steps.append(newest)
        held += field.slots[newest]
        complete = np.where(held >= wanted, diameters, UNREACHABLE)
        if complete[group := complete.argmin()] < least:
            best, least = np.array([step[group] for step in steps]), complete[group]
        if diameters.min() >= least:
            break
    return best, least


def _surroundings(field: Field, group: Indices, centres: Indices) -> Indices:
    """The hosts worth an exact search: all if they are few, else those nearest to the best."""
    if len(field) <= _EXACT_HOSTS or len(group) > _EXACT_HOSTS // 2:
        return np.arange(len(field))
    nearness = field.distances(np.append(centres, group[0])).min(axis=0)
    nearness[group] = -1
    return np.sort(np.argsort(nearness, kind="stable")[:_EXACT_HOSTS])


def _tighten(field: Field, wanted: int, diameter: np.float32) -> Indices | None:
    """Look for ever narrower groups, until there is none or the budget is spent.

    Strides come first: they are quicker to find or rule out, and then bound what can be missed.
    """
    search = CliqueSearch(max(_LEAST_EXACT_STEPS, _EXACT_STEPS_PER_HOST * len(field)))
    distances, best = field.distances(np.arange(len(field))), None
    for stride in _STRIDE, 1:
        while search.steps > 0:
            if (found := search.find(distances < diameter * stride, field.slots, wanted)) is None:
                break
            best, diameter = found, distances[found][:, found].max()
    return best

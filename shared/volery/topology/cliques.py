"""Exact search for hosts that are all adjacent and hold enough slots, on a budget of steps.

A set of hosts is an integer with one bit for each.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from volery.topology.measurements import Indices


class CliqueSearch:
    """One budget, spent over any number of graphs. A step is one look at one host."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._neighbours: list[int] = []
        self._slots: list[int] = []

    def find(self, adjacent: NDArray[np.bool_], slots: Indices, wanted: int) -> Indices | None:
        """A clique with at least `wanted` slots. None if there is none, or the budget ran out."""
        hosts = _peeling_order(adjacent, slots, wanted)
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
        needed = list(self._beyond_the_bound(candidates, wanted))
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

    def _beyond_the_bound(self, uncoloured: int, wanted: int) -> Iterator[int]:
        """The hosts of which any solution needs one.

        A clique holds at most one host of each colour, so the first colours cannot be enough.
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


def _peeling_order(adjacent: NDArray[np.bool_], slots: Indices, wanted: int) -> Indices:
    """The hosts that have enough slots around them among themselves, best connected first."""
    hosts = np.arange(len(adjacent))
    around = np.einsum("ij,j->i", adjacent, slots)
    while (weak := around < wanted).any():
        dropped, hosts = hosts[weak], hosts[~weak]
        around = around[~weak] - np.einsum("ij,i->j", adjacent[dropped], slots[dropped])[hosts]
    return hosts[np.argsort(-around, kind="stable")]

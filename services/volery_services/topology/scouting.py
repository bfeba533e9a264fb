"""Guesses which unprobed hosts are a host's neighbours, from what has been measured. Pure."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from volery import limits
from volery.topology.measurements import Floats, Indices
from volery.topology.table import Table

_DETOURS = 16
_LOOKALIKES = 128
_WITNESSES = 48
_NEXT_DOOR = 0.25
"""Two hosts count as one place from anywhere that is four times as far."""


class Scout:
    def __init__(
        self,
        table: Table,
        usable: NDArray[np.bool_],
        landmarks: Sequence[int],
        random: np.random.Generator,
    ) -> None:
        links, self._matrix = table.measurements.links, table.matrix
        self._probed = np.eye(len(usable), dtype=bool)
        self._probed[links.a, links.b] = self._probed[links.b, links.a] = True
        self._barred = ~usable
        self._barred[landmarks] = True
        self._views = np.log1p(np.minimum(self._matrix[landmarks], limits.RTT_US))
        self._random = random

    def candidates(self, host: int, at_random: bool) -> Iterator[int]:
        """By turns: one that the landmarks see alike, and one that a short detour leads to.

        Nobody remembers a probe that was dropped, so only chance keeps a search from repeating.
        """
        closed = self._probed[host] | self._barred
        detours = _least(self._matrix[host], closed, _DETOURS).tolist()
        for pair in itertools.zip_longest(self._unexplored(host, closed, at_random), detours):
            yield from (peer for peer in pair if peer is not None)

    def will_probe(self, host: int, peer: int) -> None:
        self._probed[host, peer] = self._probed[peer, host] = True

    def _unexplored(self, host: int, closed: NDArray[np.bool_], at_random: bool) -> Iterator[int]:
        """Lookalikes, except where a probe would only repeat one between the same two places."""
        # The root keeps one landmark's odd route from outweighing all that agree.
        unlikeness = np.sqrt(abs(self._views - self._views[:, host, None])).sum(axis=0)
        alike, matrix = _least(unlikeness, closed, _LOOKALIKES), self._matrix
        witnesses = _least(matrix[host], ~self._probed[host], _WITNESSES)[:, None]
        next_door = _NEXT_DOOR * matrix[host, alike]
        beside_it = matrix[witnesses, alike] < next_door
        beside_us = (matrix[host, witnesses] < next_door) & self._probed[witnesses, alike]
        alike = alike[~(beside_it | beside_us).any(axis=0)]
        if at_random:
            self._random.shuffle(alike)
        while len(alike):
            yield (peer := int(alike[0]))
            alike = alike[1:][matrix[peer, alike[1:]] >= _NEXT_DOOR * matrix[host, alike[1:]]]


def _least(scores: Floats, closed: NDArray[np.bool_], count: int) -> Indices:
    """The open hosts with the least scores, in order."""
    hosts = np.flatnonzero(~closed)
    if len(hosts) > count:
        hosts = hosts[scores[hosts].argpartition(count)[:count]]
    return hosts[scores[hosts].argsort(kind="stable")]

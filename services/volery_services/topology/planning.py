"""Chooses which hosts probe which, at a cost per host that has a bound. This module is pure.

A small cluster probes every pair. In a large one each host probes a few common landmarks, which
give every pair a rough estimate, and spends the rest of its budget on finding its neighbours.
"""

import hashlib
import ipaddress
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from volery import limits
from volery.messages.topology import PROBE_EVERY_S, ProbeTarget
from volery.topology.measurements import UNREACHABLE, Floats, IndexArray
from volery.topology.table import DistanceTable
from volery_services.topology.survey import Mask, Survey

ALL_PAIRS_HOSTS = 2 * limits.PROBE_TARGETS + 1
LANDMARKS = 8
MAX_PROBERS = 2 * limits.PROBE_TARGETS
"""At most this many hosts may probe one host at the usual rate."""
LANDMARK_ANSWERS_PER_S = 50
SWAP_EVERY_S = 20.0

_NEW_PER_ROUND = 6
_SWAPS_PER_ROUND = 4
_SEARCHES_PER_ROUND = 1_250
_BROKEN_KEPT = 8
_DETOURS = 16
_SIMILAR_HOSTS = 128
_PROBED_NEIGHBOURS = 48
_SAME_PLACE = 0.25
"""Two hosts count as one place, seen from a host that is four times as far as they are apart."""


def plan(
    survey: Survey,
    table: DistanceTable,
    unconfirmed: Mapping[str, Sequence[ProbeTarget]],
    elapsed_s: float,
) -> list[list[ProbeTarget]]:
    """Return each host's targets. `unconfirmed` has those that agents have not yet acknowledged."""
    count, reports = len(survey.hosts), [prober.report for prober in survey.probers]

    def targets(every_s: float) -> list[ProbeTarget]:
        return [
            ProbeTarget(host=r.host, address=r.address, port=r.port, every_s=every_s)
            for r in reports
        ]

    usual = targets(PROBE_EVERY_S)
    if count <= ALL_PAIRS_HOSTS:
        steps = range(1, min(count, limits.PROBE_TARGETS + 1))
        return [[usual[(host + step) % count] for step in steps] for host in range(count)]
    search = _NeighbourSearch(survey, table, unconfirmed)
    # The period is a power of two, so that a new host seldom changes everyone's plan.
    slow = targets(max(PROBE_EVERY_S, 2 ** math.ceil(math.log2(count / LANDMARK_ANSWERS_PER_S))))
    return [
        [slow[landmark] for landmark in search.landmarks if landmark != host]
        + [usual[peer] for peer in sorted(peers)]
        for host, peers in enumerate(search.run(swapping=elapsed_s / SWAP_EVERY_S))
    ]


class _NeighbourSearch:
    """One round of planning: each host keeps its nearest targets and tries a few new ones."""

    def __init__(
        self, survey: Survey, table: DistanceTable, unconfirmed: Mapping[str, Sequence[ProbeTarget]]
    ) -> None:
        self._survey, self._table, self._unconfirmed = survey, table, unconfirmed
        self._random = np.random.default_rng(table.measurements.version)
        self._usable = survey.present & ~np.array([host.udp_blocked for host in survey.hosts])
        self.landmarks = _landmarks(table.names, self._usable.tolist())
        self._room = limits.PROBE_TARGETS - LANDMARKS
        self._peers: list[set[int]] = [set() for _ in survey.hosts]
        self._probers = [0] * len(survey.hosts)
        self._expected_us = _underestimates(table)

    def run(self, swapping: float) -> list[set[int]]:
        """Return each host's peers. The fraction `swapping` of the full hosts swap some out."""
        for host, successor in _ring(self._survey):
            self._add(host, successor)
        ready = [host for host in range(len(self._peers)) if self._is_ready(host)]
        eager = [h for h in ready if not self._is_full(h) or self._random.random() < swapping]
        searching = set(self._random.permutation(eager)[:_SEARCHES_PER_ROUND].tolist())
        for host in range(len(self._peers)):
            self._keep_targets(host, self._room - _SWAPS_PER_ROUND * (host in searching))
        finder = _CandidateFinder(self._table, self._usable, self.landmarks, self._random)
        for host in sorted(searching):
            goal = min(self._room, len(self._peers[host]) + _NEW_PER_ROUND)
            for peer in finder.candidates(host, at_random=self._is_full(host)):
                if self._add(host, peer):
                    finder.will_probe(host, peer)
                if len(self._peers[host]) >= goal:
                    break
        return self._peers

    def _is_full(self, host: int) -> bool:
        return len(self._survey.probers[host].peers) > limits.PROBE_TARGETS - _SWAPS_PER_ROUND

    def _is_ready(self, host: int) -> bool:
        """Return whether the host has reported on every target of its last plan."""
        prober = self._survey.probers[host]
        busy = prober.pending or prober.node in self._unconfirmed
        return bool(self._usable[host] and prober.peers and not busy)

    def _add(self, host: int, peer: int) -> bool:
        peers = self._peers[host]
        fits = len(peers) < self._room and self._probers[peer] < MAX_PROBERS
        if added := fits and peer != host and peer not in peers and peer not in self.landmarks:
            peers.add(peer)
            self._probers[peer] += 1
        return added

    def _keep_targets(self, host: int, most: int) -> None:
        prober, index = self._survey.probers[host], self._table.index
        names = [*prober.peers, *prober.pending]
        if sent := self._unconfirmed.get(prober.node):
            names = [target.host for target in sent]
        peers = np.array([index[name] for name in names if name in index], np.intp)
        # A dropped pair gets an estimate. So keep the pairs whose estimate would be too low, and
        # above all those that are broken.
        rtts = self._table.matrix[host, peers]
        rtts[np.flatnonzero(rtts == UNREACHABLE)[:_BROKEN_KEPT]] = 0
        expected = self._expected_us.get(host, {})
        rtts = np.minimum(rtts, [expected.get(peer, math.inf) for peer in peers.tolist()])
        for peer in peers[rtts.argsort(kind="stable")].tolist():
            if len(self._peers[host]) < most:
                self._add(host, peer)


def _underestimates(table: DistanceTable) -> dict[int, dict[int, float]]:
    """Return the estimates that measurement has shown to be too low, by host and by peer."""
    links, expected = table.measurements.links, dict[int, dict[int, float]]()
    low = table.expected_us < links.rtt_us
    columns = (column[low].tolist() for column in (links.a, links.b, table.expected_us))
    for a, b, rtt in zip(*columns, strict=True):
        expected.setdefault(a, {})[b] = expected.setdefault(b, {})[a] = rtt
    return expected


def _landmarks(names: Sequence[str], usable: Sequence[bool]) -> list[int]:
    """Choose landmarks by hash, so that every leader agrees and a new host seldom changes them."""

    def sort_key(host: int) -> tuple[bool, bytes]:
        return not usable[host], hashlib.blake2s(names[host].encode()).digest()

    return sorted(sorted(range(len(names)), key=sort_key)[:LANDMARKS])


def _ring(survey: Survey) -> Iterator[tuple[int, int]]:
    """Pair each host with the next by zone, rack and address, which is often in the same rack."""

    def place(host: int) -> tuple[str, str, bytes]:
        report = survey.probers[host].report
        return report.zone or "", report.rack or "", ipaddress.ip_address(report.address).packed

    order = sorted(range(len(survey.hosts)), key=place)
    return zip(order, order[1:] + order[:1], strict=True)


class _CandidateFinder:
    """Guesses from the measurements which unprobed hosts are a host's neighbours."""

    def __init__(
        self,
        table: DistanceTable,
        usable: Mask,
        landmarks: Sequence[int],
        random: np.random.Generator,
    ) -> None:
        links, self._matrix = table.measurements.links, table.matrix
        self._probed = np.eye(len(usable), dtype=bool)
        self._probed[links.a, links.b] = self._probed[links.b, links.a] = True
        self._ineligible = ~usable
        self._ineligible[landmarks] = True
        self._landmark_distances = np.log1p(np.minimum(self._matrix[landmarks], limits.RTT_US))
        self._random = random

    def candidates(self, host: int, at_random: bool) -> Iterator[int]:
        """Yield peers to try, alternating similar landmark distances and short detours."""
        # Dropped probes are not remembered, so only `at_random` keeps a search from repeating.
        excluded = self._probed[host] | self._ineligible
        detours = _lowest(self._matrix[host], excluded, _DETOURS).tolist()
        for pair in itertools.zip_longest(self._unexplored(host, excluded, at_random), detours):
            yield from (peer for peer in pair if peer is not None)

    def will_probe(self, host: int, peer: int) -> None:
        self._probed[host, peer] = self._probed[peer, host] = True

    def _unexplored(self, host: int, excluded: Mask, at_random: bool) -> Iterator[int]:
        """Yield hosts with similar landmark distances, except in places already probed."""
        # The square root keeps one landmark's odd route from outweighing all those that agree.
        distances = self._landmark_distances
        difference = np.sqrt(abs(distances - distances[:, host, None])).sum(axis=0)
        alike, matrix = _lowest(difference, excluded, _SIMILAR_HOSTS), self._matrix
        neighbours = _lowest(matrix[host], ~self._probed[host], _PROBED_NEIGHBOURS)[:, None]
        same_place = _SAME_PLACE * matrix[host, alike]
        beside_it = matrix[neighbours, alike] < same_place
        beside_us = (matrix[host, neighbours] < same_place) & self._probed[neighbours, alike]
        alike = alike[~(beside_it | beside_us).any(axis=0)]
        if at_random:
            self._random.shuffle(alike)
        while len(alike):
            yield (peer := int(alike[0]))
            alike = alike[1:][matrix[peer, alike[1:]] >= _SAME_PLACE * matrix[host, alike[1:]]]


def _lowest(scores: Floats, excluded: Mask, count: int) -> IndexArray:
    """Return up to `count` hosts that are not `excluded`, with the lowest scores first."""
    hosts = np.flatnonzero(~excluded)
    if len(hosts) > count:
        hosts = hosts[scores[hosts].argpartition(count)[:count]]
    return hosts[scores[hosts].argsort(kind="stable")]

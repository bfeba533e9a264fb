"""Who probes whom. Pure. No host sends or answers more probes as the cluster grows.

A small cluster probes every pair. In a large one each host probes a few common landmarks, which
give every pair a rough estimate, and spends the rest of its budget on finding its neighbours.
"""

import hashlib
import ipaddress
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from volery import limits
from volery.topology.measurements import UNREACHABLE, Floats, Indices
from volery.topology.messages import PROBE_EVERY_S, Target
from volery.topology.table import Table
from volery_services.topology.survey import Survey

ALL_PAIRS_HOSTS = 2 * limits.PROBE_TARGETS + 1
LANDMARKS = 8
MOST_PROBERS = 2 * limits.PROBE_TARGETS
"""How many hosts may probe one host at the usual pace."""
LANDMARK_ANSWERS_PER_S = 50

_NEW_PER_ROUND = 6
_SWAPS_PER_ROUND = 2
_BROKEN_KEPT = 8
_CANDIDATES = 16
_SHAKE = 0.01
_BLOCK_ROWS = 256


def plan(
    survey: Survey, table: Table, unconfirmed: Mapping[str, Sequence[Target]], seed: int
) -> list[list[Target]]:
    """Each host's targets. `unconfirmed` has the plans that agents have not yet reported on."""
    count, reports = len(survey.hosts), [prober.report for prober in survey.probers]

    def targets(every_s: float) -> list[Target]:
        return [
            Target(host=r.host, address=r.address, port=r.port, every_s=every_s) for r in reports
        ]

    usual = targets(PROBE_EVERY_S)
    if count <= ALL_PAIRS_HOSTS:
        steps = range(1, min(count, limits.PROBE_TARGETS + 1))
        return [[usual[(host + step) % count] for step in steps] for host in range(count)]
    search = _NeighbourSearch(survey, table, unconfirmed, seed)
    # A power of two, so that a host joining seldom changes everyone's plan.
    slow = targets(max(PROBE_EVERY_S, 2 ** math.ceil(math.log2(count / LANDMARK_ANSWERS_PER_S))))
    return [
        [slow[landmark] for landmark in search.landmarks if landmark != host]
        + [usual[peer] for peer in sorted(peers)]
        for host, peers in enumerate(search.run())
    ]


class _NeighbourSearch:
    """One round: each host keeps its nearest targets and tries a few that may be nearer."""

    def __init__(
        self, survey: Survey, table: Table, unconfirmed: Mapping[str, Sequence[Target]], seed: int
    ) -> None:
        self._survey, self._table, self._unconfirmed = survey, table, unconfirmed
        self._random = np.random.default_rng(seed)
        self._usable = survey.present & ~np.array([host.udp_blocked for host in survey.hosts])
        self.landmarks = _landmarks(table.names, self._usable.tolist())
        self._room = limits.PROBE_TARGETS - LANDMARKS
        self._peers: list[set[int]] = [set() for _ in survey.hosts]
        self._probers = [0] * len(survey.hosts)
        self._expected_us = _flattering_estimates(table)

    def run(self) -> list[set[int]]:
        for host, successor in _ring(self._survey):
            self._add(host, successor)
        searching = [host for host in range(len(self._peers)) if self._keep_targets(host)]
        for host, candidates in self._candidates(np.array(searching, np.intp)):
            goal = min(self._room, len(self._peers[host]) + _NEW_PER_ROUND)
            for peer in candidates:
                if len(self._peers[host]) < goal and host not in self._peers[peer]:
                    self._add(host, peer)
        return self._peers

    def _add(self, host: int, peer: int) -> None:
        peers = self._peers[host]
        fits = len(peers) < self._room and self._probers[peer] < MOST_PROBERS
        if fits and peer != host and peer not in peers and peer not in self.landmarks:
            peers.add(peer)
            self._probers[peer] += 1

    def _keep_targets(self, host: int) -> bool:
        """Carry over a host's targets, and say whether it is ready to try new ones."""
        prober, index = self._survey.probers[host], self._table.index
        names = [*prober.peers, *prober.pending]
        if sent := self._unconfirmed.get(prober.node):
            names = [target.host for target in sent]
        ready = bool(self._usable[host] and prober.peers and not prober.pending and not sent)
        peers = np.array([index[name] for name in names if name in index], np.intp)
        # A pair that is dropped gets an estimate. So keep those that the estimate would flatter,
        # and above all those that are broken.
        rtts = self._table.matrix[host, peers]
        rtts[np.flatnonzero(rtts == UNREACHABLE)[:_BROKEN_KEPT]] = 0
        expected = self._expected_us.get(host, {})
        rtts = np.minimum(rtts, [expected.get(peer, math.inf) for peer in peers.tolist()])
        for peer in peers[rtts.argsort(kind="stable")].tolist():
            if not ready or len(self._peers[host]) < self._room - _SWAPS_PER_ROUND:
                self._add(host, peer)
        return ready

    def _candidates(self, hosts: Indices) -> Iterator[tuple[int, list[int]]]:
        """Unprobed hosts, by turns: one with a short detour, one that the landmarks see alike."""
        links, matrix = self._survey.links, self._table.matrix
        closed = np.tile(~self._usable, (len(matrix), 1))
        closed[links.a, links.b] = closed[links.b, links.a] = True
        closed[:, self.landmarks] = True
        np.fill_diagonal(closed, True)
        places = self._places()
        columns, lengths = places.T.copy(), np.square(places).sum(axis=1)
        for start in range(0, len(hosts), _BLOCK_ROWS):
            block = hosts[start : start + _BLOCK_ROWS]
            unlikeness = lengths - 2 * np.einsum("ik,kj->ij", places[block], columns)
            rankings = (_least(scores, closed[block]) for scores in (matrix[block], unlikeness))
            by_turns = np.stack(list(rankings), axis=2).reshape(len(block), -1)
            for host, peers in zip(block.tolist(), by_turns, strict=True):
                yield host, peers[~closed[host, peers]].tolist()

    def _places(self) -> Floats:
        """Each host as the landmarks see it, shaken a little so that each round tries others."""
        seen = np.minimum(self._table.matrix[:, self.landmarks], limits.RTT_US)
        places = self._random.normal(np.log1p(seen), _SHAKE)
        return np.asarray(places - np.median(places, axis=0), np.float32)


def _flattering_estimates(table: Table) -> dict[int, dict[int, float]]:
    """By host and peer, the estimates that measurement has shown to be too low."""
    links, expected = table.measurements.links, dict[int, dict[int, float]]()
    low = table.expected_us < links.rtt_us
    columns = (column[low].tolist() for column in (links.a, links.b, table.expected_us))
    for a, b, rtt in zip(*columns, strict=True):
        expected.setdefault(a, {})[b] = expected.setdefault(b, {})[a] = rtt
    return expected


def _least(scores: Floats, closed: np.ndarray) -> Indices:
    """For each row, the open columns with the least scores, in order."""
    scores[closed] = np.inf
    columns = scores.argpartition(_CANDIDATES, axis=1)[:, :_CANDIDATES]
    order = np.take_along_axis(scores, columns, axis=1).argsort(axis=1)
    return np.take_along_axis(columns, order, axis=1)


def _landmarks(names: Sequence[str], usable: Sequence[bool]) -> list[int]:
    """As good as random, yet the same for every leader, and seldom changed by a new host."""

    def lot(host: int) -> tuple[bool, bytes]:
        return not usable[host], hashlib.blake2s(names[host].encode()).digest()

    return sorted(sorted(range(len(names)), key=lot)[:LANDMARKS])


def _ring(survey: Survey) -> Iterator[tuple[int, int]]:
    """Each host and the next by labels and address, who is often in the same rack."""

    def place(host: int) -> tuple[str, str, bytes]:
        report = survey.probers[host].report
        return report.zone or "", report.rack or "", ipaddress.ip_address(report.address).packed

    order = sorted(range(len(survey.hosts)), key=place)
    return zip(order, order[1:] + order[:1], strict=True)

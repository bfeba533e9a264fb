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
from volery.messages.topology import PROBE_EVERY_S, ProbeTarget
from volery.topology.measurements import UNREACHABLE
from volery.topology.table import Table
from volery_services.topology.scouting import Scout
from volery_services.topology.survey import Survey

ALL_PAIRS_HOSTS = 2 * limits.PROBE_TARGETS + 1
LANDMARKS = 8
MOST_PROBERS = 2 * limits.PROBE_TARGETS
"""How many hosts may probe one host at the usual pace."""
LANDMARK_ANSWERS_PER_S = 50
SWAP_EVERY_S = 20.0

_NEW_PER_ROUND = 6
_SWAPS_PER_ROUND = 4
_SEARCHES_PER_ROUND = 1_250
_BROKEN_KEPT = 8


def plan(
    survey: Survey, table: Table, unconfirmed: Mapping[str, Sequence[ProbeTarget]], elapsed_s: float
) -> list[list[ProbeTarget]]:
    """Each host's targets. `unconfirmed` has the plans that agents have not yet reported on."""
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
    # A power of two, so that a host joining seldom changes everyone's plan.
    slow = targets(max(PROBE_EVERY_S, 2 ** math.ceil(math.log2(count / LANDMARK_ANSWERS_PER_S))))
    return [
        [slow[landmark] for landmark in search.landmarks if landmark != host]
        + [usual[peer] for peer in sorted(peers)]
        for host, peers in enumerate(search.run(swapping=elapsed_s / SWAP_EVERY_S))
    ]


class _NeighbourSearch:
    """One round: each host keeps its nearest targets and tries a few that may be nearer."""

    def __init__(
        self, survey: Survey, table: Table, unconfirmed: Mapping[str, Sequence[ProbeTarget]]
    ) -> None:
        self._survey, self._table, self._unconfirmed = survey, table, unconfirmed
        self._random = np.random.default_rng(table.measurements.version)
        self._usable = survey.present & ~np.array([host.udp_blocked for host in survey.hosts])
        self.landmarks = _landmarks(table.names, self._usable.tolist())
        self._room = limits.PROBE_TARGETS - LANDMARKS
        self._peers: list[set[int]] = [set() for _ in survey.hosts]
        self._probers = [0] * len(survey.hosts)
        self._expected_us = _flattering_estimates(table)

    def run(self, swapping: float) -> list[set[int]]:
        """Of the hosts whose budget is full, the share `swapping` trade some targets in."""
        for host, successor in _ring(self._survey):
            self._add(host, successor)
        ready = [host for host in range(len(self._peers)) if self._is_ready(host)]
        keen = [h for h in ready if not self._is_full(h) or self._random.random() < swapping]
        searching = set(self._random.permutation(keen)[:_SEARCHES_PER_ROUND].tolist())
        for host in range(len(self._peers)):
            self._keep_targets(host, self._room - _SWAPS_PER_ROUND * (host in searching))
        scout = Scout(self._table, self._usable, self.landmarks, self._random)
        for host in sorted(searching):
            goal = min(self._room, len(self._peers[host]) + _NEW_PER_ROUND)
            for peer in scout.candidates(host, at_random=self._is_full(host)):
                if self._add(host, peer):
                    scout.will_probe(host, peer)
                if len(self._peers[host]) >= goal:
                    break
        return self._peers

    def _is_full(self, host: int) -> bool:
        return len(self._survey.probers[host].peers) > limits.PROBE_TARGETS - _SWAPS_PER_ROUND

    def _is_ready(self, host: int) -> bool:
        """Whether it has reported on all of its last plan."""
        prober = self._survey.probers[host]
        busy = prober.pending or prober.node in self._unconfirmed
        return bool(self._usable[host] and prober.peers and not busy)

    def _add(self, host: int, peer: int) -> bool:
        peers = self._peers[host]
        fits = len(peers) < self._room and self._probers[peer] < MOST_PROBERS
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
        # A pair that is dropped gets an estimate. So keep those that the estimate would flatter,
        # and above all those that are broken.
        rtts = self._table.matrix[host, peers]
        rtts[np.flatnonzero(rtts == UNREACHABLE)[:_BROKEN_KEPT]] = 0
        expected = self._expected_us.get(host, {})
        rtts = np.minimum(rtts, [expected.get(peer, math.inf) for peer in peers.tolist()])
        for peer in peers[rtts.argsort(kind="stable")].tolist():
            if len(self._peers[host]) < most:
                self._add(host, peer)


def _flattering_estimates(table: Table) -> dict[int, dict[int, float]]:
    """By host and peer, the estimates that measurement has shown to be too low."""
    links, expected = table.measurements.links, dict[int, dict[int, float]]()
    low = table.expected_us < links.rtt_us
    columns = (column[low].tolist() for column in (links.a, links.b, table.expected_us))
    for a, b, rtt in zip(*columns, strict=True):
        expected.setdefault(a, {})[b] = expected.setdefault(b, {})[a] = rtt
    return expected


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

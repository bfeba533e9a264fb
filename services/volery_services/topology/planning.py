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
from volery.topology.measurements import UNREACHABLE
from volery.topology.messages import PROBE_EVERY_S, Target
from volery.topology.table import Table
from volery_services.topology.scouting import Scout
from volery_services.topology.survey import Survey

ALL_PAIRS_HOSTS = 2 * limits.PROBE_TARGETS + 1
LANDMARKS = 8
MOST_PROBERS = 2 * limits.PROBE_TARGETS
"""How many hosts may probe one host at the usual pace."""
LANDMARK_ANSWERS_PER_S = 50

_NEW_PER_ROUND = 6
_SWAPS_PER_ROUND = 2
_BROKEN_KEPT = 8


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
        self._seed = seed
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
        scout = Scout(self._table, self._usable, self.landmarks, self._seed)
        for host in searching:
            goal = min(self._room, len(self._peers[host]) + _NEW_PER_ROUND)
            for peer in scout.candidates(host):
                if self._add(host, peer):
                    scout.will_probe(host, peer)
                if len(self._peers[host]) >= goal:
                    break
        return self._peers

    def _add(self, host: int, peer: int) -> bool:
        peers = self._peers[host]
        fits = len(peers) < self._room and self._probers[peer] < MOST_PROBERS
        if added := fits and peer != host and peer not in peers and peer not in self.landmarks:
            peers.add(peer)
            self._probers[peer] += 1
        return added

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

"""Keeps the latest report of each node. This module is pure: time is an argument."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from volery import limits
from volery.messages.topology import REPORT_EVERY_S, RttReport, Sample
from volery.topology.measurements import Floats

FORGET_AFTER_S = 60.0
LONGEST_PERIOD_S = 20.0
_MISSED_REPORTS = 3
_LEAST_RTT_US = 0.1
_OLDEST_S = 10 * 365 * 86400


@dataclass(frozen=True, slots=True, eq=False)
class NodeEntry:
    """A node's latest report, with only its valid samples, in a compact form."""

    node: str
    report: RttReport
    heard_at: float
    peers: tuple[str, ...]
    """The hosts that it has found either reachable or silent."""
    readings: Floats
    """A row for each peer: round trip (NaN if it never answered), age, loss, and 1 if silent."""
    pending: tuple[str, ...]
    """The hosts that it has begun to probe, with no result yet."""

    @property
    def period_s(self) -> float:
        return min(self.report.every_s, LONGEST_PERIOD_S)

    def is_present(self, now: float) -> bool:
        return now - self.heard_at < _MISSED_REPORTS * self.period_s

    def signature(self) -> object:
        """Return the parts of the report whose change calls for an early snapshot."""
        report, silent = self.report, self.readings[:, 3].tolist()
        return report.host, report.address, report.port, set(zip(self.peers, silent, strict=True))


class Roster:
    def __init__(self, now: float) -> None:
        self.members: dict[str, NodeEntry] = {}
        self.has_changes = True
        self._nodes_on = Counter[str]()
        self._listening_since = now

    def hear(self, node: str, report: RttReport, now: float) -> NodeEntry | None:
        """Store a node's report and return its entry, or None if the node is beyond the limits."""
        former = self.members.get(node)
        is_full = former is None and len(self.members) >= limits.TOPOLOGY_NODES
        if is_full or len(node) > limits.HOST_CHARACTERS:
            return None
        moved = former is None or former.report.host != report.host
        if moved and self._nodes_on[report.host] >= limits.NODES_PER_HOST:
            return None
        self._remove(node)
        member = self.members[node] = _member(node, report, now)
        self._nodes_on[report.host] += 1
        self.has_changes |= former is None or former.signature() != member.signature()
        return member

    def restart_silence(self, now: float) -> None:
        """Count all silence from `now`, since the service may have missed reports."""
        self._listening_since = now

    def is_settled(self, now: float) -> bool:
        """Return whether every running agent has had time to report, so a snapshot is complete."""
        # Agents that have no plan yet belong to a new cluster, which has no distances to lose.
        listened_s = now - self._listening_since
        if listened_s > LONGEST_PERIOD_S + 1:
            return True
        periods = [m.period_s for m in self.members.values() if m.report.plan]
        if self.members and not periods:
            self._listening_since = -math.inf
            return True
        return listened_s > max(periods, default=REPORT_EVERY_S) + 1

    def forget_silent_nodes(self, now: float) -> None:
        for member in list(self.members.values()):
            if now - max(member.heard_at, self._listening_since) >= FORGET_AFTER_S:
                self._remove(member.node)

    def _remove(self, node: str) -> None:
        if member := self.members.pop(node, None):
            self._nodes_on[host := member.report.host] -= 1
            if not self._nodes_on[host]:
                del self._nodes_on[host]


def _member(node: str, report: RttReport, now: float) -> NodeEntry:
    samples = {s.host: s for s in report.samples if s.host != report.host and _is_valid(s)}
    decided = [s for s in samples.values() if s.silent or s.rtt_us is not None]
    rows = [(s.rtt_us or math.nan, s.age_s, s.loss, s.silent) for s in decided]
    bus_rtt_us = report.bus_rtt_us if _is_round_trip(report.bus_rtt_us) else None
    return NodeEntry(
        node,
        report.model_copy(update={"samples": (), "bus_rtt_us": bus_rtt_us}),
        now,
        peers=tuple(sample.host for sample in decided),
        readings=np.array(rows, np.float32).reshape(-1, 4),
        pending=tuple(s.host for s in samples.values() if not s.silent and s.rtt_us is None),
    )


def _is_valid(sample: Sample) -> bool:
    # NaN fails every comparison.
    in_range = 0 <= sample.age_s <= _OLDEST_S and 0 <= sample.loss <= 1
    return in_range and (sample.rtt_us is None or _is_round_trip(sample.rtt_us))


def _is_round_trip(rtt_us: float | None) -> bool:
    return rtt_us is not None and _LEAST_RTT_US <= rtt_us <= limits.RTT_US

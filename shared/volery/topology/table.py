"""Builds the full distance matrix from the probed pairs, estimating the pairs that nobody probed.

The estimates are deterministic, so every holder of the same measurements gets the same matrix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from volery.messages.topology import Distance, Host
from volery.topology.measurements import (
    UNKNOWN,
    UNREACHABLE,
    Floats,
    IndexArray,
    Links,
    Measurements,
    plain,
)

_BLOCK_ROWS = 32
_FRESH_S = 30

# These round trips are assumed from rack and zone labels, for hosts that cannot be probed.
_IN_A_RACK_US = 100
_ACROSS_RACKS_US = 500
_ACROSS_ZONES_US = 2_000


@dataclass(frozen=True, eq=False)
class DistanceTable:
    measurements: Measurements
    padded: Floats
    """The matrix, with an extra last row and column of `UNKNOWN` that stand for any other host."""
    expected_us: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    """For each probed link, the estimate that it would have had without its own measurement."""

    def __post_init__(self) -> None:
        self.padded.flags.writeable = False

    @classmethod
    def of(cls, measurements: Measurements) -> Self:
        """Return the table for these measurements, with an estimate for each unprobed pair."""
        hosts, links = measurements.hosts, measurements.links
        padded = blank_matrix(len(hosts))
        matrix = padded[:-1, :-1]
        if len(links) < len(hosts) * (len(hosts) - 1) // 2:
            _estimate_by_detours(matrix, links.working)
            _mark_partitions(matrix, links)
            _estimate_by_bus(matrix, hosts)
        expected_us = matrix[links.a, links.b]
        _restore_measured(matrix, links)
        return cls(measurements, padded, expected_us)

    @cached_property
    def conservative(self) -> Floats:
        """`padded` with doubtful estimates raised. Placement chooses hosts by this matrix."""
        return _raise_estimates(self.padded, self.measurements.links, self.expected_us)

    @cached_property
    def worst_case(self) -> Floats:
        """`conservative` without trusting rack and zone labels. `--within` is tested on it."""
        return _ignore_labels(self.conservative, self.measurements.hosts)

    @property
    def matrix(self) -> Floats:
        return self.padded[:-1, :-1]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(host.name for host in self.measurements.hosts)

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def indices(self, hosts: Iterable[str]) -> IndexArray:
        index, unknown = self.index, len(self.names)
        return np.array([index.get(host, unknown) for host in hosts], np.intp)

    def distance(self, a: int, b: int) -> Distance:
        rtt, hosts, links = self.padded[a, b], self.measurements.hosts, self.measurements.links
        if rtt == UNKNOWN:
            return Distance(rtt_us=None, source="unknown")
        rtt_us = None if rtt == UNREACHABLE else plain(rtt)
        if (at := links.find(a, b)) is not None:
            return Distance(
                rtt_us=rtt_us,
                source="unreachable" if rtt_us is None else "measured",
                age_s=plain(links.age_s[at]),
                loss=plain(links.loss[at]),
            )
        if rtt_us is None:
            return Distance(rtt_us=None, source="unreachable")
        if a == b or self.measurements.taken_at is None:
            return Distance(rtt_us=rtt_us, source="measured")
        by_bus = hosts[a].udp_blocked or hosts[b].udp_blocked
        return Distance(rtt_us=rtt_us, source="estimated", basis="bus" if by_bus else "detour")


def blank_matrix(hosts: int) -> Floats:
    """Return a padded matrix for this many hosts, in which every pair is `UNKNOWN`."""
    matrix = np.full((hosts + 1, hosts + 1), UNKNOWN, np.float32)
    np.fill_diagonal(matrix[:hosts, :hosts], 0)
    return matrix


def _raise_estimates(padded: Floats, links: Links, expected_us: Floats) -> Floats:
    """Scale up each estimate by the worst ratio of measured to expected that either host has.

    A detour bounds a distance only if routing is sensible, as in a data centre, where this changes
    little. On the Internet a direct route can take ten times as long as a detour, and a search for
    the closest hosts would pick exactly the estimates that are too low.
    """
    stretch = np.ones(len(padded), np.float32)
    ratios = np.where(links.rtt_us < UNREACHABLE, links.rtt_us, 0) / expected_us
    np.maximum.at(stretch, links.a, ratios)
    np.maximum.at(stretch, links.b, ratios)
    if stretch.max() == 1:
        return padded
    stretched = padded.copy()
    for row, own in zip(stretched, stretch, strict=True):
        np.multiply(row, np.maximum(stretch, own), out=row, where=row < UNKNOWN)
    _restore_measured(stretched[:-1, :-1], links)
    return stretched


def _ignore_labels(padded: Floats, hosts: Sequence[Host]) -> Floats:
    """Raise the distances of hosts without UDP to at least the round trip through the bus."""
    blocked = [index for index, host in enumerate(hosts) if host.udp_blocked]
    if not blocked:
        return padded
    padded, to_bus = padded.copy(), _to_bus(hosts)
    matrix = padded[:-1, :-1]
    for index in blocked:
        through_bus = np.minimum(to_bus + to_bus[index], UNKNOWN)
        matrix[index] = matrix[:, index] = np.maximum(matrix[index], through_bus)
    np.fill_diagonal(matrix, 0)
    return padded


def _restore_measured(matrix: Floats, links: Links) -> None:
    matrix[links.a, links.b] = matrix[links.b, links.a] = links.rtt_us
    np.fill_diagonal(matrix, 0)


def _estimate_by_detours(matrix: Floats, links: Links) -> None:
    """Estimate each pair as its shortest path through a third host that has measured both."""
    via, ends = np.concatenate((links.a, links.b)), np.concatenate((links.b, links.a))
    order = np.argsort(via, kind="stable")
    ends, rtts = ends[order], np.tile(links.rtt_us, 2)[order]
    bounds = np.searchsorted(via[order], np.arange(len(matrix) + 1))
    landmarks = []
    for start, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
        peers, legs = ends[start:stop], rtts[start:stop]
        if len(peers) > len(matrix) // 4:  # Whole rows are cheaper than that many scattered cells.
            landmarks.append(np.full(len(matrix), UNKNOWN))
            landmarks[-1][peers] = legs
        else:
            cells = peers[:, None], peers
            matrix[cells] = np.minimum(matrix[cells], legs[:, None] + legs)
    for start in range(0, len(matrix), _BLOCK_ROWS):
        block = matrix[start : start + _BLOCK_ROWS]
        for legs in landmarks:
            np.minimum(block, legs[start : start + _BLOCK_ROWS, None] + legs, out=block)


def _mark_partitions(matrix: Floats, links: Links) -> None:
    """Mark two connected components as mutually unreachable if a probe between them has failed."""
    broken = links.broken
    if not len(broken):
        return
    # A landmark host is seldom probed, so its last answer may be from before the partition.
    fresh = links[(links.rtt_us < UNREACHABLE) & (links.age_s < _FRESH_S)]
    _, component = np.unique(_components(len(matrix), fresh), return_inverse=True)
    cut = np.zeros((component.max() + 1,) * 2, bool)
    a, b = component[broken.a], component[broken.b]
    cut[a, b] = cut[b, a] = True
    np.fill_diagonal(cut, False)
    for host in np.flatnonzero(np.isin(component, cut.nonzero()[0])):
        matrix[host, cut[component[host]][component]] = UNREACHABLE


def _components(hosts: int, links: Links) -> IndexArray:
    """Label each host with the lowest host that it is connected to."""
    label = np.arange(hosts)
    while (label[links.a] != label[links.b]).any():
        np.minimum.at(label, links.a, label[links.b])
        np.minimum.at(label, links.b, label[links.a])
        label = label[label]
    return label


def _estimate_by_bus(matrix: Floats, hosts: Sequence[Host]) -> None:
    """Estimate distances to hosts without UDP as the trip through the bus, clamped by labels."""
    blocked = [index for index, host in enumerate(hosts) if host.udp_blocked]
    if not blocked:
        return
    to_bus = _to_bus(hosts)
    zone, rack = _numbered([h.zone for h in hosts]), _numbered([h.rack for h in hosts])
    for index in blocked:
        row = np.minimum(to_bus + to_bus[index], UNKNOWN)
        same_zone, other_zone = _compare_labels(zone, index)
        same_rack, other_rack = _compare_labels(rack, index)
        np.maximum(row, _ACROSS_RACKS_US, out=row, where=other_rack)
        np.minimum(row, _IN_A_RACK_US, out=row, where=same_rack & ~other_zone)
        np.minimum(row, _ACROSS_ZONES_US, out=row, where=same_zone)
        np.maximum(row, _ACROSS_ZONES_US, out=row, where=other_zone)
        matrix[index] = matrix[:, index] = row


def _to_bus(hosts: Sequence[Host]) -> Floats:
    return np.array([host.bus_rtt_us or UNKNOWN for host in hosts], np.float32)


def _numbered(labels: Sequence[str | None]) -> IndexArray:
    numbers: dict[str | None, int] = {None: 0}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.intp)


def _compare_labels(labels: IndexArray, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the hosts with the same label as `index`, and with a different label."""
    both_labelled = (labels > 0) & (labels[index] > 0)
    return both_labelled & (labels == labels[index]), both_labelled & (labels != labels[index])

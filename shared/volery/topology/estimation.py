"""Fills in the pairs that nobody probed. Every holder of a snapshot gets the same result."""

from collections.abc import Sequence

import numpy as np

from volery.messages.topology import Host
from volery.topology.measurements import (
    UNKNOWN,
    UNREACHABLE,
    Floats,
    Indices,
    Links,
    Measurements,
)

_BLOCK_ROWS = 32
_FRESH_S = 30

# What labels say about a round trip, where nothing better is known.
_IN_A_RACK_US = 100
_ACROSS_RACKS_US = 500
_ACROSS_ZONES_US = 2_000


def blank_matrix(hosts: int) -> Floats:
    """All unknown, with one spare row and column that stand for any host not in it."""
    matrix = np.full((hosts + 1, hosts + 1), UNKNOWN, np.float32)
    np.fill_diagonal(matrix[:hosts, :hosts], 0)
    return matrix


def complete(measurements: Measurements) -> tuple[Floats, Floats]:
    """The distance of every pair: as probed, or else the best that the probed pairs imply.

    Also returns, for each link, the estimate that it would have got had it not been probed.
    """
    hosts, links = measurements.hosts, measurements.links
    padded = blank_matrix(len(hosts))
    matrix = padded[:-1, :-1]
    if len(links) < len(hosts) * (len(hosts) - 1) // 2:
        _take_detours(matrix, links.working)
        _spread_partitions(matrix, links)
        _go_by_the_bus(matrix, hosts)
    expected_us = matrix[links.a, links.b]
    _overlay(matrix, links)
    return padded, expected_us


def cautious(padded: Floats, links: Links, expected_us: Floats) -> Floats:
    """Each estimate, stretched by the most that either host's measurements have exceeded theirs.

    A detour bounds a distance only if routes are sensible. In a data centre they are, and this
    changes little. On the Internet a direct route can take ten times as long as a detour, and a
    search for the closest hosts would pick out exactly the estimates that are too low.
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
    _overlay(stretched[:-1, :-1], links)
    return stretched


def without_hearsay(padded: Floats, hosts: Sequence[Host]) -> Floats:
    """With no host closer than the way through the bus if only its labels say so."""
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


def _overlay(matrix: Floats, links: Links) -> None:
    matrix[links.a, links.b] = matrix[links.b, links.a] = links.rtt_us
    np.fill_diagonal(matrix, 0)


def _take_detours(matrix: Floats, links: Links) -> None:
    """Give each pair its shortest path through one host that has measured both."""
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


def _spread_partitions(matrix: Floats, links: Links) -> None:
    """Where every probe between two islands fails, so would the probes that were not sent."""
    broken = links.broken
    if not len(broken):
        return
    # A landmark is probed seldom, so its last answer may be from before the partition.
    fresh = links[(links.rtt_us < UNREACHABLE) & (links.age_s < _FRESH_S)]
    _, island = np.unique(_islands(len(matrix), fresh), return_inverse=True)
    cut = np.zeros((island.max() + 1,) * 2, bool)
    cut[island[broken.a], island[broken.b]] = cut[island[broken.b], island[broken.a]] = True
    np.fill_diagonal(cut, False)
    for host in np.flatnonzero(np.isin(island, cut.nonzero()[0])):
        matrix[host, cut[island[host]][island]] = UNREACHABLE


def _islands(hosts: int, links: Links) -> Indices:
    """Label each host with the lowest host that it is connected to."""
    label = np.arange(hosts)
    while (label[links.a] != label[links.b]).any():
        np.minimum.at(label, links.a, label[links.b])
        np.minimum.at(label, links.b, label[links.a])
        label = label[label]
    return label


def _go_by_the_bus(matrix: Floats, hosts: Sequence[Host]) -> None:
    """For hosts without UDP: the way through the bus, held to what the labels make plausible."""
    blocked = [index for index, host in enumerate(hosts) if host.udp_blocked]
    if not blocked:
        return
    to_bus = _to_bus(hosts)
    zone, rack = _numbered([h.zone for h in hosts]), _numbered([h.rack for h in hosts])
    for index in blocked:
        row = np.minimum(to_bus + to_bus[index], UNKNOWN)
        same_zone, other_zone = _compare(zone, index)
        same_rack, other_rack = _compare(rack, index)
        np.maximum(row, _ACROSS_RACKS_US, out=row, where=other_rack)
        np.minimum(row, _IN_A_RACK_US, out=row, where=same_rack & ~other_zone)
        np.minimum(row, _ACROSS_ZONES_US, out=row, where=same_zone)
        np.maximum(row, _ACROSS_ZONES_US, out=row, where=other_zone)
        matrix[index] = matrix[:, index] = row


def _to_bus(hosts: Sequence[Host]) -> Floats:
    return np.array([host.bus_rtt_us or UNKNOWN for host in hosts], np.float32)


def _numbered(labels: Sequence[str | None]) -> Indices:
    numbers: dict[str | None, int] = {None: 0}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.intp)


def _compare(labels: Indices, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Who has the same label as a host, and who another. A missing label is neither."""
    both_labelled = (labels > 0) & (labels[index] > 0)
    return both_labelled & (labels == labels[index]), both_labelled & (labels != labels[index])

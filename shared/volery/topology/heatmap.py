"""Summarises any part of a snapshot as a grid of bounded size, for the `heatmap` verb.

Hosts are ordered by the cluster tree. If there are too many for a row each, neighbours share a
*band*. Where possible, a band ends at a *fork*, which is where the tree branches.
"""

import itertools
import re
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from volery.messages.topology import Axis, Band, Fork, Heatmap, HeatmapRequest
from volery.topology.clustering import HostGroup
from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats, IndexArray
from volery.topology.outline import cluster_tree
from volery.topology.snapshot import Topology, table_of
from volery.topology.table import DistanceTable

BANDS = 64
_SAMPLE = 128

Counts = NDArray[np.int64]


class _Layout(NamedTuple):
    order: IndexArray
    forks: list[Fork]
    """The fork between each host in `order` and the next."""
    cluster_of: dict[str, str]


_layouts = weakref.WeakKeyDictionary[Topology, _Layout]()


def heatmap(topology: Topology, request: HeatmapRequest) -> Heatmap:
    table = table_of(topology)
    layout = _layouts.get(topology) or _layouts.setdefault(topology, _lay_out(topology))
    row_edges = _band_edges(table, layout, request.rows)
    column_edges = _band_edges(table, layout, request.columns)
    rows, columns = (
        [layout.order[start:stop] for start, stop in itertools.pairwise(edges)]
        for edges in (row_edges, column_edges)
    )
    row_of, column_of = _band_of(table, rows), _band_of(table, columns)
    shape, everyone = (len(rows), len(columns)), np.arange(len(table.names))
    pairs = np.outer(list(map(len, rows)), list(map(len, columns))).astype(np.int64)
    pairs -= _tally(row_of[everyone], column_of[everyone], shape)
    total_us, unreachable, unknown = _sums(table.matrix, rows, column_of, shape)
    known = pairs - unreachable - unknown
    links = table.measurements.links.working
    ones, others = np.concatenate((links.a, links.b)), np.concatenate((links.b, links.a))
    is_live = table.measurements.taken_at is not None
    measured = _tally(row_of[ones], column_of[others], shape) if is_live else known
    return Heatmap(
        taken_at=table.measurements.taken_at,
        hosts=len(table.names),
        clusters=len(set(layout.cluster_of.values())),
        rows=_axis(table, layout, row_edges, request.marked),
        columns=_axis(table, layout, column_edges, request.marked),
        rtt_us=[
            round(total / count, 1) if count else None
            for total, count in zip(total_us.ravel().tolist(), known.ravel().tolist(), strict=True)
        ],
        pairs=pairs.ravel().tolist(),
        measured=measured.ravel().tolist(),
        unreachable=unreachable.ravel().tolist(),
        unknown=unknown.ravel().tolist(),
    )


def _lay_out(topology: Topology) -> _Layout:
    table = table_of(topology)
    order: list[int] = []
    forks: list[Fork] = []

    def walk(group: HostGroup, depth: int) -> None:
        fork = Fork(depth=depth, rtt_us=_median_across(table.matrix, group))
        for number, part in enumerate(group.parts):
            forks.extend([fork] * (number > 0))
            walk(part, depth + 1)
        if not group.parts:
            order.extend(sorted(group.members, key=lambda host: _natural_key(table.names[host])))
            forks.extend([fork] * (len(group.members) - 1))

    walk(cluster_tree(topology), 0)
    cluster_of = {host: name for name, hosts in topology.clusters().items() for host in hosts}
    return _Layout(np.array(order, np.intp), forks, cluster_of)


def _natural_key(name: str) -> str:
    """Return a sort key under which n2 comes before n10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


def _median_across(matrix: Floats, group: HostGroup) -> float | None:
    """Estimate the median round trip between a group's parts, from a sample of its hosts."""
    parts = [part.members for part in group.parts] or [[host] for host in group.members]
    hosts = [(host, number) for number, part in enumerate(parts) for host in part]
    if len(hosts) < 2:
        return None
    picks = np.linspace(0, len(hosts) - 1, min(len(hosts), _SAMPLE)).astype(np.intp)
    sample, part_of = np.array(hosts)[picks].T
    rtts = matrix[np.ix_(sample, sample)][part_of[:, None] < part_of]
    known = rtts[rtts < UNKNOWN]
    return round(float(np.median(known)), 1) if len(known) else None


def _band_edges(table: DistanceTable, layout: _Layout, window: tuple[str, str] | None) -> list[int]:
    """Return the position in `layout.order` where each band starts, and where the last one ends."""
    start, stop = 0, len(layout.order)
    if window and all(host in table.index for host in window):
        ends = np.flatnonzero(np.isin(layout.order, table.indices(window))).tolist()
        start, stop = ends[0], ends[-1] + 1
    if stop - start <= BANDS:
        return list(range(start, stop + 1))
    step = (stop - start) / BANDS

    def best_near(even: float) -> int:
        nearby = range(int(even - step / 2) + 1, int(even + step / 2) + 1)
        return min(nearby, key=lambda edge: (layout.forks[edge - 1].depth, abs(edge - even)))

    return [start, *(best_near(start + number * step) for number in range(1, BANDS)), stop]


def _axis(table: DistanceTable, layout: _Layout, edges: list[int], marked: frozenset[str]) -> Axis:
    bands = []
    for start, stop in itertools.pairwise(edges):
        names = [table.names[host] for host in layout.order[start:stop].tolist()]
        clusters = set(map(layout.cluster_of.get, names))
        bands.append(
            Band(
                first=names[0],
                last=names[-1],
                hosts=len(names),
                cluster=clusters.pop() if len(clusters) == 1 else None,
                marked=len(marked.intersection(names)),
            )
        )
    return Axis(bands=bands, forks=[layout.forks[edge - 1] for edge in edges[1:-1]])


def _band_of(table: DistanceTable, bands: list[IndexArray]) -> IndexArray:
    """Return each host's band. Hosts outside the window get an extra band, which `_tally` drops."""
    band_of = np.full(len(table.names), len(bands), np.intp)
    for number, hosts in enumerate(bands):
        band_of[hosts] = number
    return band_of


def _tally(rows: IndexArray, columns: IndexArray, shape: tuple[int, int]) -> Counts:
    """Count the (row band, column band) pairs that fall in each cell."""
    height, width = shape[0] + 1, shape[1] + 1
    counts = np.bincount(rows * width + columns, minlength=height * width)
    return counts.reshape(height, width)[:-1, :-1]


def _sums(
    matrix: Floats, rows: list[IndexArray], column_of: IndexArray, shape: tuple[int, int]
) -> tuple[NDArray[np.float64], Counts, Counts]:
    """Return three grids: the sum of known round trips, and the unreachable and unknown counts."""
    sums = np.zeros((3, *shape))
    for number, hosts in enumerate(rows):
        block = matrix[hosts]
        by_host = [block.sum(axis=0)]
        if by_host[0].max() >= UNKNOWN:
            gaps = (np.count_nonzero(block == gap, axis=0) for gap in (UNREACHABLE, UNKNOWN))
            by_host = [block.sum(axis=0, where=block < UNKNOWN), *gaps]
        for kind, values in enumerate(by_host):
            sums[kind, number] = np.bincount(column_of, values, shape[1] + 1)[:-1]
    return sums[0], sums[1].astype(np.int64), sums[2].astype(np.int64)

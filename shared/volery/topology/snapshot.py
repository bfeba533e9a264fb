"""Defines `Topology`, the public view of the network's distances at one moment."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from volery.errors import VoleryError
from volery.messages.topology import Closest, Distance, Host, Linkage
from volery.topology import clustering, selection
from volery.topology.measurements import UNKNOWN, Measurements
from volery.topology.table import DistanceTable, blank_matrix

__all__ = ["Distance", "Topology"]


class Topology:
    """An immutable snapshot of the round-trip times between hosts, in microseconds.

    Any method that takes a host's name also accepts one of its addresses or node names.
    """

    def __init__(self, table: DistanceTable) -> None:
        self._table = table

    @classmethod
    def empty(cls) -> Self:
        return cls.from_matrix([])

    @classmethod
    def from_matrix(
        cls,
        rows: Sequence[Sequence[float | None]] | NDArray[np.floating],
        hosts: Sequence[str] | None = None,
    ) -> Self:
        """Build a snapshot from round trips. None or infinity is unreachable, and NaN unknown.

        If a pair's two directions differ, the larger counts. Host names default to "0", "1", ...
        """
        names = [str(index) for index in range(len(rows))] if hosts is None else list(hosts)
        if any(len(row) != len(rows) for row in rows):
            raise VoleryError("invalid", "the matrix must have as many columns as rows")
        if not len(rows) == len(names) == len(set(names)):
            raise VoleryError("invalid", "each row of the matrix needs a host name of its own")
        if not isinstance(rows, np.ndarray):
            rows = [[np.inf if rtt is None else rtt for rtt in row] for row in rows]
        given = np.asarray(rows, np.float32).reshape(len(names), len(names))
        if (given < 0).any():
            raise VoleryError("invalid", "a round trip cannot be negative")
        padded = blank_matrix(len(names))
        matrix = np.fmax(given, given.T, out=padded[:-1, :-1])
        matrix[np.isnan(matrix)] = UNKNOWN
        np.fill_diagonal(matrix, 0)
        return cls(DistanceTable(Measurements(tuple(Host(name=name) for name in names)), padded))

    def __repr__(self) -> str:
        return f"<Topology of {len(self.hosts)} hosts, version {self.version}>"

    @property
    def version(self) -> int:
        """A number that rises with each snapshot of a live cluster. It is 0 for a matrix."""
        return self._table.measurements.version

    @property
    def hosts(self) -> tuple[str, ...]:
        return self._table.names

    def knows(self, name: str) -> bool:
        return name in self._table.index or name in self._aliases

    def host_of(self, name: str) -> str:
        return self.hosts[self._find(name)]

    def same_host(self, a: str, b: str) -> bool:
        return self._find(a) == self._find(b)

    def distance(self, a: str, b: str) -> Distance:
        """Return the distance between two hosts. Raise `not_found` for an unknown name."""
        return self._table.distance(self._find(a), self._find(b))

    def distances(self, name: str) -> dict[str, Distance]:
        """Return the distance from one host to each other host, by name."""
        origin = self._find(name)
        return {
            host: self._table.distance(origin, index)
            for index, host in enumerate(self.hosts)
            if index != origin
        }

    def clusters(self) -> dict[str, list[str]]:
        """Return the natural clusters by their lasting names. A host joins one once measured."""
        if self._table.measurements.taken_at is not None:
            return self._table.measurements.clusters()
        groups = self._named(clustering.natural(self._table.matrix))
        return {f"c{number}": hosts for number, hosts in enumerate(groups, start=1)}

    def clusterize(self, k: int | None = None, linkage: Linkage = "avg") -> list[list[str]]:
        """Merge the closest groups until `k` are left. Without `k`, return the natural clusters.

        Groups with an unreachable pair between them never merge, so more than `k` may be left.
        """
        if linkage not in clustering.LINKAGES:
            raise VoleryError("invalid", "linkage: expected min, max or avg")
        if k is None:
            named = self.clusters().values()
            return [*named, *([host] for host in sorted(set(self.hosts).difference(*named)))]
        _check_count(k)
        return self._named(clustering.merge_to_k(k, self._table.matrix, linkage))

    def closest(self, k: int, within_us: float | None = None) -> Closest:
        """Return the `k` hosts that a job would get if all were free, or raise `not_found`."""
        _check_count(k)
        if k > len(self.hosts):
            raise VoleryError("not_found", f"{k} hosts were asked for, of {len(self.hosts)} known")
        offers = [selection.HostOffer(host, 1, 1) for host in self.hosts]
        found = selection.select(self._table, offers, selection.HostRequest(k, within_us=within_us))
        if isinstance(found, selection.Shortfall):
            raise VoleryError("not_found", found.reason.replace(" free host", " host"))
        return Closest(
            hosts=list(found.ranks_on), diameter_us=found.diameter_us, estimated=found.estimated
        )

    @cached_property
    def _aliases(self) -> dict[str, list[int]]:
        aliases = defaultdict(list)
        for index, host in enumerate(self._table.measurements.hosts):
            for alias in {*host.nodes, *host.addresses}:
                aliases[alias].append(index)
        return dict(aliases)

    def _find(self, name: str) -> int:
        if (index := self._table.index.get(name)) is not None:
            return index
        match self._aliases.get(name, []):
            case [index]:
                return index
            case []:
                raise VoleryError("not_found", f"no host, node or address {name!r} is known")
            case several:
                message = f"{name!r} belongs to {len(several)} hosts; name one of them"
                raise VoleryError("invalid", message)

    def _named(self, groups: list[list[int]]) -> list[list[str]]:
        return [[self.hosts[index] for index in group] for group in groups]


def table_of(topology: Topology) -> DistanceTable:
    """Return a snapshot's matrices. This is a function so that it stays out of the public API."""
    return topology._table


def to_nearest(topology: Topology, hosts: Sequence[str], anchors: Sequence[str]) -> list[float]:
    """Return each host's round trip to the nearest anchor. Unknown, then unreachable, sort last."""
    table = topology._table
    nearest = np.full(len(table.conservative), np.inf, np.float32)
    for row in table.indices(anchors):
        np.minimum(nearest, table.conservative[row], out=nearest)
    rtts, anchor_set = np.minimum(nearest[table.indices(hosts)], 2 * UNKNOWN).tolist(), set(anchors)
    return [0 if host in anchor_set else rtt for host, rtt in zip(hosts, rtts, strict=True)]


def spanning_tree(
    topology: Topology, hosts: Sequence[str]
) -> Iterator[tuple[str, str, float | None]]:
    """Yield (host, host, round trip) for each edge of a minimum spanning tree, by Prim's method.

    scipy's version would need the whole square matrix, and treats a distance of 0 as no edge.
    """
    table = topology._table
    rows = table.indices(hosts)
    gap = np.full(len(hosts), np.inf)
    nearest, is_outside = np.zeros(len(hosts), np.intp), np.ones(len(hosts), np.bool_)
    newest = 0
    for _ in hosts[1:]:
        is_outside[newest] = False
        distances = np.minimum(table.conservative[rows[newest], rows], 2 * UNKNOWN)
        is_closer = distances < gap
        gap[is_closer], nearest[is_closer] = distances[is_closer], newest
        newest = int(np.where(is_outside, gap, np.inf).argmin())
        rtt_us = float(gap[newest]) if gap[newest] < UNKNOWN else None
        yield hosts[nearest[newest]], hosts[newest], rtt_us


def _check_count(k: int) -> None:
    if k < 1:
        raise VoleryError("invalid", "k: must be at least 1")

"""The network at one moment, and the questions that it answers."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from volery.errors import VoleryError
from volery.messages.topology import Closest, Distance, Host, Linkage
from volery.topology import clustering, estimation, selection
from volery.topology.measurements import UNKNOWN, Measurements
from volery.topology.table import Table

__all__ = ["Distance", "Topology"]


class Topology:
    """An immutable snapshot of the distances between hosts, in microseconds.

    Wherever a host is named, the name of one of its nodes or one of its addresses does as well.
    """

    def __init__(self, table: Table) -> None:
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
        """From round trips in microseconds, with None or infinity for unreachable, NaN for unknown.

        Where a pair's two directions differ, the larger counts. Hosts default to "0", "1", ...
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
        padded = estimation.blank_matrix(len(names))
        matrix = np.fmax(given, given.T, out=padded[:-1, :-1])
        matrix[np.isnan(matrix)] = UNKNOWN
        np.fill_diagonal(matrix, 0)
        return cls(Table(Measurements(tuple(Host(name=name) for name in names)), padded))

    def __repr__(self) -> str:
        return f"<Topology of {len(self.hosts)} hosts, version {self.version}>"

    @property
    def version(self) -> int:
        """Rises with each snapshot of a live cluster. It is 0 for a matrix."""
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
        """Raises `not_found` for a name that the snapshot does not know."""
        return self._table.distance(self._find(a), self._find(b))

    def distances(self, name: str) -> dict[str, Distance]:
        """From one host to each of the others."""
        origin = self._find(name)
        return {
            host: self._table.distance(origin, index)
            for index, host in enumerate(self.hosts)
            if index != origin
        }

    def clusters(self) -> dict[str, list[str]]:
        """The natural clusters by name. Live names last, and a host gets one once measured."""
        if self._table.measurements.taken_at is not None:
            return self._table.measurements.clusters()
        groups = self._named(clustering.natural(self._table.matrix))
        return {f"c{number}": hosts for number, hosts in enumerate(groups, start=1)}

    def clusterize(self, k: int | None = None, linkage: Linkage = "avg") -> list[list[str]]:
        """Merge the closest groups until `k` are left. With no `k`, the natural clusters.

        Groups with an unreachable pair between them never merge, so more than `k` may be left.
        """
        if linkage not in clustering.LINKAGES:
            raise VoleryError("invalid", "linkage: expected min, max or avg")
        if k is None:
            named = self.clusters().values()
            return [*named, *([host] for host in sorted(set(self.hosts).difference(*named)))]
        _check_count(k)
        return self._named(clustering.into(k, self._table.matrix, linkage))

    def closest(self, k: int, within_us: float | None = None) -> Closest:
        """The `k` hosts that a job would get if all were free. Raises `not_found` if none do."""
        _check_count(k)
        if k > len(self.hosts):
            raise VoleryError("not_found", f"{k} hosts were asked for, of {len(self.hosts)} known")
        offers = [selection.Offer(host, 1, 1) for host in self.hosts]
        found = selection.select(self._table, offers, selection.Demand(k, within_us=within_us))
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


def _check_count(k: int) -> None:
    if k < 1:
        raise VoleryError("invalid", "k: must be at least 1")

"""Holds the probed pairs behind a snapshot, and converts them to and from bus pages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volery import limits
from volery.messages.topology import Host, LinkColumns, Page
from volery.wire import encode

Floats = NDArray[np.float32]
IndexArray = NDArray[np.intp]

# These are larger than any real distance, so code that minimises needs no special case for them.
UNKNOWN = np.float32(1e30)
UNREACHABLE = np.float32(np.inf)

_LINKS_PER_PAGE = 8_000
_HOST_BYTES_PER_PAGE = 128 * limits.KIB


@dataclass(frozen=True, eq=False)
class Links:
    """The probed pairs, as columns. Each pair of indices appears once, sorted, with `a < b`."""

    a: IndexArray
    b: IndexArray
    rtt_us: Floats
    age_s: Floats
    loss: Floats

    @classmethod
    def of(
        cls,
        a: ArrayLike = (),
        b: ArrayLike = (),
        rtt_us: ArrayLike = (),
        age_s: ArrayLike = (),
        loss: ArrayLike = (),
    ) -> Self:
        ends = (np.asarray(column, np.intp) for column in (a, b))
        readings = (np.asarray(column, np.float32) for column in (rtt_us, age_s, loss))
        return cls(*ends, *readings)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, which: slice | IndexArray | NDArray[np.bool_]) -> "Links":
        return Links.of(*(column[which] for column in self.columns))

    @property
    def columns(self) -> tuple[IndexArray, IndexArray, Floats, Floats, Floats]:
        return self.a, self.b, self.rtt_us, self.age_s, self.loss

    @property
    def working(self) -> "Links":
        return self[self.rtt_us < UNREACHABLE]

    @property
    def broken(self) -> "Links":
        return self[self.rtt_us == UNREACHABLE]

    def find(self, one: int, other: int) -> int | None:
        low, high = sorted((one, other))
        start, stop = np.searchsorted(self.a, (low, low + 1))
        at = int(start + np.searchsorted(self.b[start:stop], high))
        return at if at < stop and self.b[at] == high else None


@dataclass(frozen=True, eq=False)
class Measurements:
    hosts: tuple[Host, ...] = ()
    links: Links = field(default_factory=Links.of)
    version: int = 0
    taken_at: float | None = None
    """The wall time of the snapshot. None if it was made from a matrix, whose age is unknown."""

    def clusters(self) -> dict[str, list[str]]:
        members: dict[str, list[str]] = {}
        for host in self.hosts:
            if host.cluster:
                members.setdefault(host.cluster, []).append(host.name)
        return members

    def broken_pairs(self) -> list[tuple[str, str]]:
        broken, hosts = self.links.broken, self.hosts
        ends = zip(broken.a.tolist(), broken.b.tolist(), strict=True)
        return [(hosts[a].name, hosts[b].name) for a, b in ends]

    def to_pages(self) -> list[Page]:
        """Split the data into pages that fit a bus message and decode quickly on an event loop."""
        hosts = list(_paginate_hosts(self.hosts))
        starts = range(0, len(self.links), _LINKS_PER_PAGE)
        links = [_to_columns(self.links[start : start + _LINKS_PER_PAGE]) for start in starts]
        count = max(len(hosts), len(links))
        return [
            Page(
                version=self.version,
                taken_at=self.taken_at or 0,
                pages=count,
                hosts=hosts[number] if number < len(hosts) else (),
                links=links[number] if number < len(links) else LinkColumns(),
            )
            for number in range(count)
        ]

    @classmethod
    def from_pages(cls, pages: Sequence[Page]) -> Self:
        parts = [_from_columns(page.links).columns for page in pages]
        links = Links.of(*(np.concatenate(column) for column in zip(*parts, strict=True)))
        hosts = tuple(host for page in pages for host in page.hosts)
        return cls(hosts, links, pages[0].version, pages[0].taken_at)


def plain(value: np.floating | float) -> float:
    """Convert a 32-bit float to its shortest decimal value: 0.1, not 0.10000000149."""
    return float(str(np.float32(value)))


def _paginate_hosts(hosts: Sequence[Host]) -> Iterator[tuple[Host, ...]]:
    start = size = 0
    for stop, host in enumerate(hosts):
        if size >= _HOST_BYTES_PER_PAGE:
            yield tuple(hosts[start:stop])
            start, size = stop, 0
        size += len(encode(host))
    yield tuple(hosts[start:])


def _to_columns(links: Links) -> LinkColumns:
    def rounded(column: Floats, digits: int) -> list[float]:
        return list(column.astype(float).round(digits).tolist())

    return LinkColumns(
        a=links.a.tolist(),
        b=links.b.tolist(),
        rtt_us=[None if rtt == math.inf else rtt for rtt in rounded(links.rtt_us, 1)],
        age_s=rounded(links.age_s, 1),
        loss=rounded(links.loss, 2),
    )


def _from_columns(columns: LinkColumns) -> Links:
    rtt_us = [math.inf if rtt is None else rtt for rtt in columns.rtt_us]
    return Links.of(columns.a, columns.b, rtt_us, columns.age_s, columns.loss)

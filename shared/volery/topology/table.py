"""A snapshot's distances by host index: the form that the algorithms work on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from volery.messages.topology import Distance
from volery.topology import estimation
from volery.topology.measurements import (
    UNKNOWN,
    UNREACHABLE,
    Floats,
    Indices,
    Measurements,
    plain,
)


class Spread(NamedTuple):
    """How far apart some hosts are, and how well that is known."""

    diameter_us: float | None
    measured_at: float | None
    estimated: bool


@dataclass(frozen=True, eq=False)
class Table:
    measurements: Measurements
    padded: Floats
    """The matrix, and a last row and column of unknowns that stand for any other host."""
    expected_us: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    """For each link, what the estimate would be without it."""

    def __post_init__(self) -> None:
        self.padded.flags.writeable = False

    @classmethod
    def of(cls, measurements: Measurements) -> Self:
        return cls(measurements, *estimation.complete(measurements))

    @cached_property
    def cautious(self) -> Floats:
        """As `padded`, with doubtful estimates raised: what hosts are chosen by."""
        return estimation.cautious(self.padded, self.measurements.links, self.expected_us)

    @cached_property
    def at_worst(self) -> Floats:
        """As `cautious`, without taking labels at their word: what a bound is held against."""
        return estimation.without_hearsay(self.cautious, self.measurements.hosts)

    @property
    def matrix(self) -> Floats:
        return self.padded[:-1, :-1]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(host.name for host in self.measurements.hosts)

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def indices(self, hosts: Iterable[str]) -> Indices:
        index, stranger = self.index, len(self.names)
        return np.array([index.get(host, stranger) for host in hosts], np.intp)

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

    def spread(self, members: Indices) -> Spread:
        if len(members) < 2:
            return Spread(0.0, None, False)
        widest = self.padded[np.ix_(members, members)].max()
        diameter_us = plain(widest) if widest < UNKNOWN else None
        links, taken_at = self.measurements.links, self.measurements.taken_at
        if taken_at is None:
            return Spread(diameter_us, None, False)
        chosen = np.zeros(len(self.padded), bool)
        chosen[members] = True
        ages = links.age_s[chosen[links.a] & chosen[links.b]]
        if len(ages) < len(members) * (len(members) - 1) // 2:
            return Spread(diameter_us, None, diameter_us is not None)
        return Spread(diameter_us, taken_at - float(ages.max()), False)

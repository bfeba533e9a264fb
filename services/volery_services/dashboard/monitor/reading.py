"""What the monitor knows at one moment. What it has not heard lately is left out, never kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from volery.messages.overview import Figures, Use
from volery.messages.statistics import Statistics
from volery.topology.measurements import Measurements

ROLES = ("scheduler", "detector", "store", "topology")
STORES = ("files", "output", "disk")

_PERCENTILES = {"min": 0, "median": 50, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Network:
    clusters: Mapping[str, list[str]] = field(default_factory=dict)
    """The hosts of each."""
    working_pairs: int = 0
    broken: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of hosts."""
    nodes_on: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By host."""
    rtt_s: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By `within` or `between` clusters, and by statistic."""

    @classmethod
    def of(cls, measured: Measurements) -> Self:
        hosts, working, broken = measured.hosts, measured.links.working, measured.links.broken
        cluster = np.array([host.cluster or "" for host in hosts])
        is_within = (cluster[working.a] == cluster[working.b]) & (cluster[working.a] != "")
        scopes = {"within": working.rtt_us[is_within], "between": working.rtt_us[~is_within]}
        ends = zip(broken.a.tolist(), broken.b.tolist(), strict=True)
        return cls(
            clusters=measured.clusters(),
            working_pairs=len(working),
            broken=[(hosts[a].name, hosts[b].name) for a, b in ends],
            nodes_on={host.name: host.nodes for host in hosts},
            rtt_s={
                (scope, statistic): round(float(np.percentile(rtt_us, percentile)) / 1e6, 7)
                for scope, rtt_us in scopes.items()
                for statistic, percentile in _PERCENTILES.items()
                if len(rtt_us)
            },
        )


@dataclass(frozen=True)
class Reading:
    census: Statistics | None = None
    is_counting: bool = False
    """The scheduler answers, if only that its census is not yet whole."""
    network: Network | None = None
    leaders: Mapping[str, str | None] = field(default_factory=dict)
    """None for a role that is known to have no leader."""
    leader_changes: Mapping[str, int] = field(default_factory=dict)
    stores: Mapping[str, Use] = field(default_factory=dict)
    lately_silent: frozenset[str] = frozenset()
    """Nodes whose broken paths may only mean that they are, or have been, down."""

    @property
    def figures(self) -> Figures | None:
        return self.census.figures if self.census else None

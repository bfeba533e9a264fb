"""What the monitor knows about the cluster at one moment. Stale information is left out."""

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
    """A summary of the topology's measurements."""

    clusters: Mapping[str, list[str]] = field(default_factory=dict)
    """The hosts of each cluster, by the cluster's name."""
    working_pairs: int = 0
    broken: list[tuple[str, str]] = field(default_factory=list)
    """The pairs of hosts that cannot reach each other."""
    nodes_on: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of the nodes on each host."""
    rtt_s: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """Round-trip times, by scope (`within` or `between` clusters) and by statistic."""

    @classmethod
    def of(cls, measured: Measurements) -> Self:
        hosts, working = measured.hosts, measured.links.working
        cluster = np.array([host.cluster or "" for host in hosts])
        is_within = (cluster[working.a] == cluster[working.b]) & (cluster[working.a] != "")
        scopes = {"within": working.rtt_us[is_within], "between": working.rtt_us[~is_within]}
        return cls(
            clusters=measured.clusters(),
            working_pairs=len(working),
            broken=measured.broken_pairs(),
            nodes_on={host.name: host.nodes for host in hosts},
            rtt_s={
                (scope, statistic): round(float(np.percentile(rtt_us, percentile)) / 1e6, 7)
                for scope, rtt_us in scopes.items()
                for statistic, percentile in _PERCENTILES.items()
                if len(rtt_us)
            },
        )


@dataclass(frozen=True)
class Observation:
    stats: Statistics | None = None
    scheduler_answers: bool = False
    """Whether the scheduler has replied lately, even if its statistics are not complete yet."""
    network: Network | None = None
    leaders: Mapping[str, str | None] = field(default_factory=dict)
    """The leader of each role. None means that it has none, and a missing role is unknown."""
    leader_changes: Mapping[str, int] = field(default_factory=dict)
    stores: Mapping[str, Use] = field(default_factory=dict)
    lately_silent: frozenset[str] = frozenset()
    """Nodes that are or recently were silent, so their broken paths prove no partition."""

    @property
    def figures(self) -> Figures | None:
        return self.stats.figures if self.stats else None

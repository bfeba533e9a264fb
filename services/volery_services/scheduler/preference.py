"""Of the nodes that have room for a rank, which suits it best."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from volery.topology.nearness import to_nearest
from volery.topology.snapshot import Topology
from volery_services.scheduler import resources
from volery_services.scheduler.fit import Fit
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.nodes import Node
from volery_services.scheduler.state import State

_COMPARED = 16
"""Nodes that one rank is held against, so that placing costs the same in any size of cluster."""
_MAPS_KEPT = 64


class Remoteness(NamedTuple):
    """From the data sets that a job prefers."""

    missing: int = 0
    rtt_us: float = 0


_AT_HOME = Remoteness()


class Preference:
    def __init__(self, state: State, pack: bool) -> None:
        self._state = state
        self._pack = pack
        self._maps: dict[tuple[str, ...], dict[str, Remoteness]] = {}
        self._topology = Topology.empty()

    def forget(self, topology: Topology) -> None:
        """Call when the nodes or the distances have changed."""
        self._maps, self._topology = {}, topology

    def best(self, fit: Fit) -> Node | None:
        job, state = fit.job, self._state
        for nodes in self._shortlists(job):
            if found := list(itertools.islice(filter(fit.now, nodes), _COMPARED)):
                holders = (
                    state.nodes[name] for name in state.holders.get(job.spec.files or "", ())
                )
                found += itertools.islice(filter(fit.now, holders), _COMPARED)
                return found[0] if len(found) == 1 else min(found, key=lambda n: self.key(job, n))
        return None

    def key(self, job: Job, node: Node) -> tuple[Remoteness, int, float, bool]:
        """The lowest is best: near its data, wasting no GPUs, spread or packed, files at hand."""
        load = self._state.loads[node.name]
        fullness = resources.fullness(load.offered, load.free, job.asked, with_rank=self._pack)
        return (
            self.remoteness(job).get(node.name, _AT_HOME),
            len(load.special),
            -fullness if self._pack else fullness,
            job.spec.files not in node.condition.cached,
        )

    def remoteness(self, job: Job) -> dict[str, Remoteness]:
        """By node, the nearest first."""
        if (wanted := job.spec.prefer_data) and wanted not in self._maps:
            if len(self._maps) >= _MAPS_KEPT:
                del self._maps[next(iter(self._maps))]
            self._maps[wanted] = self._survey(wanted)
        return self._maps.get(wanted, {})

    def _shortlists(self, job: Job) -> Iterable[Iterable[Node]]:
        """A later list is looked at only if the earlier ones have no room."""
        state = self._state
        if job.spec.prefer_data:
            return [(state.open[name] for name in self.remoteness(job) if name in state.open)]
        kinds = sorted((special for special in state.open_with if special >= job.special), key=len)
        by_last_use = reversed if self._pack else iter
        return (by_last_use(state.open_with[special].values()) for special in kinds)

    def _survey(self, wanted: tuple[str, ...]) -> dict[str, Remoteness]:
        profiles = [node.profile for node in self._state.nodes.values()]
        hosts = [profile.host for profile in profiles]
        holders = ([p.host for p in profiles if name in p.data] for name in wanted)
        distances = [to_nearest(self._topology, hosts, anchors) for anchors in holders if anchors]
        found = {
            name: Remoteness(len(set(wanted) - set(profile.data)), sum(rtts))
            for name, profile, *rtts in zip(self._state.nodes, profiles, *distances, strict=True)
        }
        return dict(sorted(found.items(), key=lambda item: item[1]))

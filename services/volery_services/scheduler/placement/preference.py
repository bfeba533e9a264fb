"""Of the nodes that have room for a rank, which suits it best."""

import itertools
from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from volery.topology.nearness import to_nearest
from volery.topology.snapshot import Topology
from volery_services.scheduler.placement.fit import Fit
from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node

_COMPARED, _SMALL = 16, 64
"""Nodes that one rank is held against while few are open. Among many, the better of two will do."""
_LISTS_KEPT = 256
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
        self._candidates: dict[Hashable, list[deque[Node]]] = {}
        """By needs, the nodes that may have room, until any node gains some."""
        self._as_of = state.openings

    def forget(self, topology: Topology) -> None:
        """Call when the nodes or the distances have changed."""
        self._maps, self._candidates, self._topology = {}, {}, topology

    def best(self, fit: Fit) -> Node | None:
        job, state = fit.job, self._state
        is_small = len(state.open) <= _SMALL or job.spec.prefer_data
        for candidates in self._candidates_for(job):
            if found := self._first_few(candidates, fit, _COMPARED if is_small else 2):
                if holders := state.holders.get(job.spec.files or ""):
                    nodes = map(state.nodes.__getitem__, holders)
                    found += itertools.islice(filter(fit.now, nodes), _COMPARED)
                return found[0] if len(found) == 1 else min(found, key=partial(self.key, job))
        return None

    def has_no_candidates(self, job: Job) -> bool:
        """Whether earlier looks have ruled out every node."""
        known = self._candidates.get(job.needs) if self._as_of == self._state.openings else None
        return known is not None and not any(known)

    def key(self, job: Job, node: Node) -> tuple[Remoteness, int, bool, float, bool]:
        """The lowest is best.

        It is near its data, wastes no GPUs, leaves empty nodes to other users, is spread or packed,
        and has its files at hand.
        """
        load = self._state.loads[node.name]
        fullness = resources.fullness(load.offered, load.free, job.asked, with_rank=self._pack)
        return (
            self.remoteness(job).get(node.name, _AT_HOME),
            len(load.special),
            sharing.locks_others_out(self._state, node, job.user),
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

    def _candidates_for(self, job: Job) -> list[deque[Node]]:
        """A later list is looked at only if the earlier ones have no room."""
        state = self._state
        if self._as_of != state.openings or len(self._candidates) > _LISTS_KEPT:
            self._candidates, self._as_of = {}, state.openings
        if (lists := self._candidates.get(job.needs)) is not None:
            return lists
        if job.spec.prefer_data:
            lists = [deque(state.open[name] for name in self.remoteness(job) if name in state.open)]
        else:
            kinds = sorted((kind for kind in state.open_with if kind >= job.special), key=len)
            by_last_use = reversed if self._pack else iter
            lists = [deque(by_last_use(state.open_with[kind].values())) for kind in kinds]
        return self._candidates.setdefault(job.needs, lists)

    def _first_few(self, candidates: deque[Node], fit: Fit, most: int) -> list[Node]:
        """Nodes that are too full are struck off, so that each is passed over only once."""
        found: list[Node] = []
        seen: list[Node] = []
        while candidates and len(found) < most:
            if fit.now(node := candidates.popleft()):
                found.append(node)
            elif node.name not in fit.kept and node.name not in fit.barred:
                continue
            seen.append(node)
        if self._pack or fit.job.spec.prefer_data:
            candidates.extendleft(reversed(seen))
        else:
            candidates.extend(seen)
        return found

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

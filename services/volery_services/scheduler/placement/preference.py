"""Chooses the best node among those that have room for a rank."""

import copy
import itertools
from collections import deque
from functools import partial
from typing import NamedTuple, Self

from volery.topology.snapshot import Topology, to_nearest
from volery_services.scheduler.placement.fit import Fit
from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.nodes import Node
from volery_services.scheduler.state.requirements import Requirements

_NODES_COMPARED, _SMALL_CLUSTER = 16, 64
"""Compare 16 nodes for preferred data or while at most 64 are open, and otherwise only two."""
_LISTS_KEPT = 256
_MAPS_KEPT = 64


class DataDistance(NamedTuple):
    """How many preferred data sets a node lacks, and the summed round trips to their holders."""

    missing: int = 0
    rtt_us: float = 0


_LOCAL = DataDistance()


class Preference:
    def __init__(self, state: State, pack: bool) -> None:
        self._state = state
        self._pack = pack
        self._distances: dict[tuple[str, ...], dict[str, DataDistance]] = {}
        self._topology = Topology.empty()
        self._candidates: dict[Requirements, list[deque[Node]]] = {}
        """The nodes that may still have room. The lists hold until any node gains room."""
        self._as_of = state.openings

    def dry_copy(self, needs: Requirements) -> Self:
        """Return a copy with its own candidate lists for `needs`, since `best` rotates them."""
        dry = copy.copy(self)
        lists = self._candidates.get(needs)
        dry._candidates = {} if lists is None else {needs: [nodes.copy() for nodes in lists]}
        dry._distances = dict(self._distances)
        return dry

    def reset(self, topology: Topology) -> None:
        """Drop all caches. Call this when the nodes or the distances have changed."""
        self._distances, self._candidates, self._topology = {}, {}, topology

    def forget_borrowers(self) -> None:
        """Drop the lists of jobs that may borrow. Each pass decides anew what is lent."""
        self._candidates = {k: lists for k, lists in self._candidates.items() if not k.may_borrow}

    def best(self, fit: Fit, files: str | None) -> Node | None:
        """Return the best of a few nodes that have room for one rank, or None if none has."""
        needs, state = fit.needs, self._state
        is_small = len(state.open) <= _SMALL_CLUSTER or needs.preferred_data
        for candidates in self._candidates_for(fit):
            if found := self._first_few(candidates, fit, _NODES_COMPARED if is_small else 2):
                if cached_on := state.cached_on.get(needs.image or files or ""):
                    nodes = map(state.nodes.__getitem__, cached_on)
                    found += itertools.islice(filter(fit.now, nodes), _NODES_COMPARED)
                key = partial(self.key, needs, files)
                return found[0] if len(found) == 1 else min(found, key=key)
        return None

    def has_no_candidates(self, needs: Requirements) -> bool:
        """Return whether earlier calls of `best` have ruled out every node."""
        known = self._candidates.get(needs) if self._as_of == self._state.openings else None
        return known is not None and not any(known)

    def key(self, needs: Requirements, files: str | None, node: Node) -> tuple[object, ...]:
        """Return a sort key for the node, which is lowest for the best one.

        In order of importance, the best node is near the data, is of the best kind, leaves empty
        nodes to other users, has the image, is the emptiest (or with `pack` the fullest), and has
        `files` cached.
        """
        load = self._state.loads[node.name]
        used = resources.fullness(load.offered, load.free, needs.per_rank, with_rank=self._pack)
        return (
            self.data_distances(needs).get(node.name, _LOCAL) if needs.preferred_data else _LOCAL,
            load.kind.sort_key(needs.team),
            sharing.locks_others_out(self._state, node, needs.user),
            needs.image is not None and needs.image not in node.condition.cached,
            -used if self._pack else used,
            files not in node.condition.cached,
        )

    def data_distances(self, needs: Requirements) -> dict[str, DataDistance]:
        """Return each node's distance from the preferred data sets, nearest first."""
        if (wanted := needs.preferred_data) not in self._distances:
            if len(self._distances) >= _MAPS_KEPT:
                del self._distances[next(iter(self._distances))]
            self._distances[wanted] = self._measure(wanted)
        return self._distances[wanted]

    def _candidates_for(self, fit: Fit) -> list[deque[Node]]:
        """Return lists of open nodes to try in turn. The best kind of node leads."""
        state, needs = self._state, fit.needs
        if self._as_of != state.openings or len(self._candidates) > _LISTS_KEPT:
            self._candidates, self._as_of = {}, state.openings
        if (lists := self._candidates.get(needs)) is not None:
            return lists
        if needs.preferred_data:
            lists = [deque(filter(None, map(state.open.get, self.data_distances(needs))))]
        else:
            kinds = [kind for kind in state.open_with if kind.suits(needs)]
            if fit.withheld:
                kinds = [
                    kind
                    for kind in kinds
                    if not kind.is_foreign_to(needs.team)
                    or not state.open_with[kind].keys() <= fit.withheld
                ]
            kinds.sort(key=lambda kind: kind.sort_key(needs.team))
            by_last_use = reversed if self._pack else iter
            lists = [deque(by_last_use(state.open_with[kind].values())) for kind in kinds]
        # A host that has too many of a service's replicas now may have too few after the next.
        return lists if needs.service else self._candidates.setdefault(needs, lists)

    def _first_few(self, candidates: deque[Node], fit: Fit, most: int) -> list[Node]:
        """Return up to `most` nodes that fit. Remove full ones, so each is checked only once."""
        found: list[Node] = []
        seen: list[Node] = []
        while candidates and len(found) < most:
            if fit.now(node := candidates.popleft()):
                found.append(node)
            elif node.name not in fit.reserved and node.name not in fit.barred:
                continue
            seen.append(node)
        if self._pack or fit.needs.preferred_data:
            candidates.extendleft(reversed(seen))
        else:
            candidates.extend(seen)
        return found

    def _measure(self, wanted: tuple[str, ...]) -> dict[str, DataDistance]:
        profiles = [node.profile for node in self._state.nodes.values()]
        hosts = [profile.host for profile in profiles]
        holders = ([p.host for p in profiles if name in p.data] for name in wanted)
        distances = [to_nearest(self._topology, hosts, anchors) for anchors in holders if anchors]
        found = {
            name: DataDistance(len(set(wanted) - set(profile.data)), sum(rtts))
            for name, profile, *rtts in zip(self._state.nodes, profiles, *distances, strict=True)
        }
        return dict(sorted(found.items(), key=lambda item: item[1]))

"""Describes each pool by what a new node of it would offer, and says which would suit a task."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from volery import limits
from volery.messages.features import Feature
from volery.messages.pools import PoolSettings
from volery.messages.profile import Sharing, StoredProfile
from volery_services.scheduler.lifecycle import quotas
from volery_services.scheduler.placement.fit import Fit
from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.node_kinds import NodeKind
from volery_services.scheduler.state.nodes import Liveness, Node
from volery_services.scheduler.state.requirements import Requirements

_SIZES = ("millicpus", "memory_bytes", "gpus", "disk_bytes")


class Pool(NamedTuple):
    name: str
    model: StoredProfile
    """What a new node of the pool would be like."""
    offered: resources.Amounts
    kind: NodeKind
    max_nodes: int | None
    """None unless the pool is declared, which says that an autoscaler grows it."""
    nodes: list[Node]
    """Those that are alive, and are not stopping."""

    @property
    def limit(self) -> int:
        return limits.NODES if self.max_nodes is None else self.max_nodes


class Pools:
    """The pools as they are until the next fact about a node."""

    def __init__(
        self, state: State, declared: Mapping[str, PoolSettings], seen: dict[str, StoredProfile]
    ) -> None:
        self.declared = declared
        self._state = state
        self._seen = seen
        """The largest node that each declared pool has had under this leader."""

    def renewed(self) -> "Pools":
        return Pools(self._state, self.declared, self._seen)

    @cached_property
    def all(self) -> dict[str, Pool]:
        members: dict[str, list[Node]] = {name: [] for name in self.declared}
        for node in self._state.nodes.values():
            if node.profile.pool in members or len(members) < limits.POOLS:
                members.setdefault(node.profile.pool, []).append(node)
        return {name: self._pool(name, nodes) for name, nodes in members.items()}

    def slots(self, pool: Pool, needs: Requirements) -> int:
        """Return how many of the task's ranks a new node of the pool would hold."""
        if not (slots := resources.ranks_within(pool.offered, needs.per_rank)) or self._refusal(
            pool, needs
        ):
            return 0
        return slots - slots % needs.ranks if needs.single_host else slots

    def obstacle(self, pool: Pool, needs: Requirements) -> str:
        """Say why new nodes of the pool would not start such a task."""
        if lacking := resources.lacking(pool.offered, needs.per_rank):
            return f"nodes with under {resources.describe(*lacking)}"
        if cause := self._refusal(pool, needs):
            return f"nodes {cause}"
        return f"at most {pool.limit} node(s), too few or too small for {needs.ranks} rank(s)"

    def to_grow_for(self, needs: Requirements) -> list[Pool]:
        """Return the pools that should grow for such tasks, in order.

        A task never grows a pool with GPUs that it would not use, if it fits a pool without them.
        """
        suited = [pool for pool in self.all.values() if pool.limit and self.slots(pool, needs)]
        fewest = min((len(pool.kind.special) for pool in suited), default=0)
        best = (pool for pool in suited if len(pool.kind.special) == fewest)
        return sorted(best, key=lambda it: (it.max_nodes is None, it.kind.sort_key(needs.team)))

    def awaited_by(self, needs: Requirements) -> Pool | None:
        """Return the declared pool whose growth would start such a task, if there is one."""
        for pool in self.to_grow_for(needs) if self.declared else ():
            has_room = pool.max_nodes is not None and len(pool.nodes) < pool.max_nodes
            if has_room and self.could_hold(pool, needs, self.missing_ranks(needs)):
                return pool
        return None

    def could_hold(self, pool: Pool, needs: Requirements, ranks: int) -> bool:
        """Return whether the pool at its largest has room for these ranks, beside its services."""
        if (spare := pool.limit - self.width(pool, needs, ranks)) >= len(pool.nodes):
            return True
        drained = (self._state.loads[node.name].drained for node in pool.nodes)
        return spare >= sum(not resources.ranks_within(room, needs.per_rank) for room in drained)

    def width(self, pool: Pool, needs: Requirements, ranks: int) -> int:
        """Return how many new nodes of the pool it takes to hold this many ranks of one task."""
        return ranks if needs.one_per_host else math.ceil(ranks / self.slots(pool, needs))

    def missing_ranks(self, needs: Requirements) -> int:
        """Return how many ranks of a waiting task have no room on nodes that are there to stay."""
        if needs.ranks == 1 or needs.single_host:
            return needs.ranks
        state, growing = self._state, {pool.name for pool in self.to_grow_for(needs)[:1]}
        staying = (
            node
            for node in state.open_for(needs)
            if node.profile.pool not in growing or state.has_own_work(node.name)
        )
        return self.ranks_without_room(needs, staying)

    def ranks_without_room(self, needs: Requirements, nodes: Iterable[Node]) -> int:
        fit = Fit(self._state, needs)
        offers = fit.offers(nodes, fit.now)
        room = len(offers) if needs.one_per_host else sum(offer.slots for offer in offers)
        return max(needs.ranks - room, 0)

    def _refusal(self, pool: Pool, needs: Requirements) -> str | None:
        if pool.kind.is_foreign_to(needs.team):  # No pool grows for a borrower.
            return f"reserved for team {pool.model.team}"
        if needs.exclusive and quotas.could_never_hold(self._state, needs, pool.offered):
            return "that are larger than its limit, which counts them whole"
        return needs.unmet_by(pool.model) or sharing.refusal(self._state, pool.model, needs.user)

    def _pool(self, name: str, known: list[Node]) -> Pool:
        nodes = [n for n in known if n.liveness is not Liveness.FAILED and not n.condition.leaving]
        settings = self.declared.get(name)
        model = self._model_of(name, settings, nodes) if settings else _like(nodes or known)
        most = settings.max_nodes if settings else None
        return Pool(name, model, resources.offered_by(model), NodeKind.of(model), most, nodes)

    def _model_of(self, name: str, settings: PoolSettings, nodes: list[Node]) -> StoredProfile:
        if nodes:
            model = _like(nodes).model_copy(update={"team": settings.team, "lend": settings.lend})
            self._seen[name] = max(model, self._seen.get(name, model), key=_size)
            return model
        # If the declaration promises too much, the pool must not grow for the same job for ever.
        model = _as_declared(name, settings)
        seen = self._seen.get(name, model)
        known = {it: min(getattr(model, it), getattr(seen, it)) for it in _SIZES}
        if seen.image_problem:
            known |= {"features": seen.features, "image_problem": seen.image_problem}
        return model.model_copy(update=known)


def _size(profile: StoredProfile) -> tuple[int, int, int]:
    return profile.gpus, profile.millicpus, profile.memory_bytes


def _as_declared(name: str, settings: PoolSettings) -> StoredProfile:
    return StoredProfile(
        host="",
        address="",
        millicpus=round(settings.cpus * 1000),
        memory_bytes=settings.memory,
        disk_bytes=settings.disk,
        pool=name,
        sharing=Sharing.ISOLATED,
        features=tuple(Feature),
        **settings.model_dump(include={"gpus", "resources", "labels", "data", "team", "lend"}),
    )


def _like(nodes: list[Node]) -> StoredProfile:
    """Return the largest node's profile, with only the labels, data and team that all have."""
    profiles = [node.profile for node in nodes]
    largest = max(profiles, key=_size)
    labels = {
        k: v for k, v in largest.labels.items() if all(p.labels.get(k) == v for p in profiles)
    }
    data = tuple(name for name in largest.data if all(name in it.data for it in profiles))
    team = largest.team if all(it.team == largest.team for it in profiles) else None
    return largest.model_copy(update={"labels": labels, "data": data, "team": team})

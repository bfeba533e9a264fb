"""Keeps the statistics about nodes: totals by state, resource use, and the nodes in trouble."""

from collections import Counter
from typing import NamedTuple

from volery.messages.overview import Use
from volery.messages.status import NodeState
from volery_services.scheduler.state import resources, views
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.nodes import HoldCause, Liveness, Node
from volery_services.scheduler.state.resources import BANDWIDTH, CPUS, DISK, GPUS, MEMORY, Amounts

_NODES_PER_REQUEST = 2_500
_NAMED_RESOURCES = 16


class _Contribution(NamedTuple):
    """What one node currently contributes to the totals."""

    state: NodeState
    offered: Amounts
    free: Amounts


class NodeCounts:
    """Totals over all nodes, updated by recounting only the nodes that were added to `stale`."""

    def __init__(self, state: State) -> None:
        self.stale = set(state.nodes)
        self.states = Counter[NodeState]()
        self.silent: set[str] = set()
        self.failed: set[str] = set()
        self.quarantined: set[str] = set()
        self._state = state
        self._contributions: dict[str, _Contribution] = {}
        self._offered: dict[str, int] = {}
        self._free: dict[str, int] = {}
        self._exclusive_hosts: set[str] = set()

    def catch_up(self) -> bool:
        """Recount a bounded number of stale nodes, and return whether none is left."""
        before, self._exclusive_hosts = self._exclusive_hosts, set(self._state.exclusive)
        for host in before ^ self._exclusive_hosts:
            self.stale.update(self._state.hosts.get(host, ()))
        for _ in range(min(len(self.stale), _NODES_PER_REQUEST)):
            self.recount(self.stale.pop())
        return not self.stale

    def recount(self, name: str) -> None:
        for names in (self.stale, self.silent, self.failed, self.quarantined):
            names.discard(name)
        before, part = self._contributions.pop(name, None), None
        if node := self._state.nodes.get(name):
            self._note_trouble(node)
            part = self._contributions[name] = self._contribution_of(node)
        if part != before:  # Usually one task has just replaced another.
            self._add(before, -1)
            self._add(part, +1)

    def uses(self) -> dict[str, Use]:
        for kind in [kind for kind, amount in self._offered.items() if not amount]:
            del self._offered[kind], self._free[kind]
        plain = (CPUS, MEMORY, GPUS, DISK, BANDWIDTH)
        uses = {kind: self._use(kind) for kind in plain if kind in self._offered}
        offered, free = resources.named(self._offered), resources.named(self._free)
        for name in sorted(offered)[:_NAMED_RESOURCES]:
            uses[f"resource:{name}"] = Use(used=offered[name] - free[name], total=offered[name])
        return uses

    def _use(self, kind: str) -> Use:
        unit, offered = 1000 if kind == CPUS else 1, self._offered[kind]
        return Use(used=(offered - self._free[kind]) / unit, total=offered / unit)

    def _add(self, part: _Contribution | None, times: int) -> None:
        if part:
            self.states[part.state] += times
            resources.add(self._offered, part.offered.items(), times)
            resources.add(self._free, part.free.items(), times)

    def _contribution_of(self, node: Node) -> _Contribution:
        state, load = views.node_state(self._state, node)[0], self._state.loads[node.name]
        if state not in (NodeState.AVAILABLE, NodeState.BUSY):
            return _Contribution(state, {}, {})
        # A node that rejoined with less capacity may have a negative amount free.
        free = {kind: max(load.free[kind], 0) for kind in load.offered}
        if node.profile.host in self._state.exclusive:
            free[CPUS] = 0
        return _Contribution(state, load.offered, free)

    def _note_trouble(self, node: Node) -> None:
        """List the node as silent, failed or quarantined. An admin's own action is no failure."""
        is_revoked = self._state.head.directory.has_revoked("node", node.name)
        was_removed = node.condition.leaving or is_revoked
        if was_removed or node.liveness is not Liveness.HEARD:
            self.silent.add(node.name)
        if was_removed or node.hold_cause not in (None, HoldCause.QUARANTINE):
            return
        if node.liveness is Liveness.FAILED:
            self.failed.add(node.name)
        elif node.hold or node.condition.problem:
            self.quarantined.add(node.name)

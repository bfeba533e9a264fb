"""The census's totals over nodes, and the nodes that are in trouble."""

from collections import Counter
from typing import NamedTuple

from volery.messages.overview import Use
from volery.messages.status import NodeState
from volery_services.scheduler.lifecycle.attempts import QUARANTINED
from volery_services.scheduler.state import resources, views
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.nodes import Liveness, Node
from volery_services.scheduler.state.resources import BANDWIDTH, CPUS, DISK, GPUS, MEMORY, Amounts

_NODES_PER_TURN = 2_500
_NAMED_RESOURCES = 16


class _Part(NamedTuple):
    """What one node has been counted as."""

    state: NodeState
    offered: Amounts
    free: Amounts


class NodeCounts:
    """Only the nodes that are `stale` are looked at again."""

    def __init__(self, state: State) -> None:
        self.stale = set(state.nodes)
        self.states = Counter[NodeState]()
        self.silent: set[str] = set()
        self.failed: set[str] = set()
        self.quarantined: set[str] = set()
        self._state = state
        self._parts: dict[str, _Part] = {}
        self._offered: dict[str, int] = {}
        self._free: dict[str, int] = {}
        self._hosts_taken_whole: set[str] = set()

    def catch_up(self) -> bool:
        """Do a turn's worth, and say whether that was all."""
        before, self._hosts_taken_whole = self._hosts_taken_whole, set(self._state.exclusive)
        for host in before ^ self._hosts_taken_whole:
            self.stale.update(self._state.hosts.get(host, ()))
        for _ in range(min(len(self.stale), _NODES_PER_TURN)):
            self.recount(self.stale.pop())
        return not self.stale

    def recount(self, name: str) -> None:
        for names in (self.stale, self.silent, self.failed, self.quarantined):
            names.discard(name)
        before, part = self._parts.pop(name, None), None
        if node := self._state.nodes.get(name):
            self._note_trouble(node)
            part = self._parts[name] = self._part_of(node)
        if part != before:  # Mostly one task has only given way to the next.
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

    def _add(self, part: _Part | None, times: int) -> None:
        if part:
            self.states[part.state] += times
            resources.add(self._offered, part.offered, times)
            resources.add(self._free, part.free, times)

    def _part_of(self, node: Node) -> _Part:
        state, load = views.node_state(self._state, node)[0], self._state.loads[node.name]
        if state not in (NodeState.AVAILABLE, NodeState.BUSY):
            return _Part(state, {}, {})
        # A node that has come back smaller may have less than nothing free.
        free = {kind: max(load.free[kind], 0) for kind in load.offered}
        if node.profile.host in self._state.exclusive:
            free[CPUS] = 0
        return _Part(state, load.offered, free)

    def _note_trouble(self, node: Node) -> None:
        """What an admin has stopped, drained or revoked is no trouble."""
        is_let_go = node.condition.leaving or self._state.head.directory.has_revoked(
            "node", node.name
        )
        if is_let_go or node.liveness is not Liveness.HEARD:
            self.silent.add(node.name)
        if is_let_go or (node.hold and not node.hold.reason.startswith(QUARANTINED)):
            return
        if node.liveness is Liveness.FAILED:
            self.failed.add(node.name)
        elif node.hold or node.condition.problem:
            self.quarantined.add(node.name)

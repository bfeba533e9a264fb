"""The committees that nodes may hold, as the log and snapshots store them.

A node holds one committee. From when it is offered another until it reports that it has switched,
the scheduler must reckon with both.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from volery.messages.committee import Committee, Member, asker_id, majority_of, shared_key
from volery_services.scheduler.state.nodes import Liveness, Node


class StoredMember(NamedTuple):
    node: str
    identity: str
    address: str
    port: int
    secret: str

    def find_in(self, nodes: Mapping[str, Node]) -> Node | None:
        """Return the member's node, unless it is forgotten or another agent has taken its name."""
        node = nodes.get(self.node)
        return node if node and node.identity == self.identity else None


class StoredCommittee(NamedTuple):
    id: str
    window_s: float
    members: tuple[StoredMember, ...]

    @property
    def veto(self) -> int:
        """The number of members without whom there is no majority."""
        return len(self.members) - majority_of(len(self.members)) + 1

    def as_told_to(self, node: str) -> Committee:
        asker = asker_id(node)
        members = [
            Member(node=name, address=address, port=port, key=shared_key(secret, asker))
            for name, _, address, port, secret in self.members
        ]
        return Committee(id=self.id, node=node, window_s=self.window_s, members=members)


@dataclass(slots=True)
class Committees:
    by_id: dict[str, StoredCommittee] = field(default_factory=dict)
    """The current committee is last. An earlier one is kept while some node may hold it."""

    @property
    def current(self) -> StoredCommittee | None:
        return next(reversed(self.by_id.values()), None)

    @property
    def members(self) -> list[str]:
        return sorted({member.node for it in self.by_id.values() for member in it.members})

    def held_by(self, node: Node) -> list[StoredCommittee]:
        """Return the committees with whose word the node may be renewing its leases."""
        return [it for it in map(self.by_id.__getitem__, node.committees) if it.members]

    def may_confirm(self, node: Node, nodes: Mapping[str, Node]) -> bool:
        """Return whether too few members are heard to rule out that the others confirm the node."""
        for committee in self.held_by(node):
            members = (member.find_in(nodes) for member in committee.members)
            if sum(bool(it and it.liveness is Liveness.HEARD) for it in members) < committee.veto:
                return True
        return False

    def replace(self, committee: StoredCommittee, nodes: Iterable[Node]) -> None:
        self.by_id[committee.id] = committee
        needed = {committee.id}
        for node in nodes:
            self.offer(node)
            needed.update(node.committees)
        self.by_id = {key: it for key, it in self.by_id.items() if key in needed}

    def offer(self, node: Node) -> None:
        """Give the node the current committee, unless it has yet to take up an earlier offer."""
        is_ready = node.confirmer and node.liveness is not Liveness.FAILED
        if is_ready and (it := self.current) and len(node.committees) < 2:
            node.committees += [it.id] * (it.id not in node.committees)

    def on_reported(self, node: Node, position: int) -> None:
        """Stop reckoning with a node's earlier committee, if it says that it has left that."""
        held = node.committees[-1:] if node.confirmer else []
        if held != node.committees and node.condition.committee == next(iter(held), None):
            node.committees, node.switched_at = held, position
            self.offer(node)

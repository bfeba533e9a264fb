"""How many of a job's ranks a node can take, and if none, why not."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from volery.topology.selection import Offer, Selection
from volery.units import Size
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.nodes import Node
from volery_services.scheduler.resources import ranks_within
from volery_services.scheduler.state import State

Slots = Callable[[Node], int]


@dataclass(frozen=True, slots=True)
class Plan:
    nodes: list[str]
    """One for each rank."""
    diameter_us: float | None = None
    measured_at: float | None = None


class Fit:
    """One task's needs, held against the nodes as they are. `barred` nodes take none of it."""

    def __init__(self, state: State, job: Job, barred: Set[str] = frozenset()) -> None:
        self.job = job
        self._state = state
        self._spec = job.spec
        self._barred = barred
        replicas = job.running.values() if job.spec.service else ()
        self._replica_hosts = {attempt.ranks[0].host for attempt in replicas}

    def now(self, node: Node) -> int:
        if self._ruled_out(node) or self._host_is_taken(node):
            return 0
        return ranks_within(self._state.loads[node.name].free, self.job.asked)

    def once_drained(self, node: Node) -> int:
        """When the node's jobs have ended. Its services will not."""
        if self._ruled_out(node):
            return 0
        loads = self._state.loads
        if self._spec.exclusive and any(loads[n].has_services for n in self._on_host(node)):
            return 0
        return ranks_within(loads[node.name].drained, self.job.asked)

    def obstacle(self, node: Node) -> str | None:
        """Why `now` is 0, in words that follow a count of nodes."""
        spec, profile = self._spec, node.profile
        if spec.millicpus > profile.millicpus:
            return f"with under {spec.cpus:g} CPUs"
        if spec.memory > profile.memory_bytes:
            return f"with under {Size(spec.memory)} of memory"
        if cause := self._ruled_out(node):
            return cause
        return None if self.now(node) else "busy"

    def offers(self, nodes: Iterable[Node], slots: Slots) -> list[Offer]:
        """What each host offers, in the order in which its first node comes."""
        by_host: dict[str, int] = {}
        for node in nodes:
            if count := slots(node):
                by_host[node.profile.host] = by_host.get(node.profile.host, 0) + count
        hosts = self._state.hosts
        return [
            Offer(host, count, sum(n.profile.millicpus for n in hosts[host].values()) / 1000)
            for host, count in by_host.items()
        ]

    def suffice(self, offers: list[Offer]) -> bool:
        """Whether there is room for every rank, distances aside."""
        if self._spec.nodes:
            return len(offers) >= self._spec.nodes
        total = max if self._spec.single_host else sum
        return total([0, *(offer.slots for offer in offers)]) >= self._spec.rank_count

    def plan(self, selection: Selection, slots: Slots) -> Plan | None:
        """Put the ranks on the nodes of the chosen hosts, if they still fit there."""
        chosen: list[str] = []
        for host, count in selection.ranks_on.items():
            nodes = self._state.hosts.get(host, {}).values()
            places = [node.name for node in nodes for _ in range(min(count, slots(node)))]
            if len(places) < count:
                return None
            chosen += places[:count]
        return Plan(chosen, selection.diameter_us, selection.measured_at)

    def _ruled_out(self, node: Node) -> str | None:
        for label, value in self._spec.require.items():
            if node.profile.labels.get(label) != value:
                return f"without the label {label}={value}"
        if not node.takes_work:
            return "out of service"
        if node.profile.host in self._replica_hosts:
            return "on a host that has a replica already"
        return "kept for an earlier job" if node.name in self._barred else None

    def _host_is_taken(self, node: Node) -> bool:
        if self._spec.exclusive:
            return any(self._state.loads[name].ranks for name in self._on_host(node))
        return node.profile.host in self._state.exclusive

    def _on_host(self, node: Node) -> Iterable[str]:
        return self._state.hosts[node.profile.host]

"""How many of a job's ranks a node can take, and if none, why not."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field

from volery.topology.selection import Offer, Selection
from volery_services.scheduler.placement.free_resources import Rooms
from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node
from volery_services.scheduler.state.resources import ranks_within

Slots = Callable[[Node], int]

FREE = "free"


@dataclass(frozen=True, slots=True)
class Plan:
    nodes: list[str]
    """One for each rank."""
    diameter_us: float | None = None
    measured_at: float | None = None


@dataclass(frozen=True, slots=True)
class Kept:
    """A node is kept for a job that goes first. Others may have no more of it than `spare`."""

    job: int
    spare: dict[str, int] = field(default_factory=dict)
    user: str | None = None
    """The job's user. On a node that takes one user at a time, nothing is spare for any other."""


class Fit:
    """One task's needs, held against the nodes. `barred` nodes take none of it."""

    def __init__(
        self,
        state: State,
        job: Job,
        kept: Mapping[str, Kept] | None = None,
        barred: Set[str] = frozenset(),
    ) -> None:
        self.job = job
        self._state = state
        self._spec = job.spec
        self._is_selective = bool(job.spec.require or job.spec.require_data or job.features)
        self.kept = kept or {}
        self.barred = barred
        replicas = job.running.values() if job.spec.service else ()
        self._replica_hosts = {attempt.ranks[0].host for attempt in replicas}

    def now(self, node: Node) -> int:
        slots = ranks_within(self._state.loads[node.name].free, self.job.asked)
        if slots and any(self._jobs_of_others(node)):
            return 0
        if slots and (self._spec.exclusive or node.profile.host in self._state.exclusive):
            return self.given(Rooms(self._state))(node)
        return slots and self._allowed(node, slots)

    def given(self, rooms: Rooms) -> Slots:
        def slots(node: Node) -> int:
            if rooms.is_taken_whole(node.profile.host):
                return 0
            if sharing.is_serial(node) and rooms.has_others(node.name, self.job.user):
                return 0
            if self._spec.exclusive and not all(
                map(resources.is_idle, map(rooms.free, self._on_host(node)))
            ):
                return 0
            return self._allowed(node, ranks_within(rooms.free(node.name), self.job.asked))

        return slots

    def once_drained(self, node: Node) -> int:
        """When the node's jobs have ended. Its services will not."""
        loads = self._state.loads
        needs_an_empty_host = self._spec.exclusive or node.profile.host in self._state.exclusive
        if needs_an_empty_host and not all(
            resources.is_idle(loads[n].drained) for n in self._on_host(node)
        ):
            return 0
        if self._has_service_of_another(node):
            return 0
        return self._allowed(node, ranks_within(loads[node.name].drained, self.job.asked))

    def obstacle(self, node: Node) -> str:
        """Why `now` is 0, or else `FREE`, in words that follow a count of nodes."""
        load, asked = self._state.loads[node.name], self.job.asked
        if kind := resources.lacking(load.offered, asked):
            return f"with under {resources.describe(kind, asked[kind])}"
        if cause := self._ruled_out(node):
            return cause
        if self.now(node):
            return FREE
        if any(self._jobs_of_others(node)):
            work = "service" if self._has_service_of_another(node) else "jobs"
            return f"taking one user at a time and running another's {work}"
        if kind := resources.lacking(load.free, asked):
            shortage = f"with under {resources.describe(kind, asked[kind])} free"
            return "busy" if kind in (resources.CPUS, resources.RANKS) else shortage
        if kept := self._keeper(node):
            return f"kept for job {kept.job}"
        return "on a host that is in use" if self._spec.exclusive else "on a host reserved whole"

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

    def enough(self, nodes: Iterable[Node], slots: Slots) -> list[Node] | None:
        """The first of the nodes that between them have room for every rank, distances aside."""
        census, taken = Census(self.job), []
        for node in nodes:
            if count := slots(node):
                taken.append(node)
                if census.count(node, count):
                    return taken
        return None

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

    def _allowed(self, node: Node, slots: int) -> int:
        if not slots or self._ruled_out(node):
            return 0
        if self.kept and (kept := self._keeper(node)):
            if self._spec.exclusive or (kept.user != self.job.user and sharing.is_serial(node)):
                return 0
            return min(slots, ranks_within(kept.spare, self.job.asked))
        return slots

    def _jobs_of_others(self, node: Node) -> Iterator[Job]:
        return sharing.jobs_of_others(self._state, node, self.job.user)

    def _has_service_of_another(self, node: Node) -> bool:
        has_services = not resources.is_idle(self._state.loads[node.name].drained)
        return has_services and any(job.spec.service for job in self._jobs_of_others(node))

    def _keeper(self, node: Node) -> Kept | None:
        if self._spec.exclusive:
            return next(filter(None, map(self.kept.get, self._on_host(node))), None)
        return self.kept.get(node.name)

    def _ruled_out(self, node: Node) -> str | None:
        if self._is_selective and (unmet := unmet_requirement(self.job, node)):
            return unmet
        if refusal := sharing.refusal(self._state, node, self.job.user):
            return refusal
        if not node.takes_work:
            return "out of service"
        if node.profile.host in self._replica_hosts:
            return "on a host that has a replica already"
        return "where the task has just failed" if node.name in self.barred else None

    def _on_host(self, node: Node) -> Iterable[str]:
        return self._state.hosts[node.profile.host]


def unmet_requirement(job: Job, node: Node) -> str | None:
    spec = job.spec
    for label, value in spec.require.items():
        if node.profile.labels.get(label) != value:
            return f"without the label {label}={value}"
    for name in spec.require_data:
        if name not in node.profile.data:
            return f"without the data set {name}"
    if missing := job.features.difference(node.profile.features):
        return f"whose agent needs an upgrade for {' and '.join(sorted(missing))}"
    return None


class Census:
    """Counts slots node by node, and tells when they add up to a task, distances aside."""

    def __init__(self, job: Job) -> None:
        self.nodes: dict[str, int] = {}
        self._spec = job.spec
        self._hosts: dict[str, int] = {}
        self._host_of: dict[str, str] = {}
        self._total = 0

    def count(self, node: Node, slots: int) -> bool:
        """A node may be counted again, with more."""
        if not (more := slots - self.nodes.get(node.name, 0)):
            return False
        host = node.profile.host
        self.nodes[node.name], self._host_of[node.name] = slots, host
        self._hosts[host] = self._hosts.get(host, 0) + more
        self._total += more
        if self._spec.nodes:
            return len(self._hosts) >= self._spec.nodes
        return (
            self._hosts[host] if self._spec.single_host else self._total
        ) >= self._spec.rank_count

    def places(self) -> list[str]:
        """A node for each rank, once there are enough."""
        nodes = self.nodes
        if self._spec.nodes:
            nodes = dict.fromkeys({self._host_of[name]: name for name in nodes}.values(), 1)
        elif self._spec.single_host:
            roomiest = max(self._hosts, key=self._hosts.__getitem__)
            nodes = {name: k for name, k in nodes.items() if self._host_of[name] == roomiest}
        return list(itertools.islice(Counter(nodes).elements(), self._spec.rank_count))

"""Everything that the log says, and the indexes that follow from it."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from volery import limits
from volery.errors import VoleryError
from volery.spec import JobSpec
from volery_services.scheduler.jobs import Attempt, Job
from volery_services.scheduler.nodes import Node


@dataclass(slots=True)
class Head:
    """The part of the state that belongs to no job or node."""

    lineage: str = ""
    """Names this history. A backup has none: restoring it begins a new one."""
    position: int = 0
    """How many batches have been logged."""
    at: float = 0
    last_job: int = 0
    last_epoch: int = 0
    unaccounted: dict[str, float] = field(default_factory=dict)
    """After a restore: nodes that may run work the log has never seen, with that work's grace."""


@dataclass(slots=True)
class Load:
    """What is placed on a node."""

    ranks: dict[str, tuple[Attempt, int]] = field(default_factory=dict)
    millicpus: int = 0
    memory: int = 0
    service_millicpus: int = 0
    service_memory: int = 0


class State:
    def __init__(self, head: Head | None = None) -> None:
        self.head = head or Head()
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}

        self.keys: dict[tuple[str, str], int] = {}
        self.dependants: defaultdict[int, set[int]] = defaultdict(set)
        self.ended: OrderedDict[int, float] = OrderedDict()
        self.loads: dict[str, Load] = {}
        self.hosts: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        self.exclusive: defaultdict[str, set[str]] = defaultdict(set)
        """For a host that is reserved whole, the keys of the ranks that reserve it."""
        self.open: OrderedDict[str, Node] = OrderedDict()
        """The nodes that take work and have some CPU free, least recently used first."""

    def job(self, job_id: int) -> Job:
        if job := self.jobs.get(job_id):
            return job
        cause = "is no longer kept" if job_id <= self.head.last_job else "does not exist"
        raise VoleryError("not_found", f"job {job_id} {cause}")

    def node(self, name: str) -> Node:
        if node := self.nodes.get(name):
            return node
        raise VoleryError("not_found", f"there is no node named {name!r}")

    def host_named(self, name: str) -> str | None:
        """The host that has this name, or a node of this name or address."""
        if name in self.hosts:
            return name
        nodes = (node for node in self.nodes.values() if name in (node.name, node.profile.address))
        return next((node.profile.host for node in nodes), None)

    def attempts_on(self, node: str) -> list[Attempt]:
        return list({a.token: a for a, _ in self.loads[node].ranks.values()}.values())

    def add_node(self, node: Node) -> None:
        if known := self.nodes.get(node.name):
            self._leave_host(known)
        self.nodes[node.name] = self.hosts[node.profile.host][node.name] = node
        self.loads.setdefault(node.name, Load())
        self.reconsider(node)

    def drop_node(self, name: str) -> None:
        self._leave_host(self.nodes.pop(name))
        del self.loads[name]
        self.open.pop(name, None)
        self.head.unaccounted.pop(name, None)

    def reconsider(self, node: Node) -> None:
        """Call after any change to a node or its load."""
        load = self.loads[node.name]
        has_room = (
            load.millicpus < node.profile.millicpus and len(load.ranks) < limits.RANKS_PER_NODE
        )
        if node.takes_work and has_room:
            self.open[node.name] = node
        else:
            self.open.pop(node.name, None)

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.spec.key:
            self.keys[job.user, job.spec.key] = job.id
        for parent in job.awaited:
            self.dependants[parent].add(job.id)
        for attempt in job.running.values():
            self.occupy(attempt)

    def drop_job(self, job_id: int) -> None:
        job = self.jobs.pop(job_id)
        del self.ended[job_id]
        if job.spec.key:
            del self.keys[job.user, job.spec.key]

    def stop_awaiting(self, job: Job, parent: int) -> None:
        job.awaited.remove(parent)
        self.dependants[parent].remove(job.id)
        if not self.dependants[parent]:
            del self.dependants[parent]

    def occupy(self, attempt: Attempt) -> None:
        spec = self.jobs[attempt.job].spec
        for number, rank in enumerate(attempt.ranks):
            if rank.end is None:
                self.loads[rank.node].ranks[attempt.key(number)] = (attempt, number)
                if spec.exclusive:
                    self.exclusive[rank.host].add(attempt.key(number))
                self._charge(rank.node, spec, +1)
                if rank.node in self.open:
                    self.open.move_to_end(rank.node)

    def vacate(self, attempt: Attempt, number: int) -> None:
        rank, spec = attempt.ranks[number], self.jobs[attempt.job].spec
        del self.loads[rank.node].ranks[attempt.key(number)]
        if spec.exclusive:
            self.exclusive[rank.host].remove(attempt.key(number))
            if not self.exclusive[rank.host]:
                del self.exclusive[rank.host]
        self._charge(rank.node, spec, -1)

    def _charge(self, node: str, spec: JobSpec, sign: int) -> None:
        load = self.loads[node]
        load.millicpus += sign * spec.millicpus
        load.memory += sign * spec.memory
        if spec.service:
            load.service_millicpus += sign * spec.millicpus
            load.service_memory += sign * spec.memory
        self.reconsider(self.nodes[node])

    def _leave_host(self, node: Node) -> None:
        del self.hosts[node.profile.host][node.name]
        if not self.hosts[node.profile.host]:
            del self.hosts[node.profile.host]

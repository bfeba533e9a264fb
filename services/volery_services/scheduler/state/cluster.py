"""Everything that the log says, and the indexes that follow from it."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from volery.errors import VoleryError
from volery.messages.protocol import Condition, rank_key
from volery_services.scheduler.state import resources
from volery_services.scheduler.state.accounts import Accounts
from volery_services.scheduler.state.directory import Caller, Directory
from volery_services.scheduler.state.jobs import Attempt, Job
from volery_services.scheduler.state.nodes import Node
from volery_services.scheduler.state.usage import Usage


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
    usage: dict[str, Usage] = field(default_factory=dict)
    usage_half_life_s: float = 1
    accounts: Accounts = field(default_factory=Accounts)
    turnovers: float = 0
    """How many times over the CPUs of the working nodes have been handed out."""
    directory: Directory = field(default_factory=Directory)


@dataclass(slots=True)
class Load:
    """What is placed on a node, and the room that it leaves."""

    offered: resources.Amounts
    free: dict[str, int]
    drained: dict[str, int]
    """What will be free when all has ended but the services, which never do."""
    ranks: dict[str, tuple[Attempt, int]]
    special: frozenset[str]
    lines: dict[int, dict[int, Attempt]]
    """By job and task, the ranks that were sent ahead and have no seat yet. They take no room."""

    @property
    def fullness(self) -> float:
        return 1 - self.free[resources.CPUS] / self.offered[resources.CPUS]

    def charge(self, job: Job, ranks: int) -> None:
        resources.add(self.free, job.asked, -ranks)
        if job.spec.service:
            resources.add(self.drained, job.asked, -ranks)


class State:
    def __init__(self, head: Head | None = None) -> None:
        self.head = head or Head()
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}

        self.keys: dict[tuple[str, str], int] = {}
        self.dependants: dict[int, set[int]] = {}
        self.followers: dict[int, set[int]] = {}
        """The dependants that follow a job task by task."""
        self.ended: OrderedDict[int, float] = OrderedDict()
        self.unfinished = Counter[str]()
        """How many jobs, by user."""
        self.loads: dict[str, Load] = {}
        self.hosts: dict[str, dict[str, Node]] = {}
        self.exclusive: defaultdict[str, set[str]] = defaultdict(set)
        """For a host that is reserved whole, the keys of the ranks that reserve it."""
        self.open: dict[str, Node] = {}
        """The nodes that take work and have some CPU free."""
        self.open_with: defaultdict[frozenset[str], OrderedDict[str, Node]] = defaultdict(
            OrderedDict
        )
        """The same nodes, by the special resources that they have, least recently used first."""
        self.openings = 0
        """Rises whenever a node may have come to take a task that it could not take before."""
        self.working_millicpus = 0
        """Of the nodes that have ranks."""
        self.holders: dict[str, dict[str, None]] = {}
        """By the digest of sent files, the nodes that have them cached."""
        self.preemptible: dict[int, dict[str, Attempt]] = {}
        """The attempts that may be evicted, by priority and token."""

    @cached_property
    def ended_by_user(self) -> dict[str, OrderedDict[int, None]]:
        """Each user's ended jobs, in the order in which they ended."""
        by_user: dict[str, OrderedDict[int, None]] = {}
        for job_id in self.ended:
            by_user.setdefault(self.jobs[job_id].user, OrderedDict())[job_id] = None
        return by_user

    def list_as_ended(self, job: Job, at: float) -> None:
        self.ended_by_user.setdefault(job.user, OrderedDict())[job.id] = None
        job.ended_at = self.ended[job.id] = at

    def unlist_as_ended(self, job: Job) -> None:
        if job.id in self.ended:
            del self.ended_by_user[job.user][job.id], self.ended[job.id]
            if not self.ended_by_user[job.user]:
                del self.ended_by_user[job.user]

    def job(self, job_id: int) -> Job:
        if job := self.jobs.get(job_id):
            return job
        cause = "is no longer kept" if job_id <= self.head.last_job else "does not exist"
        raise VoleryError("not_found", f"job {job_id} {cause}")

    def job_for(self, caller: Caller, job_id: int) -> Job:
        """For its owner or an admin only."""
        job = self.job(job_id)
        if not caller.may_see(job.user):
            cause = f"job {job.id} belongs to {job.user}, and {caller.name} is not an admin"
            raise VoleryError("denied", cause)
        return job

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

    def usage_of(self, user: str) -> Usage:
        return self.head.usage.get(user) or Usage()

    def has_victims_for(self, priority: int) -> bool:
        return any(lower < priority for lower in self.preemptible)

    def open_for(self, job: Job) -> Iterator[Node]:
        """The open nodes that have the special resources that the job asks for."""
        for special, nodes in self.open_with.items():
            if special >= job.special:
                yield from nodes.values()

    def children_of(self, parent: Job, *, by_index: bool = False) -> list[Job]:
        children = (self.followers if by_index else self.dependants).get(parent.id, ())
        return [self.jobs[child] for child in sorted(children)]

    def rank_on(self, node: str, token: str, rank: int) -> tuple[Attempt, int] | None:
        """If the rank is placed on that node, and the node may still speak for it."""
        if node not in self.loads or self.head.directory.has_revoked("node", node):
            return None
        return self.loads[node].ranks.get(rank_key(token, rank))

    def attempts_on(self, node: str) -> list[Attempt]:
        return list({a.token: a for a, _ in self.loads[node].ranks.values()}.values())

    def add_node(self, node: Node) -> None:
        if known := self.nodes.get(node.name):
            self._unlist(known)
        self.nodes[node.name] = self.hosts.setdefault(node.profile.host, {})[node.name] = node
        offered = resources.offered_by(node.profile)
        old = self.loads.get(node.name)
        ranks, lines = (old.ranks, old.lines) if old else ({}, {})
        special = frozenset(filter(resources.is_special, offered))
        load = Load(offered, dict(offered), dict(offered), ranks, special, lines)
        self.loads[node.name] = load
        self.working_millicpus += node.profile.millicpus if ranks else 0
        self.set_condition(node, node.condition)
        for attempt, number in ranks.values():  # It may have come back under another host name.
            if attempt.ranks[number].storing:
                attempt.ranks[number].host = node.profile.host
                continue
            load.charge(self.jobs[attempt.job], attempt.seated_at is not None)
            self._reserve_host(attempt, number, False)
            attempt.ranks[number].host = node.profile.host
            self._reserve_host(attempt, number, True)
        self.reconsider(node)

    def drop_node(self, name: str) -> None:
        self._unlist(self.nodes.pop(name))
        del self.loads[name]
        self.head.unaccounted.pop(name, None)

    def set_condition(self, node: Node, condition: Condition) -> None:
        self._drop_cache(node)
        node.condition = condition
        for digest in condition.cached:
            self.holders.setdefault(digest, {})[node.name] = None

    def reconsider(self, node: Node) -> None:
        """Call after any change to a node or its load."""
        load = self.loads[node.name]
        if load.free[resources.CPUS] > 0 and load.free[resources.RANKS] > 0 and node.takes_work:
            self.openings += node.name not in self.open
            self.open[node.name] = self.open_with[load.special][node.name] = node
        else:
            self._close(node.name)

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.unfinished[job.user] += job.ended_at is None
        if job.spec.key:
            self.keys[job.user, job.spec.key] = job.id
        for parent in filter(self.jobs.__contains__, job.spec.parents):
            self.dependants.setdefault(parent, set()).add(job.id)
            if parent in job.spec.after_each:
                self.followers.setdefault(parent, set()).add(job.id)
        for attempt in job.seated():
            self.occupy(attempt)
        for attempt in job.running.values() if job.lined_up else ():
            if attempt.seated_at is None:
                self.line_up(attempt)

    def drop_job(self, job_id: int) -> None:
        self.unlist_as_ended(self.jobs[job_id])
        job = self.jobs.pop(job_id)
        if job.spec.key:
            del self.keys[job.user, job.spec.key]
        for children in (self.dependants, self.followers):
            children.pop(job_id, None)
            for parent in job.spec.parents:
                children.get(parent, set()).discard(job_id)

    def occupy(self, attempt: Attempt) -> None:
        job = self.jobs[attempt.job]
        if job.spec.preemptible and attempt.task not in job.storing:
            self.preemptible.setdefault(job.spec.priority, {})[attempt.token] = attempt
        for number, rank in enumerate(attempt.ranks):
            if rank.end is None:
                self._add_rank(attempt, number)
            if not rank.has_exited:
                self._reserve_host(attempt, number, True)
                self._charge(rank.node, job, +1)
                if rank.node in self.open:
                    self.open_with[self.loads[rank.node].special].move_to_end(rank.node)

    def line_up(self, attempt: Attempt) -> None:
        load = self.loads[attempt.ranks[0].node]
        self._add_rank(attempt, 0)
        load.lines.setdefault(attempt.job, {})[attempt.task] = attempt

    def next_in_line(self, attempt: Attempt) -> Attempt | None:
        """The one that leaves the line when this one goes: itself, or else the heir to its seat."""
        load = self.loads.get(attempt.ranks[0].node)
        if not (load and (line := load.lines.get(attempt.job))):
            return None
        return attempt if attempt.seated_at is None else next(iter(line.values()))

    def shorten_line(self, gone: Attempt, next_in_line: Attempt) -> None:
        load = self.loads[gone.ranks[0].node]
        del load.lines[gone.job][next_in_line.task]
        if not load.lines[gone.job]:
            del load.lines[gone.job]

    def vacate(self, attempt: Attempt, number: int) -> None:
        rank, job = attempt.ranks[number], self.jobs[attempt.job]
        self.openings += 1
        self._reserve_host(attempt, number, False)
        self._charge(rank.node, job, -1)

    def drop_rank(self, attempt: Attempt, number: int) -> None:
        """Call when the node has nothing more to do for the rank, and after its room is freed."""
        node = attempt.ranks[number].node
        del self.loads[node].ranks[attempt.key(number)]
        if not self.loads[node].ranks:
            self.openings += 1
            self.working_millicpus -= self.nodes[node].profile.millicpus

    def let_go(self, attempt: Attempt) -> None:
        """Call when an attempt holds no room any more."""
        priority = self.jobs[attempt.job].spec.priority
        alike = self.preemptible.get(priority, {})
        if alike.pop(attempt.token, None) and not alike:
            del self.preemptible[priority]

    def count_use(self, user: str, cpus: float, at: float) -> None:
        usage = self.head.usage.get(user) or self.head.usage.setdefault(user, Usage(at=at))
        usage.change(cpus, at, self.head.usage_half_life_s)

    def _add_rank(self, attempt: Attempt, number: int) -> None:
        node = attempt.ranks[number].node
        if not self.loads[node].ranks:
            self.working_millicpus += self.nodes[node].profile.millicpus
        self.loads[node].ranks[attempt.key(number)] = (attempt, number)

    def _reserve_host(self, attempt: Attempt, number: int, is_reserved: bool) -> None:
        if self.jobs[attempt.job].spec.exclusive:
            keys = self.exclusive[host := attempt.ranks[number].host]
            (keys.add if is_reserved else keys.remove)(attempt.key(number))
            if not keys:
                del self.exclusive[host]

    def _charge(self, node: str, job: Job, ranks: int) -> None:
        self.loads[node].charge(job, ranks)
        self.reconsider(self.nodes[node])

    def _drop_cache(self, node: Node) -> None:
        for digest in filter(self.holders.__contains__, node.condition.cached):
            self.holders[digest].pop(node.name, None)
            if not self.holders[digest]:
                del self.holders[digest]

    def _close(self, name: str) -> None:
        if self.open.pop(name, None):
            del self.open_with[self.loads[name].special][name]

    def _unlist(self, node: Node) -> None:
        self.openings += 1
        self._close(node.name)
        self._drop_cache(node)
        self.working_millicpus -= node.profile.millicpus if self.loads[node.name].ranks else 0
        del self.hosts[node.profile.host][node.name]
        if not self.hosts[node.profile.host]:
            del self.hosts[node.profile.host]

"""Counts the cluster for the monitor, at a cost that follows what has changed since last time."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from volery.overview import Figures, Use
from volery.runtime.census import EXAMPLES, Affected, Census, Counted
from volery.status import JobState, NodeState
from volery_services.scheduler import facts, resources, views
from volery_services.scheduler.attempts import QUARANTINED
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.meters import Meters
from volery_services.scheduler.nodes import Liveness, Node

K = TypeVar("K")
Part = Mapping[Hashable, int]

_RECOUNTS_PER_TURN = 1_000
_NODES_TRIED_PER_CENSUS = 20_000
_NAMED_RESOURCES = 16
_SILENT_NAMED = 2_000
_PLAIN = (resources.CPUS, resources.MEMORY, resources.GPUS, resources.DISK, resources.BANDWIDTH)
_OFFERED, _FREE, _TASKS = "offered", "free", "tasks"
_ENDED: dict[JobState, Part] = {state: {state: 1} for state in JobState if state.ended}


class _Sum(Generic[K]):
    """A total over many things, of which only those that are `stale` are looked at again."""

    def __init__(self, things: Iterable[K], part_of: Callable[[K], Part]) -> None:
        self.total: Counter[Hashable] = Counter()
        self.stale = set(things)
        self._part_of = part_of
        self._parts: dict[K, Part] = {}

    def recount(self, thing: K) -> None:
        self.stale.discard(thing)
        self.total.subtract(self._parts.pop(thing, {}))
        if part := self._part_of(thing):
            self.total.update(part)
            self._parts[thing] = part

    def catch_up(self) -> bool:
        """Do a turn's worth, and say whether that was all."""
        for _ in range(min(len(self.stale), _RECOUNTS_PER_TURN)):
            self.recount(self.stale.pop())
        return not self.stale


class CensusTaker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.meters = Meters(scheduler.ledger)
        self._scheduler = scheduler
        self._state = state = scheduler.state
        self._jobs = _Sum(state.jobs, self._count_job)
        self._nodes = _Sum(state.nodes, self._count_node)
        self._silent: set[str] = set()
        self._failed: set[str] = set()
        self._quarantined: set[str] = set()
        self._unstarted: dict[int, float] = {}
        """Since when each job has waited for room for its first task."""
        self._needs: dict[int, Hashable] = {}
        self._waiting: OrderedDict[Hashable, set[int]] = OrderedDict()
        """The jobs that wait for room, by their needs. Those examined longest ago come first."""
        self._unmet: set[Hashable] = set()
        scheduler.ledger.observers.append(self._observe)

    def take(self) -> Counted:
        if not all([self._nodes.catch_up(), self._jobs.catch_up()]):
            return Counted(census=None)
        self._examine_needs()
        misfits = [self._waiting[needs] for needs in self._unmet]
        oldest = heapq.nsmallest(EXAMPLES, itertools.chain.from_iterable(misfits))
        meters = self.meters
        census = Census(
            figures=self._figures(),
            silent=_affected(self._silent, _SILENT_NAMED),
            failed=_affected(self._failed),
            quarantined=_affected(self._quarantined),
            misfits=Affected(count=sum(map(len, misfits)), first=list(map(str, oldest))),
            attempts=meters.attempts,
            requeues=meters.requeues,
            queue_wait=meters.queue_wait,
            start_delay=meters.start_delay,
            rounds=meters.rounds,
        )
        return Counted(census=census)

    def _observe(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.JobForgotten):
            self._jobs.recount(fact.job)  # At once, or `stale` would grow while nobody asks.
        elif isinstance(fact, facts.JobFact):
            self._jobs.stale.add(fact.job)
            if isinstance(fact, facts.Placed | facts.RankEnded):
                self._touch_nodes_of(fact)
        elif isinstance(fact, facts.NodeForgotten):
            self._nodes.recount(fact.node)
        elif isinstance(fact, facts.NodeFact):
            self._nodes.stale.add(fact.node)

    def _touch_nodes_of(self, fact: facts.Placed | facts.RankEnded) -> None:
        job = self._state.jobs[fact.job]
        ranks = job.running[fact.task].ranks
        for rank in ranks if isinstance(fact, facts.Placed) else [ranks[fact.rank]]:
            self._nodes.stale.update(self._state.hosts[rank.host] if job.spec.exclusive else ())
            self._nodes.stale.add(rank.node)

    def _count_job(self, job_id: int) -> Part:
        self._stop_waiting(job_id)
        if (job := self._state.jobs.get(job_id)) is None:
            return {}
        if (state := job.state).ended:
            return _ENDED[state]
        if job.startable > 0:
            self._needs[job_id] = job.needs
            self._waiting.setdefault(job.needs, set()).add(job_id)
            if job.started_at is None:
                self._unstarted[job_id] = job.queued.at
        return {
            state: 1,
            (_TASKS, JobState.QUEUED): 0 if job.abandoned else job.idle_tasks,
            (_TASKS, JobState.RUNNING): len(job.running),
        }

    def _stop_waiting(self, job_id: int) -> None:
        self._unstarted.pop(job_id, None)
        if (needs := self._needs.pop(job_id, None)) is not None:
            self._waiting[needs].remove(job_id)
            if not self._waiting[needs]:
                del self._waiting[needs]
                self._unmet.discard(needs)

    def _count_node(self, name: str) -> Part:
        for troubled in (self._silent, self._failed, self._quarantined):
            troubled.discard(name)
        if (node := self._state.nodes.get(name)) is None:
            return {}
        self._note_trouble(node)
        part: dict[Hashable, int] = {views.node_state(self._state, node)[0]: 1}
        if node.takes_work:
            load = self._state.loads[name]
            for kind, amount in load.offered.items():
                part[_OFFERED, kind] = amount
                part[_FREE, kind] = load.free[kind]
            if node.profile.host in self._state.exclusive:
                part[_FREE, resources.CPUS] = 0
        return part

    def _note_trouble(self, node: Node) -> None:
        """What an admin has drained or stopped is no trouble."""
        if node.liveness is not Liveness.HEARD or node.condition.leaving:
            self._silent.add(node.name)
        if node.condition.leaving or (node.hold and not node.hold.reason.startswith(QUARANTINED)):
            return
        if node.liveness is Liveness.FAILED:
            self._failed.add(node.name)
        elif node.hold or node.condition.problem:
            self._quarantined.add(node.name)

    def _examine_needs(self) -> None:
        """Each may cost a look at every node, so in a large cluster they take turns."""
        could_fit = self._scheduler.placement.latest.finder.could_fit
        affordable = max(1, _NODES_TRIED_PER_CENSUS // max(len(self._state.nodes), 1))
        for needs in list(itertools.islice(self._waiting, min(affordable, _RECOUNTS_PER_TURN))):
            self._waiting.move_to_end(needs)
            fits = could_fit(self._state.jobs[next(iter(self._waiting[needs]))])
            (self._unmet.discard if fits else self._unmet.add)(needs)

    def _figures(self) -> Figures:
        jobs, nodes, now = self._jobs.total, self._nodes.total, self._scheduler.ledger.now
        return Figures(
            nodes={state: nodes[state] for state in NodeState},
            jobs={state: jobs[state] for state in JobState},
            tasks_queued=jobs[_TASKS, JobState.QUEUED],
            tasks_running=jobs[_TASKS, JobState.RUNNING],
            longest_wait_s=now - min(self._unstarted.values(), default=now),
            resources=self._resources(),
        )

    def _resources(self) -> dict[str, Use]:
        total = self._nodes.total
        offered = {
            key[1]: amount
            for key, amount in total.items()
            if isinstance(key, tuple) and key[0] == _OFFERED and amount
        }
        kinds = {kind: kind for kind in _PLAIN if kind in offered}
        named = sorted(kind for kind in offered if resources.named({kind: 1}))[:_NAMED_RESOURCES]
        kinds |= {f"resource:{kind[1:]}": kind for kind in named}
        uses = {}
        for name, kind in kinds.items():
            unit = 1000 if kind == resources.CPUS else 1
            used = offered[kind] - total[_FREE, kind]
            uses[name] = Use(used=used / unit, total=offered[kind] / unit)
        return uses


def _affected(names: Collection[str], most: int = EXAMPLES) -> Affected:
    return Affected(count=len(names), first=heapq.nsmallest(most, names))

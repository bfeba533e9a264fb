"""Holds each user's running tasks to the CPUs, memory and GPUs that the directory allows them."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from volery.errors import VoleryError
from volery.messages.directory import Limits
from volery.messages.stored_job import JobFields
from volery_services.scheduler.placement.fit import unmet_requirement
from volery_services.scheduler.state import facts, resources
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt, Job
from volery_services.scheduler.state.resources import CPUS, GPUS, MEMORY, Amounts

_WIDTHS_KEPT = 10_000


def caps_in(limits: Limits) -> Amounts:
    millicpus = None if limits.cpus is None else round(limits.cpus * 1000)
    caps = {CPUS: millicpus, MEMORY: limits.memory, GPUS: limits.gpus}
    return {kind: int(cap) for kind, cap in caps.items() if cap is not None}


def check(user: str, limits: Limits, spec: JobFields) -> None:
    """Refuse a job of which not even one task could ever run, or that no limit would hold."""
    if not (caps := caps_in(limits)):
        return
    if excess := _excess(user, caps, _times(resources.asked_by(spec), spec.rank_count)):
        raise VoleryError("denied", f"it could never run: {excess}")
    if MEMORY in caps and not (spec.memory or spec.exclusive):
        cap = resources.describe(MEMORY, caps[MEMORY])
        raise VoleryError("denied", f"memory: {user} may use {cap}, so each job must ask for some")


class Allowances:
    """For the caps as they were when it was made. Without any, it has nothing to keep up."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._default, self._own = self._caps_now()
        self.is_in_force = bool(self._default or self._own)
        self._held: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._charges: dict[int | str, Amounts] = {}
        """By job. For whole hosts, by the attempt's token, since a host may change under it."""
        self._widths: dict[Hashable, Amounts] = {}
        for job in state.jobs.values() if self.is_in_force else ():
            for attempt in job.seated():
                self._recount(job, attempt)

    @property
    def is_current(self) -> bool:
        return (self._default, self._own) == self._caps_now()

    def observe(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.Placed | facts.RankExited):
            job = self._state.jobs[fact.job]
            self._recount(job, job.running[fact.task])
        elif isinstance(fact, facts.AttemptOver | facts.GivenBack):
            job = self._state.jobs[fact.job]
            self._recount(job, job.history[-1])
        elif isinstance(fact, facts.NodeJoined | facts.NodeForgotten):
            self._widths.clear()

    def caps_of(self, user: str) -> Amounts:
        return self._own.get(user, self._default)

    def tasks_left(self, job: Job) -> int | None:
        """How many more tasks like the job's its user may start, or None for any number."""
        if not (caps := self.caps_of(job.user)):
            return None
        width, held = self._width(job), self._held.get(job.user, {})
        room = ((caps[kind] - held.get(kind, 0)) // width[kind] for kind in caps if width.get(kind))
        return None if (least := min(room, default=None)) is None else max(least, 0)

    def hindrance(self, job: Job) -> str | None:
        if self.tasks_left(job) != 0:
            return None
        caps, width, held = self.caps_of(job.user), self._width(job), self._held.get(job.user, {})
        if never := _excess(job.user, caps, width):
            hint = " (it counts for the largest hosts that it could get)" * job.spec.exclusive
            return f"held by its user's limit: {never}{hint}"
        kind = next(k for k in caps if width.get(k) and held.get(k, 0) + width[k] > caps[k])
        cap, used = resources.describe(kind, caps[kind]), resources.describe(kind, held[kind])
        return f"held by its user's limit: {job.user} may use {cap} at once, and is using {used}"

    def _caps_now(self) -> tuple[Amounts, dict[str, Amounts]]:
        directory = self._state.head.directory
        special = (name for name, entry in directory.users.items() if caps_in(entry.member.limits))
        own = {name: caps_in(directory.limits_of(name)) for name in special}
        return caps_in(directory.defaults), own

    def _width(self, job: Job) -> Amounts:
        """The most that one task can come to hold."""
        if not job.spec.exclusive:
            return _times(job.asked, job.spec.rank_count)
        if job.needs not in self._widths:
            if len(self._widths) >= _WIDTHS_KEPT:
                self._widths.clear()
            self._widths[job.needs] = _of_whole_hosts(self._state, job)
        return self._widths[job.needs]

    def _recount(self, job: Job, changed: Attempt) -> None:
        if not self.caps_of(job.user):
            return
        key, held = changed.token if job.spec.exclusive else job.id, self._held[job.user]
        resources.add(held, self._charges.pop(key, {}), -1)
        if job.spec.exclusive and not (changed.outcome or changed.task in job.storing):
            self._charges[key] = _offered(self._state, {rank.host for rank in changed.ranks})
        elif job.seats and not job.spec.exclusive:
            self._charges[key] = _times(self._width(job), job.seats)
        resources.add(held, self._charges.get(key, {}))


def _times(asked: Amounts, ranks: int) -> dict[str, int]:
    return {kind: amount * ranks for kind, amount in asked.items()}


def _of_whole_hosts(state: State, job: Job) -> Amounts:
    """The largest hosts that suit it, and as many as it would need of the smallest."""
    spec, slots = job.spec, Counter[str]()
    for name, node in state.nodes.items():
        if not unmet_requirement(job, node):
            slots[node.profile.host] += resources.ranks_within(state.loads[name].offered, job.asked)
    if not (slots := +slots):
        return _times(job.asked, spec.rank_count)
    needed = 1 if spec.single_host else math.ceil(spec.rank_count / min(slots.values()))
    offers, hosts = [_offered(state, [host]) for host in slots], spec.nodes or needed
    return {
        kind: sum(heapq.nlargest(hosts, (offer.get(kind, 0) for offer in offers)))
        for kind in (CPUS, MEMORY, GPUS)
    }


def _offered(state: State, hosts: Iterable[str]) -> Amounts:
    total = Counter[str]()
    for host in hosts:
        for node in state.hosts.get(host, ()):
            total.update(state.loads[node].offered)
    return total


def _excess(user: str, caps: Amounts, width: Amounts) -> str | None:
    for kind, cap in caps.items():
        if width.get(kind, 0) > cap:
            needed, allowed = resources.describe(kind, width[kind]), resources.describe(kind, cap)
            return f"a task takes {needed}, and {user} may use {allowed} at once"
    return None

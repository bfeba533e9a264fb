"""Enforces each user's quota: the CPUs, memory and GPUs that their tasks may hold at once."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from volery.errors import VoleryError
from volery.messages.directory import Limits
from volery.messages.stored_job import JobFields
from volery_services.scheduler.state import facts, resources
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt, Job
from volery_services.scheduler.state.requirements import Requirements
from volery_services.scheduler.state.resources import CPUS, GPUS, MEMORY, Amounts, Asked

_WIDTHS_KEPT = 10_000


def check(user: str, limits: Limits, spec: JobFields) -> None:
    """Raise `denied` if one task exceeds the quota, or evades a memory quota by asking for none."""
    if not (caps := _caps_in(limits)):
        return
    if excess := _excess(user, caps, _times(resources.asked_by(spec), spec.rank_count)):
        raise VoleryError("denied", f"it could never run: {excess}")
    if MEMORY in caps and not (spec.memory or spec.exclusive):
        cap = resources.describe(MEMORY, caps[MEMORY])
        raise VoleryError("denied", f"memory: {user} may use {cap}, so each job must ask for some")


class QuotaTracker:
    """Counts what users with a quota hold. Make a new one when `is_current` turns false."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._default, self._own = self._caps_now()
        self.is_in_force = bool(self._default or self._own)
        self._held: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._charges: dict[int | str, Amounts] = {}
        """What each job holds. Exclusive jobs are keyed by attempt, since their hosts differ."""
        self._widths: dict[Requirements, Amounts] = {}
        for job in state.jobs.values() if self.is_in_force else ():
            for attempt in job.allocated():
                self._recount(job, attempt)

    @property
    def is_current(self) -> bool:
        return (self._default, self._own) == self._caps_now()

    def observe(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.Placed | facts.RankExited):
            job = self._state.jobs[fact.job]
            self._recount(job, job.running[fact.task])
        elif isinstance(fact, facts.AttemptEnded | facts.TaskReturned):
            job = self._state.jobs[fact.job]
            self._recount(job, job.history[-1])
        elif isinstance(fact, facts.NodeJoined | facts.NodeForgotten):
            self._widths.clear()

    def caps_of(self, user: str) -> Amounts:
        return self._own.get(user, self._default)

    def tasks_left(self, needs: Requirements) -> int | None:
        """Return how many more such tasks their user may start, or None for any number."""
        if not (caps := self.caps_of(needs.user)):
            return None
        width, held = self._width(needs), self._held.get(needs.user, {})
        room = ((caps[kind] - held.get(kind, 0)) // width[kind] for kind in caps if width.get(kind))
        return None if (least := min(room, default=None)) is None else max(least, 0)

    def blocking_reason(self, needs: Requirements) -> str | None:
        """Return how the quota keeps such a task from starting, or None if it does not."""
        if self.tasks_left(needs) != 0:
            return None
        user = needs.user
        caps, width, held = self.caps_of(user), self._width(needs), self._held.get(user, {})
        if never := _excess(user, caps, width):
            hint = " (an exclusive job counts as its largest possible hosts)" * needs.exclusive
            return f"held by its user's limit: {never}{hint}"
        kind = next(k for k in caps if width.get(k) and held.get(k, 0) + width[k] > caps[k])
        cap, used = resources.describe(kind, caps[kind]), resources.describe(kind, held[kind])
        return f"held by its user's limit: {user} may use {cap} at once, and is using {used}"

    def _caps_now(self) -> tuple[Amounts, dict[str, Amounts]]:
        directory = self._state.head.directory
        special = (name for name, entry in directory.users.items() if _caps_in(entry.member.limits))
        own = {name: _caps_in(directory.limits_of(name)) for name in special}
        return _caps_in(directory.defaults), own

    def _width(self, needs: Requirements) -> Amounts:
        """Return the most resources that one task can hold, over all its ranks."""
        if not needs.exclusive:
            return _times(needs.per_rank, needs.ranks)
        if needs not in self._widths:
            if len(self._widths) >= _WIDTHS_KEPT:
                self._widths.clear()
            self._widths[needs] = _exclusive_width(self._state, needs)
        return self._widths[needs]

    def _recount(self, job: Job, changed: Attempt) -> None:
        if not self.caps_of(job.user):
            return
        needs = job.requirements
        key, held = changed.token if needs.exclusive else job.id, self._held[job.user]
        resources.add(held, self._charges.pop(key, {}).items(), -1)
        if needs.exclusive and not (changed.outcome or changed.task in job.storing):
            self._charges[key] = _offered(self._state, {rank.host for rank in changed.ranks})
        elif job.allocated_tasks and not needs.exclusive:
            self._charges[key] = _times(needs.per_rank, needs.ranks * job.allocated_tasks)
        resources.add(held, self._charges.get(key, {}).items())


def _caps_in(limits: Limits) -> Amounts:
    millicpus = None if limits.cpus is None else round(limits.cpus * 1000)
    caps = {CPUS: millicpus, MEMORY: limits.memory, GPUS: limits.gpus}
    return {kind: int(cap) for kind, cap in caps.items() if cap is not None}


def _times(asked: Asked, ranks: int) -> Amounts:
    return {kind: amount * ranks for kind, amount in asked}


def _exclusive_width(state: State, needs: Requirements) -> Amounts:
    """Return the worst case: the largest suitable hosts, as many as it needs of the smallest."""
    slots = Counter[str]()
    for name, node in state.nodes.items():
        if not needs.unmet_by(node.profile):
            offered = state.loads[name].offered
            slots[node.profile.host] += resources.ranks_within(offered, needs.per_rank)
    if not (slots := +slots):
        return _times(needs.per_rank, needs.ranks)
    needed = 1 if needs.single_host else math.ceil(needs.ranks / min(slots.values()))
    hosts = needs.ranks if needs.one_per_host else needed
    offers = [_offered(state, [host]) for host in slots]
    kinds = (CPUS, MEMORY, GPUS)
    return {k: sum(heapq.nlargest(hosts, (offer.get(k, 0) for offer in offers))) for k in kinds}


def _offered(state: State, hosts: Iterable[str]) -> Amounts:
    nodes = (node for host in hosts for node in state.hosts.get(host, ()))
    return sum((Counter(state.loads[node].offered) for node in nodes), Counter[str]())


def _excess(user: str, caps: Amounts, width: Amounts) -> str | None:
    for kind, cap in caps.items():
        if width.get(kind, 0) > cap:
            needed, allowed = resources.describe(kind, width[kind]), resources.describe(kind, cap)
            return f"a task takes {needed}, and {user} may use {allowed} at once"
    return None

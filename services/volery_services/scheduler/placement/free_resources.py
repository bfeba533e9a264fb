"""The room on each node as it would be if some ranks ended or began. The state is left alone."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import Self

from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt, Job


class Rooms:
    def __init__(self, state: State) -> None:
        self._state = state
        self._changed: dict[str, dict[str, int]] = {}
        self._exclusive: Counter[str] = Counter()
        self._added_ranks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By node and user. Ranks that have ended count as negative."""

    def free(self, node: str) -> resources.Amounts:
        return self._changed.get(node) or self._state.loads[node].free

    def is_taken_whole(self, host: str) -> bool:
        return len(self._state.exclusive.get(host, ())) + self._exclusive[host] > 0

    def has_others(self, node: str, user: str) -> bool:
        """Whether any other user would have a rank on the node."""
        ranks = Counter(self._added_ranks.get(node, ()))
        for attempt in sharing.occupants(self._state, self._state.nodes[node]):
            ranks[self._state.jobs[attempt.job].user] += attempt.seated_at is not None
        return any(count > 0 for owner, count in ranks.items() if owner != user)

    def charge(self, job: Job, node: str, ranks: int) -> None:
        self._added_ranks[node][job.user] += ranks
        if node not in self._changed:
            self._changed[node] = dict(self._state.loads[node].free)
        resources.add(self._changed[node], job.asked, -ranks)
        if job.spec.exclusive:
            self._exclusive[self._state.nodes[node].profile.host] += ranks

    def charge_for(self, attempt: Attempt, sign: int) -> None:
        for rank in attempt.ranks:
            if not rank.has_exited and attempt.seated_at is not None:
                self.charge(self._state.jobs[attempt.job], rank.node, sign)


class Basis(IntEnum):
    """What an expected time rests on, the surest first."""

    LIMITS = 0
    HABITS = 1
    NOTHING = 2


class Timeline:
    """The ranks on some hosts, ending one after another. Those of services never do."""

    def __init__(self, state: State, hosts: Iterable[str], now: float) -> None:
        self.rooms = Rooms(state)
        self.at = now
        self.latest_basis = Basis.LIMITS
        self.basis = Basis.LIMITS
        """The least sure of all the ends so far."""
        self._state = state
        self._ends = [
            (*self._expected_end(attempt), attempt.job, node)
            for host in hosts
            for node in state.hosts[host]
            for attempt, number in state.loads[node].ranks.values()
            if attempt.seated_at is not None and not attempt.ranks[number].has_exited
            if attempt.stopping or not state.jobs[attempt.job].spec.service
        ]
        heapq.heapify(self._ends)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        """End the next rank, and give its node."""
        if not self._ends:
            raise StopIteration
        self.at, self.latest_basis, job, node = heapq.heappop(self._ends)
        self.basis = max(self.basis, self.latest_basis)
        self.rooms.charge(self._state.jobs[job], node, -1)
        return node

    def settle(self) -> None:
        """End the other ranks that are as sure to be gone by this same moment."""
        while self._ends and self._ends[0][:2] <= (self.at, self.basis):
            next(self)

    def start(self, job: Job, nodes: Iterable[str]) -> None:
        end = self._end_of(job, self.at)
        for node in nodes:
            self.rooms.charge(job, node, 1)
            if not job.spec.service:
                heapq.heappush(self._ends, (*end, job.id, node))

    def _expected_end(self, attempt: Attempt) -> tuple[float, Basis]:
        if attempt.stopping:
            return self.at, Basis.LIMITS
        return self._end_of(self._state.jobs[attempt.job], attempt.placed_at)

    def _end_of(self, job: Job, began_at: float) -> tuple[float, Basis]:
        if job.limit_s is not None:
            return max(began_at + job.limit_s, self.at), Basis.LIMITS
        usual_s, age_s = self._state.usage_of(job.user).usual_s or 0, self.at - began_at
        # One that has overrun is halfway through its overrun, so none waits for an old notebook.
        return self.at + abs(usual_s - age_s), Basis.HABITS if usual_s > age_s else Basis.NOTHING

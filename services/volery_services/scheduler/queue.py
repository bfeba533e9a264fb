"""The order in which waiting tasks are tried.

Tasks with the same needs share a lane. When a lane's head does not fit, nothing behind it would,
so a pass over the queue costs as much as there are lanes, however deep they are.
"""

import heapq
from collections.abc import Hashable
from typing import NamedTuple

from volery_services.scheduler import facts
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.state import State


class Ticket(NamedTuple):
    """Sorts by age of job, then reruns before fresh tasks. One ticket serves all fresh tasks."""

    job: int
    is_fresh: bool
    task: int = 0
    after_attempt: int = 0


class Queue:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lanes: dict[Hashable, list[Ticket]] = {}
        self._delayed: list[tuple[float, Ticket]] = []
        for job in state.jobs.values():
            self._add_fresh(job)
            for task in job.setbacks.keys() - job.running.keys():
                self._add_rerun(job, task)

    def observe(self, fact: facts.Fact) -> None:
        if isinstance(
            fact,
            facts.Submitted
            | facts.ParentEnded
            | facts.Scaled
            | facts.GatesUpdated
            | facts.Reopened,
        ):
            self._add_fresh(self._state.jobs[fact.job])
        elif isinstance(fact, facts.AttemptOver) and fact.setback:
            self._add_rerun(self._state.jobs[fact.job], fact.task)

    def heads(self, now: float) -> list[tuple[Ticket, Hashable]]:
        """The first ticket of each lane, as a heap."""
        while self._delayed and self._delayed[0][0] <= now:
            if self.task_of(ticket := heapq.heappop(self._delayed)[1]) is not None:
                self._enter(ticket)
        heads = [(first, lane) for lane in list(self._lanes) if (first := self.head(lane))]
        heapq.heapify(heads)
        return heads

    def head(self, lane: Hashable) -> Ticket | None:
        """Tickets are not removed when they are served or void, but when they come up."""
        tickets = self._lanes[lane]
        while tickets and self.task_of(tickets[0]) is None:
            heapq.heappop(tickets)
        if not tickets:
            del self._lanes[lane]
        return tickets[0] if tickets else None

    def task_of(self, ticket: Ticket) -> int | None:
        if (job := self._state.jobs.get(ticket.job)) is None:
            return None
        if ticket.is_fresh:
            return job.next_fresh
        is_current = job.waits_to_rerun(ticket.task) and ticket == _rerun_ticket(job, ticket.task)
        return ticket.task if is_current else None

    def _add_fresh(self, job: Job) -> None:
        if not job.awaited and job.next_fresh is not None:
            self._enter(Ticket(job.id, is_fresh=True))

    def _add_rerun(self, job: Job, task: int) -> None:
        heapq.heappush(self._delayed, (job.setbacks[task].not_before, _rerun_ticket(job, task)))

    def _enter(self, ticket: Ticket) -> None:
        job = self._state.jobs[ticket.job]
        shunned = frozenset(() if ticket.is_fresh else dict(job.setbacks[ticket.task].failed_on))
        heapq.heappush(self._lanes.setdefault((needs_of(job), shunned), []), ticket)


def needs_of(job: Job) -> Hashable:
    """Equal for jobs that fit in exactly the same places."""
    spec = job.spec
    return (
        (frozenset(job.asked.items()), frozenset(spec.require.items())),
        (spec.ranks, spec.nodes, spec.single_host, spec.exclusive),
        (spec.within, spec.near, spec.anywhere),
        spec.service and job.id,
    )


def _rerun_ticket(job: Job, task: int) -> Ticket:
    return Ticket(job.id, False, task, job.table[job.indices.position(task)].attempt)

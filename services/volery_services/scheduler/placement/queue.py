"""The tasks that wait, in lanes.

Tasks that the policy cannot tell apart share a lane, oldest first. When a lane's head does not
fit, nothing behind it would, so a pass costs as much as there are lanes, however deep they are.
"""

import heapq
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from volery_services.scheduler.lifecycle.quotas import Allowances
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.policy import Policy


class Ticket(NamedTuple):
    """Sorts by age of job, then reruns before fresh tasks. One ticket serves all fresh tasks."""

    job: int
    is_fresh: bool
    task: int = 0
    after_attempt: int = 0


class Turn(NamedTuple):
    """A task that is next in its lane."""

    job: Job
    task: int
    lane: Hashable


class Queue:
    def __init__(self, state: State, policy: Policy) -> None:
        self._state = state
        self._policy = policy
        self._line_up()

    def _line_up(self) -> None:
        """Anew whenever a limit changes, since a user who has one has lanes of their own."""
        state = self._state
        self.allowances = Allowances(state)
        self._lanes: dict[Hashable, list[Ticket]] = {}
        self._delayed: list[tuple[float, Ticket]] = []
        self._has_fresh_ticket: set[int] = set()
        self._throttled: dict[int, list[Ticket]] = {}
        for job in state.jobs.values():
            self._add_fresh(job)
            for task in job.setbacks.keys() - job.running.keys():
                self._add_rerun(job, task)

    def observe(self, fact: facts.Fact) -> None:
        if self.allowances.is_in_force:
            self.allowances.observe(fact)
        if isinstance(fact, facts.AttemptOver):
            job = self._state.jobs[fact.job]
            for ticket in self._throttled.pop(job.id, ()):
                self._enter(ticket)
            if fact.setback:
                self._add_rerun(job, fact.task)
        elif isinstance(fact, _FREES_TASKS):
            self._add_fresh(self._state.jobs[fact.job])

    def heed_new_limits(self) -> None:
        if not self.allowances.is_current:
            self._line_up()

    def has_come_due(self, now: float) -> bool:
        return bool(self._delayed) and self._delayed[0][0] <= now

    def heads(self, now: float) -> list[Turn]:
        while self.has_come_due(now):
            self._enter(heapq.heappop(self._delayed)[1])
        return [turn for lane in list(self._lanes) if (turn := self.head(lane))]

    def head(self, lane: Hashable) -> Turn | None:
        """Tickets are not removed when they are served or void, but when they come up.

        A lane that its user's limit holds back has no turn, and so keeps nothing from others.
        """
        tickets = self._lanes.get(lane)
        while tickets:
            job, task = self._state.jobs.get(tickets[0].job), self._task_of(tickets[0])
            if job and task is not None and not job.is_throttled:
                is_held = self.allowances.is_in_force and self.allowances.tasks_left(job) == 0
                return None if is_held else Turn(job, task, lane)
            ticket = heapq.heappop(tickets)
            if task is not None:
                self._throttled.setdefault(ticket.job, []).append(ticket)
            elif ticket.is_fresh:
                self._has_fresh_ticket.discard(ticket.job)
        self._lanes.pop(lane, None)
        return None

    def jobs_in(self, lane: Hashable, most: int) -> Iterator[Job]:
        """Oldest first."""
        tickets = heapq.nsmallest(most, self._lanes.get(lane, ()))
        live = (ticket.job for ticket in tickets if self._task_of(ticket) is not None)
        jobs = map(self._state.jobs.__getitem__, dict.fromkeys(live))
        return (job for job in jobs if not job.is_throttled)

    def lane_of(self, job: Job, task: int | None = None) -> Hashable:
        policy, setback = self._policy, None if task is None else job.setbacks.get(task)
        return (
            job.needs,
            frozenset(dict(setback.failed_on) if setback else ()),
            policy.priority and job.spec.priority,
            policy.preempt and job.spec.preemptible,
            (policy.fair or policy.short or bool(self.allowances.caps_of(job.user))) and job.user,
            (policy.backfill or policy.short) and job.limit_s,
            policy.short and job.size > 1,
        )

    def _task_of(self, ticket: Ticket) -> int | None:
        if (job := self._state.jobs.get(ticket.job)) is None or job.awaited:
            return None
        if ticket.is_fresh:
            return job.next_fresh
        is_current = job.waits_to_rerun(ticket.task) and ticket == _rerun_ticket(job, ticket.task)
        return ticket.task if is_current else None

    def _add_fresh(self, job: Job) -> None:
        if job.id not in self._has_fresh_ticket:
            self._enter(Ticket(job.id, is_fresh=True))

    def _add_rerun(self, job: Job, task: int) -> None:
        heapq.heappush(self._delayed, (job.setbacks[task].not_before, _rerun_ticket(job, task)))

    def _enter(self, ticket: Ticket) -> None:
        if self._task_of(ticket) is None:
            if ticket.is_fresh:
                self._has_fresh_ticket.discard(ticket.job)
            return
        job = self._state.jobs[ticket.job]
        if ticket.is_fresh:
            self._has_fresh_ticket.add(job.id)
        lane = self.lane_of(job, None if ticket.is_fresh else ticket.task)
        heapq.heappush(self._lanes.setdefault(lane, []), ticket)


_FREES_TASKS = (
    facts.Submitted,
    facts.ParentEnded,
    facts.GatesUpdated,
    facts.Reopened,
    facts.Scaled,
    facts.GivenBack,
)


def _rerun_ticket(job: Job, task: int) -> Ticket:
    return Ticket(job.id, False, task, job.table[job.indices.position(task)].attempt)

"""Keeps the statistics about jobs: totals by state, the longest wait, and jobs that fit nowhere."""

import heapq
import itertools
from collections import Counter, OrderedDict
from typing import NamedTuple

from volery.messages.statistics import EXAMPLES, Affected
from volery.messages.status import JobState
from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.requirements import Requirements

_JOBS_PER_REQUEST = 5_000
"""This exceeds what a flood of submits adds between two requests, so counting always catches up."""
_NODES_TRIED_PER_REQUEST = 20_000
_REQUIREMENTS_PER_REQUEST = 1_000


class _Contribution(NamedTuple):
    """What one job currently contributes to the totals."""

    state: JobState
    queued: int = 0
    running: int = 0
    needs: Requirements | None = None
    """The job's requirements if it waits for resources, and otherwise None."""
    unstarted_since: float | None = None


_ENDED = {state: _Contribution(state) for state in JobState if state.ended}


class JobCounts:
    """Totals over all jobs, updated by recounting only the jobs that were added to `stale`."""

    def __init__(self, state: State) -> None:
        self.stale = set(state.jobs)
        self.states = Counter[JobState]()
        self.tasks_queued = self.tasks_running = 0
        self._state = state
        self._contributions: dict[int, _Contribution] = {}
        self._unstarted: list[tuple[float, int]] = []
        """A heap of (queued time, job). Jobs that have started are removed only at the top."""
        self._waiting: OrderedDict[Requirements, set[int]] = OrderedDict()
        """The jobs that wait for resources, by requirements, least recently checked first."""
        self._unmet: set[Requirements] = set()

    def catch_up(self) -> bool:
        """Recount a bounded number of stale jobs, and return whether none is left."""
        for _ in range(min(len(self.stale), _JOBS_PER_REQUEST)):
            self.recount(self.stale.pop())
        return not self.stale

    def recount(self, job_id: int) -> None:
        self.stale.discard(job_id)
        if before := self._contributions.pop(job_id, None):
            self._add(before, -1)
        needed, needs = before.needs if before else None, None
        if job := self._state.jobs.get(job_id):
            part = self._contributions[job_id] = _contribution_of(job)
            self._add(part, +1)
            needs = part.needs
            if part.unstarted_since not in (None, before and before.unstarted_since):
                heapq.heappush(self._unstarted, (job.queued.at, job_id))
        if needs != needed:
            self._move(job_id, needed, needs)

    def longest_wait_s(self, now: float) -> float:
        def is_current(entry: tuple[float, int]) -> bool:
            return (
                entry[1] in self._contributions
                and self._contributions[entry[1]].unstarted_since == entry[0]
            )

        if len(self._unstarted) > 2 * self.states[JobState.QUEUED] + _JOBS_PER_REQUEST:
            self._unstarted = sorted(filter(is_current, self._unstarted))
        while self._unstarted and not is_current(self._unstarted[0]):
            heapq.heappop(self._unstarted)
        return now - self._unstarted[0][0] if self._unstarted else 0

    def misfits(self, finder: Finder) -> Affected:
        """Return the jobs that would not fit an idle cluster. Each call rechecks only some."""
        affordable = max(1, _NODES_TRIED_PER_REQUEST // max(len(self._state.nodes), 1))
        for needs in list(
            itertools.islice(self._waiting, min(affordable, _REQUIREMENTS_PER_REQUEST))
        ):
            self._waiting.move_to_end(needs)
            (self._unmet.discard if finder.could_fit(needs) else self._unmet.add)(needs)
        unmet = [self._waiting[needs] for needs in self._unmet]
        some = (job for alike in unmet for job in itertools.islice(alike, EXAMPLES))
        first = heapq.nsmallest(EXAMPLES, some)
        return Affected(count=sum(map(len, unmet)), first=list(map(str, first)))

    def _add(self, part: _Contribution, times: int) -> None:
        self.states[part.state] += times
        self.tasks_queued += times * part.queued
        self.tasks_running += times * part.running

    def _move(self, job_id: int, old: Requirements | None, new: Requirements | None) -> None:
        if old:
            (alike := self._waiting[old]).remove(job_id)
            if not alike:
                del self._waiting[old]
                self._unmet.discard(old)
        if new:
            self._waiting.setdefault(new, set()).add(job_id)


def _contribution_of(job: Job) -> _Contribution:
    if (state := job.state).ended:
        return _ENDED[state]
    if job.startable <= 0:
        return _Contribution(state, job.queued_tasks, job.allocated_tasks)
    since = job.queued.at if job.started_at is None else None
    return _Contribution(state, job.queued_tasks, job.allocated_tasks, job.requirements, since)

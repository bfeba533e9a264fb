"""The census's totals over jobs, and what it knows of those that wait for room."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from volery.messages.statistics import EXAMPLES, Affected
from volery.messages.status import JobState
from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job

_JOBS_PER_TURN = 5_000
"""More than a flood of submits adds between two turns, or the count would never end."""
_NODES_TRIED_PER_CENSUS = 20_000
_NEEDS_PER_CENSUS = 1_000


class _Part(NamedTuple):
    """What one job has been counted as."""

    state: JobState
    queued: int = 0
    running: int = 0
    needs: Hashable = None
    """If it waits for room."""
    unstarted_since: float | None = None


_ENDED = {state: _Part(state) for state in JobState if state.ended}


class JobCounts:
    """Only the jobs that are `stale` are looked at again."""

    def __init__(self, state: State) -> None:
        self.stale = set(state.jobs)
        self.states = Counter[JobState]()
        self.tasks_queued = self.tasks_running = 0
        self._state = state
        self._parts: dict[int, _Part] = {}
        self._unstarted: list[tuple[float, int]] = []
        """A heap. A job that has started is dropped only when it comes to the top."""
        self._waiting: OrderedDict[Hashable, set[int]] = OrderedDict()
        """The jobs that wait for room, by their needs. Those examined longest ago come first."""
        self._unmet: set[Hashable] = set()

    def catch_up(self) -> bool:
        """Do a turn's worth, and say whether that was all."""
        for _ in range(min(len(self.stale), _JOBS_PER_TURN)):
            self.recount(self.stale.pop())
        return not self.stale

    def recount(self, job_id: int) -> None:
        self.stale.discard(job_id)
        if before := self._parts.pop(job_id, None):
            self._add(before, -1)
        needed, needs = before and before.needs, None
        if job := self._state.jobs.get(job_id):
            part = self._parts[job_id] = _part_of(job)
            self._add(part, +1)
            needs = part.needs
            if part.unstarted_since not in (None, before and before.unstarted_since):
                heapq.heappush(self._unstarted, (job.queued.at, job_id))
        if needs != needed:
            self._move(job_id, needed, needs)

    def longest_wait_s(self, now: float) -> float:
        def is_current(entry: tuple[float, int]) -> bool:
            return entry[1] in self._parts and self._parts[entry[1]].unstarted_since == entry[0]

        if len(self._unstarted) > 2 * self.states[JobState.QUEUED] + _JOBS_PER_TURN:
            self._unstarted = sorted(filter(is_current, self._unstarted))
        while self._unstarted and not is_current(self._unstarted[0]):
            heapq.heappop(self._unstarted)
        return now - self._unstarted[0][0] if self._unstarted else 0

    def misfits(self, finder: Finder) -> Affected:
        """Each kind of need may cost a look at every node, so among many nodes they take turns."""
        affordable = max(1, _NODES_TRIED_PER_CENSUS // max(len(self._state.nodes), 1))
        for needs in list(itertools.islice(self._waiting, min(affordable, _NEEDS_PER_CENSUS))):
            self._waiting.move_to_end(needs)
            fits = finder.could_fit(self._state.jobs[next(iter(self._waiting[needs]))])
            (self._unmet.discard if fits else self._unmet.add)(needs)
        unmet = [self._waiting[needs] for needs in self._unmet]
        some = (job for alike in unmet for job in itertools.islice(alike, EXAMPLES))
        first = heapq.nsmallest(EXAMPLES, some)
        return Affected(count=sum(map(len, unmet)), first=list(map(str, first)))

    def _add(self, part: _Part, times: int) -> None:
        self.states[part.state] += times
        self.tasks_queued += times * part.queued
        self.tasks_running += times * part.running

    def _move(self, job_id: int, needed: Hashable, needs: Hashable) -> None:
        """A job's needs never change, so one of the two is None."""
        if needs:
            self._waiting.setdefault(needs, set()).add(job_id)
            return
        (alike := self._waiting[needed]).remove(job_id)
        if not alike:
            del self._waiting[needed]
            self._unmet.discard(needed)


def _part_of(job: Job) -> _Part:
    if (state := job.state).ended:
        return _ENDED[state]
    if job.startable <= 0:
        return _Part(state, job.queued_tasks, job.seats)
    since = job.queued.at if job.started_at is None else None
    return _Part(state, job.queued_tasks, job.seats, job.needs, since)

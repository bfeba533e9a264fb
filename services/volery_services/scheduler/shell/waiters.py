"""The `wait` requests that are open, by job and by deadline."""

import heapq
import itertools
from collections import defaultdict
from typing import Generic, TypeVar

T = TypeVar("T")


class Waiters(Generic[T]):
    def __init__(self) -> None:
        self._by_job: defaultdict[int, dict[int, T]] = defaultdict(dict)
        self._deadlines: list[tuple[float, int, int]] = []
        self._numbers = itertools.count()

    def add(self, job: int, waiter: T, until: float) -> None:
        number = next(self._numbers)
        self._by_job[job][number] = waiter
        heapq.heappush(self._deadlines, (until, job, number))

    def take_for(self, job: int) -> list[T]:
        return list(self._by_job.pop(job, {}).values())

    def take_overdue(self, now: float) -> list[T]:
        taken = []
        while self._deadlines and self._deadlines[0][0] <= now:
            _, job, number = heapq.heappop(self._deadlines)
            if number in self._by_job.get(job, ()):
                taken.append(self._by_job[job].pop(number))
                if not self._by_job[job]:
                    del self._by_job[job]
        return taken

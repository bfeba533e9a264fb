"""The turns of one pass, in the policy's order, which each placement may change.

A placement moves all of its user's turns alike. So each user's turns are kept in order among
themselves, and only the first of them is held against other users'.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from volery_services.scheduler.placement.order import Order, Standing
from volery_services.scheduler.placement.queue import Queue, Turn
from volery_services.scheduler.state.jobs import Job


class Place(NamedTuple):
    """The turns of one job stand alike, and its reruns go first."""

    standing: Standing
    is_fresh: bool
    task: int
    turn: Turn
    as_of: int
    """How many turns had been served when this was worked out."""


class Procession:
    def __init__(
        self, queue: Queue, order: Order, turns: Iterable[Turn], is_futile: Callable[[Job], bool]
    ) -> None:
        self._queue = queue
        self._order = order
        self._is_futile = is_futile
        self._served = 0
        self._of_user = defaultdict[str, list[tuple[object, Place]]](list)
        self._firsts: list[tuple[Place, str]] = []
        for turn in turns:
            self._enter(turn)
        for user in self._of_user:
            self._bring_forward(user)

    def __iter__(self) -> Iterator[Place]:
        """A lane whose turn is not served has no further one."""
        while self._firsts:
            place, user = heapq.heappop(self._firsts)
            if place.as_of == self._served:
                heapq.heappop(self._of_user[user])
                yield place
            self._bring_forward(user)

    def note_served(self, place: Place) -> None:
        self._order.recount(place.turn.job, place.standing)
        self._served += 1
        self._enter(self._queue.head(place.turn.lane))

    def _enter(self, turn: Turn | None) -> None:
        if turn:
            job, task, _ = turn
            standing, is_fresh = self._order.standing(job), task not in job.setbacks
            place = Place(standing, is_fresh, task, turn, self._served)
            own = self._of_user[job.user if self._order.shares else ""]
            heapq.heappush(own, ((standing.among_own, is_fresh, task), place))

    def _bring_forward(self, user: str) -> None:
        own = self._of_user[user]
        while own:
            _, place = own[0]
            if self._is_futile(place.turn.job):
                heapq.heappop(own)
            elif place.as_of == self._served:
                heapq.heappush(self._firsts, (place, user))
                return
            else:
                heapq.heappop(own)
                self._enter(self._queue.head(place.turn.lane))

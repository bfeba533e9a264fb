"""Queues for incoming messages and long polls. A flood delays only its own sender."""

import heapq
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Generic, TypeVar

from volery import limits
from volery.runtime.fairness import FairCapacity

T = TypeVar("T")

TURN_S = 0.01

_BYTES_PER_UNIT = 2 * limits.KIB


class FairQueue(Generic[T]):
    """A round-robin queue per sender. Turns are measured in CPU time, as costs vary a lot."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._queues: OrderedDict[str, deque[T]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __contains__(self, sender: object) -> bool:
        return sender in self._queues

    def put(self, sender: str, item: T) -> None:
        if (queue := self._queues.get(sender)) is None:
            queue = self._queues[sender] = deque()
        queue.append(item)

    def round(self, skipped: Container[str] = ()) -> Iterator[T]:
        """Yield each sender's items for up to `TURN_S`. The caller may stop early."""
        for sender in [sender for sender in self._queues if sender not in skipped]:
            self._queues.move_to_end(sender)
            queue, until = self._queues[sender], self._now() + TURN_S
            while True:
                item = queue.popleft()
                if not queue:
                    del self._queues[sender]
                yield item
                if not queue or self._now() >= until:
                    break


class Inbox(Generic[T]):
    """A fair queue of bounded size."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._queues = FairQueue[tuple[str, int, T]](now)
        self._capacity = FairCapacity(limits.WAITING_REQUESTS, "requests waiting for the scheduler")

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put(self, sender: str, message: T, size: int) -> None:
        """Queue the message, or raise if the sender already has its share of the capacity."""
        self._capacity.take(sender, units := 1 + size // _BYTES_PER_UNIT)
        self._queues.put(sender, (sender, units, message))

    def round(self, skipped: Container[str] = ()) -> Iterator[T]:
        for sender, units, message in self._queues.round(skipped):
            self._capacity.leave(sender, units)
            yield message


class Waiters(Generic[T]):
    """The open long polls, indexed by deadline and by topic: a job's id, or a user's name."""

    def __init__(self) -> None:
        self._by_topic: defaultdict[Hashable, dict[int, T]] = defaultdict(dict)
        self._deadlines: list[tuple[float, int, Hashable]] = []
        self._numbers = itertools.count()

    def add(self, topic: Hashable, waiter: T, until: float) -> None:
        number = next(self._numbers)
        self._by_topic[topic][number] = waiter
        heapq.heappush(self._deadlines, (until, number, topic))

    def take_for(self, topic: Hashable) -> list[T]:
        return list(self._by_topic.pop(topic, {}).values())

    def take_overdue(self, now: float) -> list[T]:
        taken = []
        while self._deadlines and self._deadlines[0][0] <= now:
            _, number, topic = heapq.heappop(self._deadlines)
            if number in self._by_topic.get(topic, ()):
                taken.append(self._by_topic[topic].pop(number))
                if not self._by_topic[topic]:
                    del self._by_topic[topic]
        return taken

"""The work that waits for the scheduler. Senders take turns, so a flood delays only its own."""

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator
from typing import Generic, TypeVar

from volery import limits
from volery.runtime.fairness import FairCapacity

T = TypeVar("T")

TURN_S = 0.01

_BYTES_PER_SEAT = 2 * limits.KIB


class Lines(Generic[T]):
    """A line for each sender. A turn is an amount of CPU time, as costs differ a thousandfold."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._lines: OrderedDict[str, deque[T]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __contains__(self, sender: object) -> bool:
        return sender in self._lines

    def put(self, sender: str, item: T) -> None:
        if (line := self._lines.get(sender)) is None:
            line = self._lines[sender] = deque()
        line.append(item)

    def round(self, passed_over: Container[str] = ()) -> Iterator[T]:
        """Each sender's items, until the caller has spent a turn on them. It may be left early."""
        for sender in [sender for sender in self._lines if sender not in passed_over]:
            self._lines.move_to_end(sender)
            line, until = self._lines[sender], self._now() + TURN_S
            while True:
                item = line.popleft()
                if not line:
                    del self._lines[sender]
                yield item
                if not line or self._now() >= until:
                    break


class Inbox(Generic[T]):
    """Lines of bounded length."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._lines = Lines[tuple[str, int, T]](now)
        self._seats = FairCapacity(limits.WAITING_REQUESTS, "requests waiting for the scheduler")

    def __bool__(self) -> bool:
        return bool(self._lines)

    def put(self, sender: str, message: T, size: int) -> None:
        """Raises if the sender has had its share of the room."""
        self._seats.take(sender, seats := 1 + size // _BYTES_PER_SEAT)
        self._lines.put(sender, (sender, seats, message))

    def round(self, passed_over: Container[str] = ()) -> Iterator[T]:
        for sender, seats, message in self._lines.round(passed_over):
            self._seats.leave(sender, seats)
            yield message

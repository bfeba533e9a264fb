"""The messages that wait for the scheduler. Senders take turns, so a flood delays only its own."""

from collections import OrderedDict, deque
from typing import Generic, TypeVar

from volery import limits
from volery.runtime.fairness import Seats

T = TypeVar("T")

_SEATS = 50_000
_BYTES_PER_SEAT = 2 * limits.KIB


class Inbox(Generic[T]):
    def __init__(self) -> None:
        self._lines: OrderedDict[str, deque[tuple[T, int]]] = OrderedDict()
        self._seats = Seats(_SEATS, "requests waiting for the scheduler")

    def __bool__(self) -> bool:
        return bool(self._lines)

    def put(self, sender: str, message: T, size: int) -> None:
        """Raises if the sender has had its share of the room."""
        self._seats.take(sender, seats := 1 + size // _BYTES_PER_SEAT)
        if (line := self._lines.get(sender)) is None:
            line = self._lines[sender] = deque()
        line.append((message, seats))

    def take(self) -> T:
        sender, line = self._lines.popitem(last=False)
        message, seats = line.popleft()
        self._seats.leave(sender, seats)
        if line:
            self._lines[sender] = line
        return message

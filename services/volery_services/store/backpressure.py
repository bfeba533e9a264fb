"""Keeps an attached job's output from running far ahead of its reader. This module is pure.

Otherwise a full store would drop what a slow reader, such as `volery run | xz`, has yet to read.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

TIMEOUT_S = 60.0
"""A reader that has not asked for this long no longer holds the output back."""


@dataclass(slots=True)
class _Reader:
    asked_at: float
    unread: deque[tuple[int, int]] = field(default_factory=deque)
    """The sequence and the size of each stored chunk that the reader has not read."""
    unread_bytes: int = 0


class Backpressure:
    """Tracks how far the reader of each followed attempt is behind, by the attempt's token."""

    def __init__(self, max_unread_bytes: int) -> None:
        self._max_unread_bytes = max_unread_bytes
        self._readers: OrderedDict[str, _Reader] = OrderedDict()

    def on_read(self, token: str, before: float, now: float) -> None:
        """Record that the attempt's reader has read all chunks with sequences below `before`."""
        self._forget_silent(now)
        reader = self._readers.setdefault(token, _Reader(now))
        self._readers.move_to_end(token)
        reader.asked_at = now
        while reader.unread and reader.unread[0][0] < before:
            reader.unread_bytes -= reader.unread.popleft()[1]

    def on_stored(self, token: str, sequence: int, size: int) -> None:
        if reader := self._readers.get(token):
            reader.unread.append((sequence, size))
            reader.unread_bytes += size

    def must_wait(self, token: str, now: float) -> bool:
        self._forget_silent(now)
        reader = self._readers.get(token)
        return reader is not None and reader.unread_bytes >= self._max_unread_bytes

    def _forget_silent(self, now: float) -> None:
        while self._readers and now - next(iter(self._readers.values())).asked_at > TIMEOUT_S:
            self._readers.popitem(last=False)

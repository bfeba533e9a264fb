"""Runs a few transfers side by side on the caller's thread.

A step is a generator that yields whenever it would block. asyncio would do as well, but the caller
may be running a loop of its own, and a collective of a few bytes should take microseconds.
"""

import math
import select
import time
from collections.abc import Generator, Iterable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

Wait = tuple[int, int] | None
"""A descriptor and the event that it needs, or None to try again in a moment."""
Step = Generator[Wait, None, T]

_MOMENT_MS = 20
_LONGEST_POLL_MS = 500


class Alarm(Protocol):
    """News from outside that may make waiting pointless."""

    def fileno(self) -> int: ...

    def read(self) -> None: ...

    def check(self) -> None:
        """Raise if it does."""


class Overdue(Exception):
    pass


def run(steps: Iterable[Step[Any]], alarm: Alarm, timeout_s: float = math.inf) -> list[Any]:
    """Return what each step returns. Time that this process spends paused is not counted."""
    results: dict[Step[Any], Any] = dict.fromkeys(steps)
    waits: dict[Step[Any], Wait] = {}
    ready = list(results)
    while True:
        for step in ready:
            try:
                waits[step] = next(step)
            except StopIteration as end:
                waits.pop(step, None)
                results[step] = end.value
        if not waits:
            return list(results.values())
        alarm.check()
        if timeout_s <= 0:
            raise Overdue
        began_at = time.monotonic()
        ready = _await_any(waits, alarm)
        timeout_s -= min(time.monotonic() - began_at, _LONGEST_POLL_MS / 1000)


def _await_any(waits: dict[Step[Any], Wait], alarm: Alarm) -> list[Step[Any]]:
    wanted = {alarm.fileno(): select.POLLIN}
    for descriptor, event in filter(None, waits.values()):
        wanted[descriptor] = wanted.get(descriptor, 0) | event
    poll = select.poll()
    for descriptor, events in wanted.items():
        poll.register(descriptor, events)
    happened = dict(poll.poll(_MOMENT_MS if None in waits.values() else _LONGEST_POLL_MS))
    if alarm.fileno() in happened:
        alarm.read()
    return [
        step
        for step, wait in waits.items()
        if not wait or happened.get(wait[0], 0) & (wait[1] | select.POLLERR | select.POLLHUP)
    ]

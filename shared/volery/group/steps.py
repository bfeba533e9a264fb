"""Runs several transfers concurrently on the caller's thread.

A step is a generator that yields whenever it would block. asyncio is not used, because the caller
may be running an event loop already, and a collective call of a few bytes should take microseconds.
"""

import math
import select
import time
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from volery.group.watcher_client import WatcherClient

T = TypeVar("T")

Wait = tuple[int, int] | None
"""What a step yields: the descriptor and poll event that it waits for, or None to retry shortly."""
Step = Generator[Wait, None, T]

_RETRY_MS = 20
_MAX_POLL_MS = 500


class TimedOut(Exception):
    """The steps did not finish within their timeout."""


def run(
    steps: Iterable[Step[Any]], watcher: WatcherClient, timeout_s: float = math.inf
) -> list[Any]:
    """Run the steps and return their results, or raise as soon as `watcher` reports a failure.

    Time during which this process is stopped does not count towards `timeout_s`.
    """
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
        watcher.check()
        if timeout_s <= 0:
            raise TimedOut
        began_at = time.monotonic()
        ready = _await_any(waits, watcher)
        timeout_s -= min(time.monotonic() - began_at, _MAX_POLL_MS / 1000)


def _await_any(waits: dict[Step[Any], Wait], watcher: WatcherClient) -> list[Step[Any]]:
    wanted = {watcher.fileno(): select.POLLIN}
    for descriptor, event in filter(None, waits.values()):
        wanted[descriptor] = wanted.get(descriptor, 0) | event
    poll = select.poll()
    for descriptor, events in wanted.items():
        poll.register(descriptor, events)
    happened = dict(poll.poll(_RETRY_MS if None in waits.values() else _MAX_POLL_MS))
    if watcher.fileno() in happened:
        watcher.read()
    return [
        step
        for step, wait in waits.items()
        if not wait or happened.get(wait[0], 0) & (wait[1] | select.POLLERR | select.POLLHUP)
    ]

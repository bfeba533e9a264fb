"""What a service knows of its own health.

A service's tasks find its `Vitals` in their context, as they find the fields of its log. Outside
a service, the functions here do nothing.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from volery.runtime import clock
from volery.transport.bus import Bus

STALL_S = 60.0
"""Longer than any one step takes, such as loading the snapshot of a large cluster."""

Check = Callable[[], str | None]
"""Says why the service cannot do its job now, if it cannot."""


class ServiceHealth(NamedTuple):
    leads: bool
    leader: str | None


@dataclass
class Vitals:
    bus: Bus | None = None
    awaited: str = "it is starting"
    """Why it is not ready while it has no checks."""
    checks: list[Check] = field(default_factory=list)
    standing: Callable[[], ServiceHealth] | None = None
    loops: dict[asyncio.Task[object], tuple[str, float]] = field(default_factory=dict)
    """The name of each loop, and when it last came round."""

    def stall(self, now: float) -> str | None:
        """Why the process is worth restarting, if it is."""
        for task, (name, beat_at) in self.loops.items():
            if task.done():
                return f"its {name} loop has crashed"
            if now - beat_at > STALL_S:
                return f"its {name} loop has been stuck for {now - beat_at:.0f} s"
        return None

    def hindrance(self) -> str | None:
        if self.bus and not self.bus.is_connected:
            return f"no bus answers at {self.bus.credential.url}"
        if not self.checks:
            return self.awaited
        return next(filter(None, (check() for check in self.checks)), None)


current: ContextVar[Vitals | None] = ContextVar("vitals", default=None)
_beating: ContextVar[asyncio.Task[object] | None] = ContextVar("beating", default=None)


def beat(loop: str) -> None:
    """Call in each turn of a loop that must keep turning."""
    if (vitals := current.get()) and (task := asyncio.current_task()):
        if task not in vitals.loops:
            task.add_done_callback(lambda _: _forget_unless_crashed(vitals, task))
            _beating.set(task)
        vitals.loops[task] = (loop, clock.now())


def note_attempt() -> None:
    """A loop that keeps trying the bus is alive, whether or not the bus is.

    So is one whose tasks do, as when it reads a long stream many messages at a time.
    """
    if (vitals := current.get()) and (task := _beating.get()) in vitals.loops:
        vitals.loops[task] = (vitals.loops[task][0], clock.now())


def rest() -> None:
    """This task is about to wait, perhaps for days. Its next beat has it watched again."""
    if (vitals := current.get()) and (task := asyncio.current_task()):
        vitals.loops.pop(task, None)


@contextlib.contextmanager
def ready_unless(check: Check) -> Iterator[None]:
    """A service is ready when it has made a check, and none finds fault."""
    checks = (current.get() or Vitals()).checks
    checks.append(check)
    try:
        yield
    finally:
        checks.remove(check)


def _forget_unless_crashed(vitals: Vitals, task: asyncio.Task[object]) -> None:
    if task.cancelled() or not task.exception():
        vitals.loops.pop(task, None)

"""Tracks a service's liveness and readiness, which `health_server` reports.

A service's tasks find its `ServiceHealth` in a context variable. Outside a service there is none,
and the functions here do nothing.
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
"""A loop counts as stuck after this long. Even loading a large snapshot takes less."""

Check = Callable[[], str | None]
"""A readiness check. It returns why the service cannot work now, or None if it can."""


class LeaderStatus(NamedTuple):
    leads: bool
    leader: str | None


@dataclass
class ServiceHealth:
    bus: Bus | None = None
    not_ready_reason: str = "it is starting"
    """The reason to report while no readiness check is registered."""
    checks: list[Check] = field(default_factory=list)
    leader_status: Callable[[], LeaderStatus] | None = None
    loops: dict[asyncio.Task[object], tuple[str, float]] = field(default_factory=dict)
    """For the task of each watched loop, its name and when it last showed progress."""

    def liveness_problem(self, now: float) -> str | None:
        """Return why the process should be restarted, or None if all its loops are running."""
        for task, (name, alive_at) in self.loops.items():
            if task.done():
                return f"its {name} loop has crashed"
            if now - alive_at > STALL_S:
                return f"its {name} loop has been stuck for {now - alive_at:.0f} s"
        return None

    def readiness_problem(self) -> str | None:
        """Return why the service cannot do its work now, or None if it is ready."""
        if self.bus and not self.bus.is_connected:
            return f"no bus answers at {self.bus.credential.url}"
        if not self.checks:
            return self.not_ready_reason
        return next(filter(None, (check() for check in self.checks)), None)


current: ContextVar[ServiceHealth | None] = ContextVar("health", default=None)
_loop_task: ContextVar[asyncio.Task[object] | None] = ContextVar("loop_task", default=None)


def mark_alive(loop: str) -> None:
    """Record that the current task's loop made progress. Call it in every iteration."""
    if (health := current.get()) and (task := asyncio.current_task()):
        if task not in health.loops:
            task.add_done_callback(lambda _: _forget_unless_crashed(health, task))
            _loop_task.set(task)
        health.loops[task] = (loop, clock.now())


def note_attempt() -> None:
    """Count a call to the bus as progress of the loop that made it, or whose subtask did.

    So a loop is not taken for stuck while it retries an absent bus, or reads a long stream.
    """
    if (health := current.get()) and (task := _loop_task.get()) in health.loops:
        health.loops[task] = (health.loops[task][0], clock.now())


def mark_idle() -> None:
    """Stop watching this task's loop, which may wait for days, until its next `mark_alive`."""
    if (health := current.get()) and (task := asyncio.current_task()):
        health.loops.pop(task, None)


@contextlib.contextmanager
def ready_unless(check: Check) -> Iterator[None]:
    """Register a readiness check for the block. Being ready takes at least one, and all passing."""
    checks = (current.get() or ServiceHealth()).checks
    checks.append(check)
    try:
        yield
    finally:
        checks.remove(check)


def _forget_unless_crashed(health: ServiceHealth, task: asyncio.Task[object]) -> None:
    if task.cancelled() or not task.exception():
        health.loops.pop(task, None)

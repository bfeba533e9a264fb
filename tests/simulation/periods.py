"""The periods during which something was really broken. Faults record them for the audit."""

import contextlib
import math
from dataclasses import dataclass


@dataclass
class _Period:
    began_at: float
    ended_at: float = math.inf


class Periods:
    """Overlapping faults make one period. With `lingers`, it lasts until `recover` is called."""

    def __init__(self, world, *, lingers=False):
        self._world = world
        self._lingers = lingers
        self._causes = 0
        self._periods = [_Period(0, 0)]

    @property
    def last_ended_at(self):
        return self._periods[-1].ended_at

    def first_since(self, moment):
        """Return the start of the first period that lasted beyond `moment`, or else infinity."""
        return next((s.began_at for s in self._periods if s.ended_at > moment), math.inf)

    @contextlib.contextmanager
    def during(self):
        if self.last_ended_at < math.inf:
            self._periods.append(_Period(self._world.now))
        self._causes += 1
        yield
        self._causes -= 1
        if not self._lingers:
            self.recover()

    def recover(self):
        if not self._causes:
            self._periods[-1].ended_at = min(self.last_ended_at, self._world.now)

"""When something was really wrong. Faults write this down, and the audit reads it."""

import contextlib
import math
from dataclasses import dataclass


@dataclass
class _Spell:
    began_at: float
    ended_at: float = math.inf


class Spells:
    """Causes that overlap make one spell. One that `lingers` lasts until `recover` is called."""

    def __init__(self, world, *, lingers=False):
        self._world = world
        self._lingers = lingers
        self._causes = 0
        self._spells = [_Spell(0, 0)]

    @property
    def last_ended_at(self):
        return self._spells[-1].ended_at

    def first_since(self, moment):
        """The start of the first spell that lasted beyond `moment`, or infinity if none did."""
        return next((s.began_at for s in self._spells if s.ended_at > moment), math.inf)

    @contextlib.contextmanager
    def during(self):
        if self.last_ended_at < math.inf:
            self._spells.append(_Spell(self._world.now))
        self._causes += 1
        yield
        self._causes -= 1
        if not self._lingers:
            self.recover()

    def recover(self):
        if not self._causes:
            self._spells[-1].ended_at = min(self.last_ended_at, self._world.now)

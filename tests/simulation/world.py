"""Simulated time, and processes that can crash or stall in it.

A routine is a generator that stands in for a coroutine: it yields the seconds to sleep, or a
`Wakeup` to wait for. All chance comes from `World.random`, so a seed fixes the whole run.
"""

import heapq
import itertools
import math
from collections import Counter
from random import Random

DRIFT = 0.03
WALL_SKEW_S = 2.0

_WALL_AT_START = 1.8e9


class World:
    def __init__(self, seed, trace=None):
        self.seed = seed
        self.random = Random(seed)
        self.now = 0.0
        """The true time, which no process can read."""
        self.totals = Counter()
        self._trace = trace
        self._queue = []
        self._order = itertools.count()

    def after(self, delay_s, action, *args):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), action, args))

    def run_for(self, span_s):
        queue, until = self._queue, self.now + span_s
        while queue and queue[0][0] <= until:
            self.now, _, action, args = heapq.heappop(queue)
            action(*args)
        self.now = until

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, least, most):
        """Return a random number that is equally likely to be in each order of magnitude."""
        return math.exp(self.random.uniform(math.log(least), math.log(most)))

    def token(self):
        return f"{self.random.getrandbits(64):016x}"

    def note(self, who, what, *details):
        if self._trace:
            self._trace(" ".join([f"{self.now:9.4f} {who:<12} {what}", *map(repr, details)]))

    def count(self, who, what, *details):
        self.totals[what] += 1
        self.note(who, what, *details)


class Clock:
    """A machine's clocks since it booted. They run a little fast or slow."""

    def __init__(self, world):
        self.rate = 1 + world.random.uniform(-DRIFT, DRIFT)
        self._world = world
        self._offset = world.between(10, 1e6) - self.rate * world.now
        self._skew_s = world.random.uniform(-WALL_SKEW_S, WALL_SKEW_S)

    def now(self):
        return self._offset + self.rate * self._world.now

    def wall(self):
        return _WALL_AT_START + self._skew_s + self._world.now


class Process:
    """A simulated process. Its timers and input queue up in a stall, and vanish in a crash."""

    FAULT_POINTS = ()
    """The names of the places in its routines at which a fault can be timed to strike."""

    def __init__(self, world, name, clock):
        self.world = world
        self.name = name
        self.clock = clock
        self.is_alive = True
        self.is_stalled = False
        self.trap = None
        """The fault point that a fault is waiting for, and the wakeup to notify on reaching it."""
        self._late_timers, self._unread_input = [], []

    def crash(self):
        self.is_alive = False

    def stall(self):
        self.is_stalled = True

    def wake(self):
        self.is_stalled = False
        backlogs, self._late_timers, self._unread_input = (
            [self._late_timers, self._unread_input],
            [],
            [],
        )
        self.world.random.shuffle(backlogs)
        for action, args in itertools.chain(*backlogs):
            self._run(self._unread_input, action, args)

    def deliver(self, action, *args):
        self._run(self._unread_input, action, args)

    def after(self, delay_s, action, *args):
        """Set a timer on the process's own clock."""
        self.world.after(delay_s / self.clock.rate, self._on_timer, action, args)

    def start(self, routine):
        self.after(0, self.advance, routine)

    def advance(self, routine):
        wait = next(routine, None)
        if isinstance(wait, Wakeup):
            wait.sleeper = routine
        elif wait is not None:
            self.after(wait, self.advance, routine)

    def fault_point(self, point):
        """Let a fault that is waiting for this point strike now."""
        if self.trap and self.trap[0] == point:
            self.trap[1].notify()
            self.trap = None
            yield 0

    def _on_timer(self, action, args):
        self._run(self._late_timers, action, args)

    def _run(self, backlog, action, args):
        if not self.is_alive:
            return
        if self.is_stalled:
            backlog.append((action, args))
        else:
            action(*args)


class Wakeup:
    """An `asyncio.Event` for one routine, which clears itself: `yield wakeup.within(seconds)`."""

    def __init__(self, process):
        self.sleeper = None
        self._process = process
        self._is_set = False
        self._waits = 0

    def within(self, timeout_s):
        if self._is_set:
            self._is_set = False
            return 0
        self._waits += 1
        if timeout_s < math.inf:
            self._process.after(timeout_s, self._time_out, self._waits)
        return self

    def notify(self):
        if self.sleeper:
            self._waits += 1
            self._process.after(0, self._resume, self.sleeper)
            self.sleeper = None
        else:
            self._is_set = True

    def _time_out(self, wait):
        if wait == self._waits:
            sleeper, self.sleeper = self.sleeper, None
            self._process.advance(sleeper)

    def _resume(self, sleeper):
        self._is_set = False
        self._process.advance(sleeper)

"""Simulates core NATS: messages arrive promptly and in order, unless a `Trouble` interferes."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Trouble:
    """The chances that a message is dropped, repeated or delayed. None matches any process."""

    sender: str | None = None
    receiver: str | None = None
    drop: float = 0
    repeat: float = 0
    delay: float = 0
    longest_delay_s: float = 0


class Network:
    def __init__(self, world):
        self.reconnects = Counter()
        self._world = world
        self._latency_s = world.between(0.0002, 0.02)
        self._troubles = []
        self._listeners = defaultdict(dict)

    def subscribe(self, process, subject, handler):
        self._listeners[subject][process.name] = (process, handler)

    def unsubscribe(self, process, subject):
        del self._listeners[subject][process.name]

    def publish(self, sender, subject, message):
        self._world.note(sender.name, f"-> {subject}", message)
        for name, (process, handler) in self._listeners[subject].items():
            for delay_s in self.transit(sender.name, name):
                self._world.after(delay_s, process.deliver, handler, sender.name, message)

    @contextlib.contextmanager
    def troubled(self, *troubles):
        self._troubles += troubles
        yield
        for trouble in troubles:
            self._troubles.remove(trouble)

    def transit(self, sender, receiver):
        """Return the delay of each copy of one message that arrives. The list may be empty."""
        delays = [self._latency_s]
        for trouble in self._troubles:
            if trouble.sender in (None, sender) and trouble.receiver in (None, receiver):
                delays = [late for delay_s in delays for late in self._suffer(trouble, delay_s)]
        return delays

    def _suffer(self, trouble, delay_s):
        world = self._world
        if world.chance(trouble.drop):
            world.totals["messages dropped"] += 1
            return
        if world.chance(trouble.delay):
            world.totals["messages delayed"] += 1
            delay_s += world.between(0.001, trouble.longest_delay_s)
        yield delay_s
        if world.chance(trouble.repeat):
            world.totals["messages repeated"] += 1
            yield delay_s + world.between(0.001, trouble.longest_delay_s)

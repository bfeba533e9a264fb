"""Judges silence from heartbeats. Pure: time is an argument.

A verdict must be a fact: for so many seconds, nobody answered this node's heartbeats. Only then
does it prove that leases have lapsed. So silence counts only while this detector was itself
listening and sure that it led.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass

from volery.messages.protocol import (
    Heartbeat,
    HeartbeatAck,
    Rejoin,
    Silence,
    Verdicts,
    WatchedNodes,
)
from volery.messages.timing import Timing

TICK_S = 0.1

_STALL_HEARTBEATS = 1.0
_SMOOTHING = 0.1
_DEVIATIONS = 4


@dataclass(slots=True)
class _Watched:
    epoch: int
    heard_at: float
    mean_gap: float
    gap_variance: float = 0.0

    def hear(self, now: float, longest_gap: float) -> None:
        surprise = min(now - self.heard_at, longest_gap) - self.mean_gap
        self.mean_gap += _SMOOTHING * surprise
        self.gap_variance = (1 - _SMOOTHING) * (self.gap_variance + _SMOOTHING * surprise**2)
        self.heard_at = now

    def patience(self, timing: Timing) -> float:
        """The silence that is unusual for this node: a jittery link is given longer."""
        unusual = self.mean_gap + _DEVIATIONS * math.sqrt(self.gap_variance)
        return min(max(unusual, 2 * timing.heartbeat_s), timing.node_lease_s)


class Detector:
    def __init__(self, now: float) -> None:
        self._timing = Timing()
        self._nodes: OrderedDict[str, _Watched] = OrderedDict()  # Longest silent first.
        self._listening_since = self._ticked_at = now
        self._spoke_at = -math.inf
        self._late: set[str] = set()
        self._listed_up_to = 0
        """The last epoch that the latest whole roster knew of."""

    def doubt_self(self, now: float) -> None:
        """After an election, a reconnect or a stall: count every node as heard just now."""
        self._listening_since = self._ticked_at = now

    def on_roster(self, roster: WatchedNodes, now: float) -> None:
        self._timing = roster.timing
        if roster.whole:
            self._listed_up_to = roster.last_epoch
            for name in self._nodes.keys() - roster.epochs.keys():
                del self._nodes[name]
        for name, epoch in roster.epochs.items():
            node = self._nodes.setdefault(name, _Watched(0, now, roster.timing.heartbeat_s))
            if node.epoch != epoch:
                node.epoch, node.heard_at = epoch, now
                self._nodes.move_to_end(name)

    def on_heartbeat(self, name: str, heartbeat: Heartbeat, now: float) -> HeartbeatAck | Rejoin:
        """A node that is not watched yet is answered too: its silence has not begun to count."""
        if node := self._nodes.get(name):
            if heartbeat.epoch < node.epoch:
                return Rejoin(epoch=heartbeat.epoch)
            if node.heard_at < self._listening_since:
                node.heard_at = now  # The gap may have been ours, so it is no part of its history.
            else:
                node.hear(now, self._timing.failed_after_s)
            self._nodes.move_to_end(name)
        elif heartbeat.epoch <= self._listed_up_to:  # It has failed, or a restored log lacks it.
            return Rejoin(epoch=heartbeat.epoch)
        return HeartbeatAck(epoch=heartbeat.epoch, sent_at=heartbeat.sent_at)

    def tick(self, now: float) -> Verdicts | None:
        """Call every `TICK_S`, and only while sure of the lead."""
        if now - self._ticked_at > max(_STALL_HEARTBEATS * self._timing.heartbeat_s, 5 * TICK_S):
            self.doubt_self(now)
        self._ticked_at = now
        late = self._late_nodes(now)
        names = {silence.node for silence in late}
        period = self._timing.heartbeat_s / (5 if late else 1)
        if names == self._late and now - self._spoke_at < period:
            return None
        self._late, self._spoke_at = names, now
        return Verdicts(late=late)

    def _late_nodes(self, now: float) -> list[Silence]:
        late = []
        for name, node in self._nodes.items():
            if now - node.heard_at < 2 * self._timing.heartbeat_s:
                break
            silent_s = now - max(node.heard_at, self._listening_since)
            # Doubt restarts the count, but does not bring back a node that was late already.
            if silent_s >= node.patience(self._timing) or name in self._late:
                late.append(Silence(node=name, epoch=node.epoch, silent_s=silent_s))
        return late

"""Decides from heartbeats which nodes are late. This module is pure: time is an argument.

A verdict states that nobody answered a node's heartbeats for so many seconds, which proves that
shorter leases have lapsed. So silence counts only while this detector listens and is sure it leads.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass

from volery.messages.committee import QuietSpan, Stamp
from volery.messages.detection import Silence, Verdicts, WatchedNodes
from volery.messages.protocol import Heartbeat, HeartbeatAck, Rejoin
from volery.messages.timing import Timing

TICK_S = 0.1

_STALL_HEARTBEATS = 1.0
_SMOOTHING = 0.1
_DEVIATIONS = 4


@dataclass(slots=True)
class _WatchedNode:
    epoch: int
    heard_at: float
    mean_gap: float
    gap_variance: float = 0.0

    def record_heartbeat(self, now: float, longest_gap: float) -> None:
        deviation = min(now - self.heard_at, longest_gap) - self.mean_gap
        self.mean_gap += _SMOOTHING * deviation
        self.gap_variance = (1 - _SMOOTHING) * (self.gap_variance + _SMOOTHING * deviation**2)
        self.heard_at = now

    def timeout_s(self, timing: Timing) -> float:
        """Return the silence after which this node is late. A jittery link is given longer."""
        unusual = self.mean_gap + _DEVIATIONS * math.sqrt(self.gap_variance)
        return min(max(unusual, 2 * timing.heartbeat_s), timing.node_lease_s)


class Detector:
    def __init__(self, now: float) -> None:
        self._timing = Timing()
        self._nodes: OrderedDict[str, _WatchedNode] = OrderedDict()  # Longest silent first.
        self._listening_since = self._ticked_at = now
        self._reported_at = -math.inf
        self._late: set[str] = set()
        self._listed_up_to = 0
        """The highest epoch that had been issued when the scheduler last listed all nodes."""
        self._started_at = now
        self._position = 0
        self._members: dict[str, QuietSpan | None] = {}
        """For each member of a committee, its latest span of quiet on this detector's clock."""

    def doubt_self(self, now: float) -> None:
        """Count all silence from `now`, since this detector may have missed heartbeats."""
        self._listening_since = self._ticked_at = now

    def on_watched_nodes(self, watched: WatchedNodes, now: float) -> None:
        self._timing = watched.timing
        if watched.whole:
            self._listed_up_to, self._position = watched.last_epoch, watched.position
            self._members = {name: self._members.get(name) for name in watched.members}
            for name in self._nodes.keys() - watched.epochs.keys():
                del self._nodes[name]
        for name, epoch in watched.epochs.items():
            node = self._nodes.setdefault(name, _WatchedNode(0, now, watched.timing.heartbeat_s))
            if node.epoch != epoch:
                node.epoch, node.heard_at = epoch, now
                self._nodes.move_to_end(name)

    def on_heartbeat(self, name: str, heartbeat: Heartbeat, now: float) -> HeartbeatAck | Rejoin:
        """Record a heartbeat and return the reply, which tells a node of an old epoch to rejoin."""
        # A node that is not watched yet gets an ack too, since its silence has not begun to count.
        if node := self._nodes.get(name):
            if heartbeat.epoch < node.epoch:
                return Rejoin(epoch=heartbeat.epoch)
            if node.heard_at < self._listening_since:
                # The gap may be the detector's fault, so it stays out of the statistics.
                node.heard_at = now
            else:
                node.record_heartbeat(now, self._timing.failed_after_s)
            self._nodes.move_to_end(name)
        elif heartbeat.epoch <= self._listed_up_to:  # It has failed, or a restored log lacks it.
            return Rejoin(epoch=heartbeat.epoch)
        stamp = self._note_quiet(name, heartbeat, now) if name in self._members else None
        return HeartbeatAck(epoch=heartbeat.epoch, sent_at=heartbeat.sent_at, stamp=stamp)

    def _note_quiet(self, name: str, heartbeat: Heartbeat, now: float) -> Stamp:
        """Record a member's quiet, and return the stamp for its next.

        A heartbeat that was delayed moves the start later and leaves the end, so it proves less.
        """
        if (quiet := heartbeat.quiet) and quiet.until.detector == self._started_at:
            start, end = now - quiet.for_s, quiet.until.at
            self._members[name] = QuietSpan(node=name, epoch=heartbeat.epoch, start=start, end=end)
        return Stamp(detector=self._started_at, at=now)

    def tick(self, now: float) -> Verdicts | None:
        """Return verdicts if any are due. Call this every `TICK_S`, and only while leading."""
        if now - self._ticked_at > max(_STALL_HEARTBEATS * self._timing.heartbeat_s, 5 * TICK_S):
            self.doubt_self(now)
        self._ticked_at = now
        late = self._late_nodes(now)
        names = {silence.node for silence in late}
        period = self._timing.heartbeat_s / (5 if late else 1)
        if names == self._late and now - self._reported_at < period:
            return None
        self._late, self._reported_at = names, now
        quiet = [
            span.model_copy(update={"start": span.start - now, "end": min(span.end - now, 0)})
            for span in self._members.values()
            if span and late
        ]
        return Verdicts(late=late, quiet=quiet, position=self._position)

    def _late_nodes(self, now: float) -> list[Silence]:
        late = []
        for name, node in self._nodes.items():
            if now - node.heard_at < 2 * self._timing.heartbeat_s:
                break
            silent_s = now - max(node.heard_at, self._listening_since)
            # A restarted count does not clear a node that was already late.
            if silent_s >= node.timeout_s(self._timing) or name in self._late:
                late.append(Silence(node=name, epoch=node.epoch, silent_s=silent_s))
        return late

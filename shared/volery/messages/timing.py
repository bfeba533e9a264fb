"""The times that agents, detector and scheduler must agree on for a task never to run twice."""

from typing import NamedTuple

from pydantic import PositiveFloat

from volery.wire import Message

_GRACE_PER_AGE = 0.1
_LEASE_PER_GRACE = 0.8  # The rest is the margin for clock drift and for pausing a process tree.
_MOST_HEARTBEATS_BETWEEN_RESENDS = 4


def backed_off(heartbeats: float) -> float:
    """The next pause between resends, which at a fixed pace keep a slow peer from catching up."""
    return min(2 * heartbeats, _MOST_HEARTBEATS_BETWEEN_RESENDS)


class Grace(NamedTuple):
    """How long an attempt's node may be silent before the attempt is given up."""

    least_s: float
    most_s: float

    def at(self, age_s: float) -> float:
        return min(max(age_s * _GRACE_PER_AGE, self.least_s), self.most_s)

    def lease_at(self, age_s: float) -> float:
        return _LEASE_PER_GRACE * self.at(age_s)


class Timing(Message):
    heartbeat_s: PositiveFloat = 1.0
    failed_after_s: PositiveFloat = 5.0
    """The silence after which a node has failed. It is also the shortest grace."""
    max_grace_s: PositiveFloat = 300.0

    @property
    def node_lease_s(self) -> float:
        return _LEASE_PER_GRACE * self.failed_after_s

    def grace(self, fixed_s: float | None = None) -> Grace:
        """The cluster's age-scaled grace, or a job's fixed one. None is below the node's own."""
        if fixed_s is None:
            return Grace(self.failed_after_s, self.max_grace_s)
        return Grace(least_s := max(fixed_s, self.failed_after_s), least_s)

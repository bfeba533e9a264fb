"""The timeouts that agents, detector and scheduler share, so that no task runs twice at once."""

from typing import NamedTuple

from pydantic import PositiveFloat

from volery.wire import Message

_GRACE_PER_AGE = 0.1
_LEASE_PER_GRACE = 0.8  # The rest is the margin for clock drift and for pausing a process tree.
_MAX_HEARTBEATS_BETWEEN_RESENDS = 4
_OVERDUE_HEARTBEATS = 1.5


def backed_off(heartbeats: float) -> float:
    """Return the next delay between resends, in heartbeats. Doubling lets a slow peer catch up."""
    return min(2 * heartbeats, _MAX_HEARTBEATS_BETWEEN_RESENDS)


class Grace(NamedTuple):
    """How long an attempt's node may be silent: a tenth of the attempt's age, within bounds."""

    least_s: float
    most_s: float

    def at(self, age_s: float) -> float:
        return min(max(age_s * _GRACE_PER_AGE, self.least_s), self.most_s)

    def lease_at(self, age_s: float) -> float:
        """Return how long the rank may run without a heartbeat ack. It is below the grace."""
        return _LEASE_PER_GRACE * self.at(age_s)


class Timing(Message):
    heartbeat_s: PositiveFloat = 1.0
    failed_after_s: PositiveFloat = 5.0
    """The silence after which a node has failed. It is also the shortest grace."""
    max_grace_s: PositiveFloat = 300.0

    @property
    def overdue_s(self) -> float:
        """The time without an answer after which a node suspects that the head is away."""
        return _OVERDUE_HEARTBEATS * self.heartbeat_s

    @property
    def node_lease_s(self) -> float:
        return _LEASE_PER_GRACE * self.failed_after_s

    def grace(self, fixed_s: float | None = None) -> Grace:
        """Return the job's fixed grace, or else the cluster's. Neither is below the node's."""
        if fixed_s is None:
            return Grace(self.failed_after_s, self.max_grace_s)
        return Grace(least_s := max(fixed_s, self.failed_after_s), least_s)

"""The choices that a cluster's admin can make for the scheduler."""

from dataclasses import dataclass, field

from volery.timing import Timing

_DAY = 86400.0


@dataclass(frozen=True)
class Rules:
    timing: Timing = field(default_factory=Timing)
    keep_jobs_s: float = 7 * _DAY
    keep_jobs_count: int = 100_000
    forget_nodes_s: float = _DAY
    move_after_s: float = 60
    """How long all of a service's replicas must have run before one leaves an overloaded node."""

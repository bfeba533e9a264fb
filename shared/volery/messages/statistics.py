"""What the scheduler tells the monitor, on `volery.internal.census`."""

import bisect
from dataclasses import dataclass, field

from volery.messages.overview import Figures
from volery.messages.status import JobState
from volery.wire import Message

TOPIC = "census"

EXAMPLES = 10
"""How many of the nodes, hosts or jobs that have one trouble are named."""


@dataclass
class Histogram:
    """Of seconds. There is a count for each upper bound, and a last one for all beyond them."""

    bounds: tuple[float, ...]
    counts: list[int] = field(default_factory=list)
    total: float = 0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, seconds)] += 1
        self.total += seconds


class Affected(Message):
    count: int = 0
    first: list[str] = []

    @property
    def is_whole(self) -> bool:
        return len(self.first) == self.count


class Statistics(Message):
    """The counters and histograms start from zero with each leader."""

    figures: Figures
    silent: Affected
    """Nodes that are unreachable or have failed, for whatever cause. As many are named as fit."""
    failed: Affected
    """Those of them that have failed, and that nobody stopped, drained or revoked."""
    quarantined: Affected
    misfits: Affected
    """Jobs that no nodes in service could hold, even if all others ended."""
    attempts: dict[JobState, int]
    requeues: dict[str, int]
    queue_wait: Histogram
    start_delay: Histogram
    rounds: Histogram


class StatisticsReply(Message):
    census: Statistics | None
    """None if the count has been broken off, so as not to hold up the scheduler. Ask again."""

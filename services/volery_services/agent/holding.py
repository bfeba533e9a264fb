"""What the agent's core knows of one rank on its node."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from volery.protocol import (
    Assignment,
    Brief,
    Cause,
    Muster,
    RankEnd,
    RankReady,
    RankReport,
    RankStart,
)
from volery.spec import JobSpec

STOPPED_EARLY = RankEnd(cause=Cause.RETURNED, detail="it was stopped before it began")


class Phase(Enum):
    PREPARING = auto()
    PREPARED = auto()
    LAUNCHED = auto()
    """From here on it has a lease. Before, it has no process, so a lapse only makes it wait."""


@dataclass(slots=True)
class Held:
    """A rank that is on this node, or that has ended here and is still wanted."""

    assignment: Assignment
    since: float
    phase: Phase = Phase.LAUNCHED
    brief: Brief | None = None
    pauses: bool = True
    devices: tuple[str, ...] = ()
    ready: RankReady | None = None
    start: RankStart | None = None
    healthy: bool = False
    end: RankEnd | None = None
    is_stopping: bool = False

    @property
    def has_lease(self) -> bool:
        return self.phase is Phase.LAUNCHED and not self.end

    def lease_from(self, sent_at: float) -> float:
        if not self.pauses:
            return math.inf
        return sent_at + self.assignment.grace.lease_at(sent_at - self.since)

    @property
    def news(self) -> RankReport:
        return RankReport(
            key=self.assignment.key,
            ready=self.ready,
            start=self.start,
            healthy=self.healthy,
            end=self.end,
        )


def is_gang(spec: JobSpec) -> bool:
    """Also with a single rank, if the job is written as one that might have more."""
    return bool(spec.nodes or spec.ranks) or spec.launch == "first"


def has_luggage(spec: JobSpec, assignment: Assignment) -> bool:
    """Whether the porter has anything to do before the launch."""
    brings = spec.files or spec.calls or spec.stored_lines or spec.packages is not None
    takes_over = assignment.checkpoint or assignment.inherits
    return bool(brings or takes_over or spec.checkpoint_dir or spec.checkpoint_by == "first")


def gpus_for(spec: JobSpec, rank: int, muster: Muster | None) -> int:
    """`mpirun` starts all of a node's processes from one place, which so needs all its GPUs."""
    if not (spec.gpus and muster and spec.launch == "first"):
        return spec.gpus
    here = [n for n, peer in enumerate(muster.peers) if peer.node == muster.peers[rank].node]
    return spec.gpus * len(here) if rank == here[0] else 0

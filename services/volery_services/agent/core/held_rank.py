"""What the agent's core knows of one rank on its node."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from volery.messages.protocol import (
    Assignment,
    Cause,
    JobDescriptor,
    RankEnd,
    RankReady,
    RankReport,
    RankStart,
    Rendezvous,
    Storing,
)
from volery.messages.stored_job import StoredJob

STOPPED_EARLY = RankEnd(cause=Cause.RETURNED, detail="it was stopped before it began")
NOT_REACHED = RankEnd(cause=Cause.RETURNED, detail="its turn did not come soon enough")


class Phase(Enum):
    PREPARING = auto()
    PREPARED = auto()
    SPRINTING = auto()
    """Handed to a keeper with followers. Which of them runs is not known until that has settled."""
    FOLLOWING = auto()
    LAUNCHED = auto()
    """From here on it has a lease. Before, it has no process, so a lapse only makes it wait."""
    PASSED = auto()
    """It ran in a sprint, and its output is being stored."""


@dataclass(slots=True)
class Held:
    """A rank that is on this node, or that has ended here and is still wanted."""

    assignment: Assignment
    since: float
    phase: Phase = Phase.LAUNCHED
    brief: JobDescriptor | None = None
    pauses: bool = True
    devices: tuple[str, ...] = ()
    ready: RankReady | None = None
    start: RankStart | None = None
    healthy: bool = False
    storing: Storing | None = None
    end: RankEnd | None = None
    is_stopping: bool = False
    took_s: float = 0

    @property
    def has_exited(self) -> bool:
        """Whether the scheduler is told, or will be, that its resources are free."""
        return bool(self.end or self.storing)

    @property
    def has_seat(self) -> bool:
        return not self.has_exited and self.phase not in (Phase.FOLLOWING, Phase.PASSED)

    @property
    def is_in_sprint(self) -> bool:
        return self.phase in (Phase.SPRINTING, Phase.FOLLOWING)

    @property
    def has_lease(self) -> bool:
        return self.phase is Phase.LAUNCHED and not self.has_exited

    def age(self, now: float) -> float:
        """A rank from before a reboot began later than now, by the machine's clock."""
        return max(now - self.since, 0)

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
            storing=None if self.end else self.storing,
            end=self.end,
            took_s=self.took_s if self.end else 0,
        )


def has_luggage(spec: StoredJob, assignment: Assignment) -> bool:
    """Whether the porter has anything to do before the launch."""
    brings = spec.files or spec.calls or spec.stored_lines or spec.packages is not None
    takes_over = assignment.checkpoint or assignment.inherits
    has_own_checkpoints = spec.checkpoint_dir or spec.checkpoint_by == "first"
    return bool(brings or takes_over or has_own_checkpoints or spec.script_path)


def gpus_for(spec: StoredJob, rank: int, muster: Rendezvous | None) -> int:
    """`mpirun` starts all of a node's processes from one place, which so needs all its GPUs."""
    if not (spec.gpus and muster and spec.launch == "first"):
        return spec.gpus
    here = [n for n, peer in enumerate(muster.peers) if peer.node == muster.peers[rank].node]
    return spec.gpus * len(here) if rank == here[0] else 0

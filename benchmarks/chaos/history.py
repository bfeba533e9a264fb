"""What a run leaves for the checker: the faults, what the user was told, and the ledgers."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from benchmarks.chaos.ledger import Ledger


class Action(StrEnum):
    KILL = "kill"
    FREEZE = "freeze"
    CUT = "cut"
    SLOW = "slow"
    OVERLOAD = "overload"
    FILL = "fill"


class Part(StrEnum):
    SERVER = "server"
    SERVICE = "service"
    CLIENT = "client"
    AGENT = "agent"
    KEEPER = "keeper"
    NODE = "node"
    """The agent, its keepers and their tasks."""
    DISK = "disk"
    HEAD = "head"
    """All servers and services."""


@dataclass(frozen=True)
class Fault:
    action: Action
    part: Part
    target: str
    """The name of the process, or of the node."""
    began_at: float
    healed_at: float
    """When it was continued or linked again, or when its successor was up."""
    keeper: int | None = None

    def silences(self, node: str, start: float, end: float) -> bool:
        """Return whether it kept that node's heartbeats from the head at some time in between."""
        is_silencing = self.action in (Action.KILL, Action.FREEZE, Action.CUT)
        is_of_node = self.target == node and self.part in (Part.AGENT, Part.NODE)
        return is_silencing and is_of_node and self.began_at < end and start < self.healed_at


class Death(NamedTuple):
    """A scheduler declared the node failed at this time."""

    node: str
    at: float


class RecordedEnd(NamedTuple):
    """Volery told the user at `seen_at` that this attempt had completed its task."""

    attempt: int
    seen_at: float


@dataclass
class Job:
    """An acknowledged job."""

    name: str
    id: int
    tasks: int = 1
    ranks: int = 1
    ends: dict[int, RecordedEnd] = field(default_factory=dict)
    complaint: str | None = None
    """What Volery said of it that it should not have: that it was unknown, say, or had failed."""
    output: str = ""
    lines: int = 0
    """The length of each rank's result, and of each of its checkpoints."""
    commits: int = 0
    """How many checkpoints each attempt makes. A job that makes any has one task."""
    results: dict[str, bytes] = field(default_factory=dict)
    checkpoint: dict[str, bytes] = field(default_factory=dict)
    """These two hold what `fetch` gave in the end, by path."""


@dataclass(frozen=True)
class History:
    jobs: list[Job]
    ledgers: list[Ledger]
    faults: list[Fault] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    """Processes that were still there after all work had ended."""
    deaths: list[Death] = field(default_factory=list)

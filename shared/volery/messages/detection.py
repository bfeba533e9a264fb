"""The messages between the scheduler and the detector. Any may be lost, late or repeated."""

from pydantic import Field

from volery.messages.committee import QuietSpan
from volery.messages.protocol import OneWay
from volery.messages.timing import Timing
from volery.wire import Message


class WatchedNodes(OneWay):
    """The nodes that the detector must watch, with their epochs: all if `whole`, else new."""

    kind = "roster"
    timing: Timing
    epochs: dict[str, int]
    whole: bool
    last_epoch: int = 0
    """The highest epoch that the log has given to any node."""
    position: int = 0
    """The number of batches in the log."""
    members: list[str] = Field(default_factory=list)
    """If `whole`, the members of every committee that a node may hold."""


class Silence(Message):
    """The detector has acknowledged no heartbeat of this node for `silent_s` in this epoch."""

    node: str
    epoch: int
    silent_s: float


class Verdicts(OneWay):
    """The detector's list of all nodes whose heartbeats are late. Any other node is alive."""

    kind = "verdicts"
    late: list[Silence]
    quiet: list[QuietSpan] = Field(default_factory=list)
    position: int = 0
    """The `position` of the latest list of nodes, which shows that these verdicts are newer."""

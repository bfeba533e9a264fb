"""A node as the scheduler holds it. These classes are also the snapshot's format."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from volery.messages.profile import StoredProfile
from volery.messages.protocol import Condition
from volery.messages.timing import Timing


class Liveness(StrEnum):
    HEARD = "heard"
    LATE = "late"
    FAILED = "failed"


class Hold(NamedTuple):
    """An admin's drain, or a quarantine. It lasts until the node is resumed."""

    reason: str
    evict_at: float | None = None


@dataclass(slots=True)
class Node:
    name: str
    identity: str
    epoch: int
    profile: StoredProfile
    timing: Timing
    liveness: Liveness = Liveness.HEARD
    failed_at: float | None = None
    condition: Condition = field(default_factory=Condition)
    hold: Hold | None = None
    succeeded_at: float = 0
    strikes: int = 0
    """Tasks that failed here since the last success here, and then completed elsewhere."""

    @property
    def takes_work(self) -> bool:
        troubled = self.hold or self.condition.problem or self.condition.leaving
        return self.liveness is Liveness.HEARD and not troubled

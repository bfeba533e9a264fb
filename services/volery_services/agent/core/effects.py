"""What the agent's core asks its shell to do. Ranks are named by their key."""

from dataclasses import dataclass

from volery.messages.protocol import (
    Assignment,
    Cause,
    Heartbeat,
    JobDescriptor,
    Join,
    Rendezvous,
    StatusReport,
)


@dataclass(frozen=True, slots=True)
class Prepare:
    """Fetch what the rank needs, and start no process of its own. A stop or a discard ends this."""

    assignment: Assignment
    brief: JobDescriptor


@dataclass(frozen=True, slots=True)
class Launch:
    assignment: Assignment
    brief: JobDescriptor
    lease_until: float
    devices: tuple[str, ...]
    muster: Rendezvous | None
    followers: tuple[Assignment, ...] = ()
    """Run these straight after it. Nothing more is asked for any of them until `on_settled`."""


@dataclass(frozen=True, slots=True)
class Renew:
    """Extend the rank's lease, unless it has lapsed."""

    key: str
    until: float


@dataclass(frozen=True, slots=True)
class Resume:
    """Give the rank a lease from a new epoch, and continue it if it is paused."""

    key: str
    until: float


@dataclass(frozen=True, slots=True)
class Stop:
    """TERM, a wait, KILL."""

    key: str
    cause: Cause = Cause.STOPPED


@dataclass(frozen=True, slots=True)
class Discard:
    """KILL whatever is left without continuing it, forget the rank, and say when it is gone."""

    key: str


@dataclass(frozen=True, slots=True)
class TryAnotherServer:
    pass


@dataclass(frozen=True, slots=True)
class GiveUp:
    reason: str


RankEffect = Prepare | Launch | Renew | Resume | Stop | Discard
Effect = Join | Heartbeat | StatusReport | RankEffect | TryAnotherServer | GiveUp

"""The events that are published on `volery.event.>`. None holds a command, variable or output."""

from typing import Literal

from volery.messages import subjects
from volery.messages.overview import Alert
from volery.messages.status import JobState, NodeState
from volery.wire import Message, Problem


class Event(Message):
    at: float

    @property
    def subject(self) -> str:
        raise NotImplementedError


class JobEvent(Event):
    """A job entered a state. A very short job skips `running`. `status` has the reason."""

    id: int
    user: str
    state: JobState
    exit_code: int | None = None

    @property
    def subject(self) -> str:
        return subjects.event("job", self.id, self.state)


class NodeEvent(Event):
    """A node entered a state. Changes between `available` and `busy` are not published."""

    name: str
    host: str
    state: NodeState
    reason: str

    @property
    def subject(self) -> str:
        return subjects.event("node", self.name, self.state)


class AlertEvent(Event):
    """An alert changed. An active one is raised again if it spreads or turns critical."""

    state: Literal["raised", "cleared"]
    alert: Alert

    @property
    def subject(self) -> str:
        return f"{subjects.event('alert')}.{self.alert.kind}.{self.state}"


class ClusterEvent(Event):
    """Hosts joined or left a cluster of close hosts. Each list has at most 100 names."""

    version: int
    cluster: str
    size: int
    joined: list[str]
    left: list[str]

    @property
    def subject(self) -> str:
        return subjects.event("topology", "cluster")


class ReachEvent(Event):
    """Pairs of hosts became unreachable or recovered. Each list has at most 100 pairs."""

    version: int
    unreachable_pairs: int
    broken: list[tuple[str, str]]
    healed: list[tuple[str, str]]

    @property
    def subject(self) -> str:
        return subjects.event("topology", "reach")


class RefusalEvent(Event):
    """A submit that had no reply subject was refused. The error names fields, not values."""

    user: str
    error: Problem

    @property
    def subject(self) -> str:
        return f"{subjects.event('refused')}.{self.user}"

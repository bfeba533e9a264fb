"""What is published on `volery.event.>`. Events hold no command, environment or output."""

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
    """A job has entered a state. A very short one skips `running`. Ask `status` for the reason."""

    id: int
    user: str
    state: JobState
    exit_code: int | None = None

    @property
    def subject(self) -> str:
        return subjects.event("job", self.id, self.state)


class NodeEvent(Event):
    """A node has entered a state. A change between `available` and `busy` is not announced."""

    name: str
    host: str
    state: NodeState
    reason: str

    @property
    def subject(self) -> str:
        return subjects.event("node", self.name, self.state)


class AlertEvent(Event):
    """An alert that stands is raised again when it spreads, or becomes critical."""

    state: Literal["raised", "cleared"]
    alert: Alert

    @property
    def subject(self) -> str:
        return f"{subjects.event('alert')}.{self.alert.kind}.{self.state}"


class ClusterEvent(Event):
    """Hosts have joined or left a cluster. The lists stop at 100 names."""

    version: int
    cluster: str
    size: int
    joined: list[str]
    left: list[str]

    @property
    def subject(self) -> str:
        return subjects.event("topology", "cluster")


class ReachEvent(Event):
    """Probed pairs of hosts have lost or regained touch. The lists stop at 100 pairs."""

    version: int
    unreachable_pairs: int
    broken: list[tuple[str, str]]
    healed: list[tuple[str, str]]

    @property
    def subject(self) -> str:
        return subjects.event("topology", "reach")


class RefusalEvent(Event):
    """A submit with no reply subject was refused. Of a fault in it, only the field is named."""

    user: str
    error: Problem

    @property
    def subject(self) -> str:
        return f"{subjects.event('refused')}.{self.user}"

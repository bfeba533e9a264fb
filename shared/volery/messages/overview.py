"""The replies of the verbs `overview` and `alerts`. Times are Unix seconds."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from volery.messages.status import JobState, NodeState
from volery.wire import Message, Request

DAY_S = 86_400


class AlertKind(StrEnum):
    NO_LEADER = "no_leader"
    NODE_FAILED = "node_failed"
    NODE_QUARANTINED = "node_quarantined"
    PARTITION = "partition"
    STORE_FILLING = "store_filling"
    CAPACITY = "capacity"
    JOB_FITS_NO_NODE = "job_fits_no_node"


class Alert(Message):
    """One stands for all the nodes, hosts or jobs that have the same trouble."""

    kind: AlertKind
    about: str = ""
    """The service, store, resource or cluster, for the kinds that have an alert for each."""
    severity: Literal["warning", "critical"]
    summary: str
    since: float
    count: int = 1
    nodes: list[str] = []
    """This and the next two hold the first few of `count`."""
    hosts: list[str] = []
    jobs: list[int] = []
    cleared_at: float | None = None


class ListAlerts(Request):
    pass


class Alerts(Message):
    active: list[Alert]
    """The gravest first."""
    cleared: list[Alert]
    """The latest first."""


class Use(Message):
    """Of `cpus`, `memory` or `disk` in bytes, `gpus`, `bandwidth` in bit/s, or `resource:NAME`."""

    used: float
    total: float
    spare: float = 0
    """Of a store: how much of what is used is old, and goes when room is needed."""


class Figures(Message):
    """What the scheduler counts."""

    nodes: dict[NodeState, int]
    jobs: dict[JobState, int]
    """Of those that are kept."""
    tasks_queued: int
    tasks_running: int
    longest_wait_s: float
    """Of the jobs that have not started, and wait only for room or for their user's limit."""
    resources: dict[str, Use]
    """Of the nodes that take work."""


class History(Message):
    """Columns of equal length, oldest first. A value is null where it was not known."""

    step_s: float
    at: list[float]
    tasks_queued: list[float | None]
    tasks_running: list[float | None]
    used: dict[str, list[float | None]]
    total: dict[str, list[float | None]]


class AskOverview(Request):
    span_s: Annotated[float, Field(ge=0, le=DAY_S)] = 900
    """How far back the history goes. It is rounded up to 0, 15 minutes, an hour or a day."""


class Overview(Message):
    at: float
    figures: Figures | None
    """Null while no scheduler answers."""
    leaders: dict[str, str | None]
    """By service, the host and process that leads it."""
    stores: dict[str, Use]
    """In bytes: `files`, `output`, and the bus's `disk`, as far as they are known."""
    alerts: list[Alert]
    history: History

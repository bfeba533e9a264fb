"""The requests and replies of `overview`, `alerts` and `link`. Times are Unix seconds."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from volery.messages.status import JobState, NodeState
from volery.wire import Message, Request

DAY_S = 86_400
LINK_LASTS_S = 120

Secret = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=256, repr=False)]


class AlertKind(StrEnum):
    NO_LEADER = "no_leader"
    NODE_FAILED = "node_failed"
    NODE_QUARANTINED = "node_quarantined"
    PARTITION = "partition"
    STORE_FILLING = "store_filling"
    CAPACITY = "capacity"
    JOB_FITS_NO_NODE = "job_fits_no_node"


class Alert(Message):
    """A problem in the cluster. One alert covers all nodes, hosts or jobs that have it."""

    kind: AlertKind
    about: str = ""
    """The service, store, resource or cluster, for kinds that have one alert for each."""
    severity: Literal["warning", "critical"]
    summary: str
    since: float
    count: int = 1
    """How many nodes, hosts or jobs are affected. The next three lists name the first few."""
    nodes: list[str] = []
    hosts: list[str] = []
    jobs: list[int] = []
    cleared_at: float | None = None


class ListAlerts(Request):
    pass


class Alerts(Message):
    active: list[Alert]
    """The alerts that are raised now, the most severe first."""
    cleared: list[Alert]
    """The alerts that were cleared recently, the latest first."""


class Use(Message):
    """How much of a resource or a store is in use. Sizes are in bytes, bandwidth in bit/s."""

    used: float
    total: float
    spare: float = 0
    """For a store, the part of `used` that is old and is deleted when space is needed."""


class Figures(Message):
    """The scheduler's counts of nodes, jobs, tasks and resources."""

    nodes: dict[NodeState, int]
    jobs: dict[JobState, int]
    """How many of the jobs that are still kept are in each state."""
    tasks_queued: int
    tasks_running: int
    longest_wait_s: float
    """The longest wait of an unstarted job that lacks only resources or its user's quota."""
    resources: dict[str, Use]
    """`cpus`, `memory`, `disk`, `gpus`, `bandwidth` and `resource:NAME` of nodes in service."""


class History(Message):
    """Time series of equal length, oldest first. A value is null where it was not known."""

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
    """The host and process id of each service's leader, or null if it has none."""
    stores: dict[str, Use]
    """The use of `files`, `output` and the bus's `disk`, as far as it is known."""
    alerts: list[Alert]
    history: History


class AskLink(Request):
    password: Secret


class LoginLink(Message):
    """To log in, open `url` with `#ticket=` and the ticket appended. It works once."""

    url: str
    ticket: str = Field(repr=False)

"""The messages of the topology service: agents' probe reports, and users' queries."""

import ipaddress
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from volery import limits
from volery.messages import subjects
from volery.units import Rtt
from volery.wire import Base64Bytes, Message, Request

REPORT = "rtt"
"""The kind of an agent's `RttReport`."""
PROBE_PLAN = "probes"
"""The kind of the `ProbePlan` that an agent is sent."""
REACH = "reach"
"""The kind of a node's empty request for its `Reach`."""
VERSIONS = subjects.internal("topology.version")
PAGES = subjects.internal("topology.page")

PROBE_EVERY_S = 2.0
"""How often a target is probed, unless it is a landmark of a large cluster."""
REPORT_EVERY_S = 2.0
"""How often an agent reports, until its plan says otherwise."""

Source = Literal["measured", "estimated", "unreachable", "unknown"]
Linkage = Literal["min", "max", "avg"]


def _unicast_address(text: str) -> str:
    """Accept only the IP address of a single host, since agents send probes to it as it is."""
    address = ipaddress.ip_address(text)
    if address.is_multicast or address.is_unspecified or "%" in text:
        raise ValueError("other hosts cannot send probes to this address")
    return str(address)


Name = Annotated[str, Field(min_length=1, max_length=limits.HOST_CHARACTERS)]
Address = Annotated[str, Field(max_length=64), AfterValidator(_unicast_address)]
Port = Annotated[int, Field(ge=1, le=65535)]
Period = Annotated[float, Field(gt=0, le=600)]
Unchecked = Annotated[float, Field(allow_inf_nan=True)]
"""A number that is validated later, so that one bad value does not void a whole report."""


class Sample(Message):
    """An agent's measurement of its path to one host."""

    host: Name
    rtt_us: Unchecked | None = None
    """The shortest of the latest round trips. None if no probe was ever answered."""
    age_s: Unchecked = 0
    """The time since the last answer, or since the first probe."""
    loss: Unchecked = 0
    silent: bool = False
    """Whether probes have gone unanswered for so long that the path counts as broken."""


class RttReport(Message):
    """All of an agent's measurements. Each report replaces the last, so any may be lost."""

    host: Name
    address: Address
    port: Port
    zone: Name | None = None
    rack: Name | None = None
    bus_rtt_us: Unchecked | None = None
    plan: Annotated[str, Field(max_length=64)] = ""
    """The digest of the plan that the agent follows."""
    every_s: Period = REPORT_EVERY_S
    samples: Annotated[tuple[Sample, ...], Field(max_length=limits.PROBE_TARGETS)] = ()


class ProbeTarget(Message):
    host: Name
    address: Address
    port: Port
    every_s: Period


class ProbePlan(Message):
    """Tells an agent which hosts to probe, and the key that authenticates probes."""

    digest: str
    key: Base64Bytes = Field(repr=False)
    report_every_s: Period
    targets: Annotated[tuple[ProbeTarget, ...], Field(max_length=limits.PROBE_TARGETS)]


class Reach(Message):
    """How many paths from one node's host are measured, and which hosts it cannot reach."""

    measured: int
    unreachable: list[str]
    udp_blocked: bool


class Host(Message):
    name: str
    nodes: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()
    cluster: str | None = None
    zone: str | None = None
    rack: str | None = None
    bus_rtt_us: float | None = None
    udp_blocked: bool = False
    """No probe gets through, so distances are estimated from bus round trips and labels."""


class LinkColumns(Message):
    """The probed pairs, as parallel lists. `a` and `b` index the hosts of all pages."""

    a: list[int] = Field(default_factory=list)
    b: list[int] = Field(default_factory=list)
    rtt_us: list[float | None] = Field(default_factory=list)
    """None for an unreachable pair."""
    age_s: list[float] = Field(default_factory=list)
    loss: list[float] = Field(default_factory=list)


class PageRequest(Request):
    """Asks for a page. `{}` gets page 0 and the version for the rest. On `conflict`, restart."""

    version: int | None = None
    """The newest, if left out."""
    page: Annotated[int, Field(ge=0)] = 0


class Page(Message):
    """One of the `pages` pages of a snapshot of the topology."""

    version: int
    taken_at: float
    pages: int
    hosts: tuple[Host, ...] = ()
    links: LinkColumns = Field(default_factory=LinkColumns)


class NewVersion(Message):
    version: int


class Distance(Message):
    """How far apart two hosts are, and how that is known."""

    rtt_us: float | None
    """None when the pair is unreachable or unknown."""
    source: Source
    age_s: float | None = None
    """How old the measurement was when the snapshot was taken."""
    loss: float | None = None
    """The share of recent probes that got no answer."""
    basis: Literal["detour", "bus"] | None = None
    """What an estimate is based on: paths through a third host, or the bus and labels."""


class DistanceRequest(Request):
    a: Name
    b: Name


class DistancesRequest(Request):
    host: Name
    cursor: Name | None = None


class Distances(Message):
    distances: dict[str, Distance]
    cursor: str | None = None


class ClustersRequest(Request):
    """Asks for `k` groups of close hosts, or without `k` for the natural clusters."""

    k: Annotated[int, Field(ge=1)] | None = None
    linkage: Linkage = "avg"
    """Which distance between the hosts of two groups counts as the groups' distance."""


class Clusters(Message):
    clusters: list[list[str]]
    names: list[str] | None = None
    """For natural clusters, the name of each. It stays the same as hosts come and go."""


class ClosestRequest(Request):
    """Asks for `k` close hosts. With `within`, it fails unless all are that close together."""

    k: Annotated[int, Field(ge=1)]
    within: Rtt | None = None


class Closest(Message):
    """The hosts with the smallest diameter that was found: the longest round trip among them."""

    hosts: list[str]
    diameter_us: float | None
    """None if the distance between two of them is unknown."""
    estimated: bool = False


class HeatmapRequest(Request):
    rows: tuple[Name, Name] | None = None
    """The first and the last host to show. All hosts, if it is left out or names a lost one."""
    columns: tuple[Name, Name] | None = None
    marked: Annotated[frozenset[Name], Field(max_length=limits.TOPOLOGY_NODES)] = frozenset()
    """Hosts to highlight. Each band says how many of them it has."""


class Band(Message):
    """One row or column of a heatmap: the neighbouring hosts from `first` to `last`."""

    first: str
    last: str
    hosts: int
    cluster: str | None
    """The hosts' cluster, or None if they are not all in the same one."""
    marked: int


class Fork(Message):
    """The point in the cluster tree at which two neighbouring bands separate."""

    depth: int
    rtt_us: float | None
    """The median round trip across the fork. In a large cluster it comes from a sample."""


class Axis(Message):
    bands: list[Band]
    forks: list[Fork]


class Heatmap(Message):
    """The last five lists have one value for each cell, row by row."""

    taken_at: float | None
    hosts: int
    clusters: int
    rows: Axis
    columns: Axis
    rtt_us: list[float | None]
    """The mean round trip of the cell's pairs that have one."""
    pairs: list[int]
    """How many pairs of hosts the cell has. Those in none of the next three are estimated."""
    measured: list[int]
    unreachable: list[int]
    unknown: list[int]

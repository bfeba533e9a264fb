"""What agents, the topology service and its users say to each other."""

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


def _one_hosts_address(text: str) -> str:
    """Agents send to it as it is, so it may need no look-up and reach no more than one host."""
    address = ipaddress.ip_address(text)
    if address.is_multicast or address.is_unspecified or "%" in text:
        raise ValueError("other hosts cannot send probes to this address")
    return str(address)


Name = Annotated[str, Field(min_length=1, max_length=limits.HOST_CHARACTERS)]
Address = Annotated[str, Field(max_length=64), AfterValidator(_one_hosts_address)]
Port = Annotated[int, Field(ge=1, le=65535)]
Period = Annotated[float, Field(gt=0, le=600)]
Reading = Annotated[float, Field(allow_inf_nan=True)]
"""Taken as it comes and judged later, so that one bad number does not void a whole report."""


class Sample(Message):
    """What an agent knows of its path to one host."""

    host: Name
    rtt_us: Reading | None = None
    """The least of the latest answers. None if there has never been one."""
    age_s: Reading = 0
    """The time since the last answer, or since the first probe."""
    loss: Reading = 0
    silent: bool = False
    """Whether probes have gone unanswered for long enough to give the path up."""


class RttReport(Message):
    """An agent's whole view. Each replaces the one before, so any may be lost."""

    host: Name
    address: Address
    port: Port
    zone: Name | None = None
    rack: Name | None = None
    bus_rtt_us: Reading | None = None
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
    digest: str
    key: Base64Bytes = Field(repr=False)
    report_every_s: Period
    targets: Annotated[tuple[ProbeTarget, ...], Field(max_length=limits.PROBE_TARGETS)]


class Reach(Message):
    """How the probes of one node's host fare."""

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
    """No probe gets through, so its distances come from bus round trips and labels."""


class LinkColumns(Message):
    """Probed pairs, one per position. `a` and `b` count through the hosts of all pages."""

    a: list[int] = Field(default_factory=list)
    b: list[int] = Field(default_factory=list)
    rtt_us: list[float | None] = Field(default_factory=list)
    """None for an unreachable pair."""
    age_s: list[float] = Field(default_factory=list)
    loss: list[float] = Field(default_factory=list)


class PageRequest(Request):
    """Send `{}`, and then ask for the other pages of that version. On `conflict`, start again."""

    version: int | None = None
    """The newest, if left out."""
    page: Annotated[int, Field(ge=0)] = 0


class Page(Message):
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
    """What an estimate rests on: measured paths through a third host, or the bus and labels."""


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
    k: Annotated[int, Field(ge=1)] | None = None
    linkage: Linkage = "avg"


class Clusters(Message):
    clusters: list[list[str]]
    names: list[str] | None = None
    """The lasting name of each natural cluster."""


class ClosestRequest(Request):
    k: Annotated[int, Field(ge=1)]
    within: Rtt | None = None


class Closest(Message):
    """The hosts with the least diameter that was found."""

    hosts: list[str]
    diameter_us: float | None
    """None if the distance between two of them is unknown."""
    estimated: bool = False


class HeatmapRequest(Request):
    rows: tuple[Name, Name] | None = None
    """The first and the last host. All hosts, if left out or if one of the two has gone."""
    columns: tuple[Name, Name] | None = None
    marked: Annotated[frozenset[Name], Field(max_length=limits.TOPOLOGY_NODES)] = frozenset()


class Band(Message):
    first: str
    last: str
    hosts: int
    cluster: str | None
    """None unless all its hosts are in the same."""
    marked: int


class Fork(Message):
    """Where in the tree two neighbouring bands part."""

    depth: int
    rtt_us: float | None
    """The median across that fork, from a sample in a large cluster."""


class Axis(Message):
    bands: list[Band]
    forks: list[Fork]


class Heatmap(Message):
    """The last five have a value for each cell, row by row. Pairs not counted are estimated."""

    taken_at: float | None
    hosts: int
    clusters: int
    rows: Axis
    columns: Axis
    rtt_us: list[float | None]
    """The mean of the pairs that have one."""
    pairs: list[int]
    measured: list[int]
    unreachable: list[int]
    unknown: list[int]

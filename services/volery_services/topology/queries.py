"""Answers the topology verbs, each from one snapshot. This module is pure."""

import bisect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from volery import limits
from volery.messages import verbs
from volery.messages.topology import (
    Closest,
    ClosestRequest,
    Clusters,
    ClustersRequest,
    Distance,
    DistanceRequest,
    Distances,
    DistancesRequest,
    Reach,
)
from volery.messages.verbs import Verb
from volery.topology.heatmap import heatmap
from volery.topology.snapshot import Topology
from volery.wire import Message

_LISTED = 100


def distance(topology: Topology, request: DistanceRequest) -> Distance:
    return topology.distance(request.a, request.b)


def distances(topology: Topology, request: DistancesRequest) -> Distances:
    origin = topology.host_of(request.host)
    start = bisect.bisect(topology.hosts, request.cursor or "")
    page = topology.hosts[start : (stop := start + limits.PAGE_ITEMS)]
    return Distances(
        distances={host: topology.distance(origin, host) for host in page if host != origin},
        cursor=page[-1] if stop < len(topology.hosts) else None,
    )


def clusters(topology: Topology, request: ClustersRequest) -> Clusters:
    names = list(topology.clusters()) if request.k is None else None
    return Clusters(clusters=topology.clusterize(request.k, request.linkage), names=names)


def closest(topology: Topology, request: ClosestRequest) -> Closest:
    within_us = None if request.within is None else request.within / timedelta(microseconds=1)
    return topology.closest(request.k, within_us)


def reach(topology: Topology, node: str) -> Reach:
    host, measurements = topology.host_of(node), topology._table.measurements
    sources = {other: found.source for other, found in topology.distances(host).items()}
    return Reach(
        measured=list(sources.values()).count("measured"),
        unreachable=[other for other in sources if sources[other] == "unreachable"][:_LISTED],
        udp_blocked=measurements.hosts[topology.hosts.index(host)].udp_blocked,
    )


HANDLERS: dict[Verb[Any, Any], Callable[[Topology, Any], Message]] = {
    verbs.DISTANCE: distance,
    verbs.DISTANCES: distances,
    verbs.CLUSTERS: clusters,
    verbs.CLOSEST: closest,
    verbs.HEATMAP: heatmap,
}

"""Merges the agents' reports into one result for each host and each probed pair. It is pure."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from volery.messages.topology import PROBE_EVERY_S, Host
from volery.topology.measurements import UNREACHABLE, Links
from volery_services.topology.roster import NodeEntry

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Survey:
    hosts: tuple[Host, ...]
    links: Links
    probers: tuple[NodeEntry, ...]
    """For each host, the one node on it that sends and answers probes."""
    present: Mask
    """For each host, whether its reports still arrive."""


def survey(members: Iterable[NodeEntry], now: float) -> Survey:
    nodes_on: dict[str, list[NodeEntry]] = {}
    for member in sorted(members, key=lambda member: (member.report.host, member.node)):
        nodes_on.setdefault(member.report.host, []).append(member)
    probers = tuple(
        min(nodes, key=lambda node: (not node.is_present(now), not node.peers))
        for nodes in nodes_on.values()
    )
    present = np.array([prober.is_present(now) for prober in probers], bool)
    directed, ever_answered = _directed_links(probers, now)
    slack_s = max((prober.period_s for prober in probers), default=0) + 2 * PROBE_EVERY_S
    links = _one_per_pair(directed, slack_s)
    blocked = _udp_blocked(links, ever_answered, present)
    hosts = tuple(map(_host, probers, nodes_on.values(), blocked.tolist()))
    return Survey(hosts, links[~(blocked[links.a] | blocked[links.b])], probers, present)


def _directed_links(probers: tuple[NodeEntry, ...], now: float) -> tuple[Links, Mask]:
    """Return each prober's results for known hosts, and which hosts ever exchanged a probe."""
    index = {prober.report.host: number for number, prober in enumerate(probers)}
    counts = [len(prober.peers) for prober in probers]
    origin = np.repeat(np.arange(len(probers)), counts)
    peer = np.array([index.get(host, -1) for prober in probers for host in prober.peers], np.intp)
    since_report = np.repeat([now - prober.heard_at for prober in probers], counts)
    rtt_us, age_s, loss, silent = np.vstack([np.empty((0, 4)), *(p.readings for p in probers)]).T

    known, ever_answered = peer >= 0, np.zeros(len(probers), bool)
    answered = known & ~np.isnan(rtt_us)
    ever_answered[origin[answered]] = ever_answered[peer[answered]] = True
    links = Links.of(
        np.minimum(origin, peer),
        np.maximum(origin, peer),
        np.where(silent, UNREACHABLE, rtt_us),
        np.where(silent, 0, age_s) + since_report,
        loss,
    )
    return links[known], ever_answered


def _one_per_pair(links: Links, slack_s: float) -> Links:
    """Keep one result per pair: the much fresher, else the one with an answer, else the larger."""
    # An answer proves both directions. The other end may only be refusing incoming datagrams.
    links = links[np.lexsort((links.b, links.a))]
    first = np.flatnonzero((links.a[1:] == links.a[:-1]) & (links.b[1:] == links.b[:-1]))
    one, other = links[first], links[first + 1]
    staleness = one.age_s - other.age_s
    weight, other_weight = (np.nan_to_num(side.rtt_us, posinf=-1) for side in (one, other))
    first_loses = np.where(abs(staleness) > slack_s, staleness > 0, weight < other_weight)
    kept = np.ones(len(links), bool)
    kept[np.where(first_loses, first, first + 1)] = False
    return links[kept]


def _udp_blocked(links: Links, ever_answered: Mask, present: Mask) -> Mask:
    """Return the hosts that report but exchange no probes, most likely because of a firewall.

    That is assumed if they never answered, or if every path among several hosts failed together.
    """
    working, tried = np.zeros((2, len(present)), bool)
    working[links.working.a] = working[links.working.b] = True
    broken = links.broken[present[links.broken.a] & present[links.broken.b]]
    tried[broken.a] = tried[broken.b] = True
    everywhere = tried.sum() > 2 and not working.any()
    blocked: Mask = tried & ~working & (everywhere | ~ever_answered)
    return blocked


def _host(prober: NodeEntry, nodes: list[NodeEntry], udp_blocked: bool) -> Host:
    return Host(
        name=prober.report.host,
        nodes=tuple(member.node for member in nodes),
        addresses=tuple(sorted({member.report.address for member in nodes})),
        zone=prober.report.zone,
        rack=prober.report.rack,
        bus_rtt_us=prober.report.bus_rtt_us,
        udp_blocked=udp_blocked,
    )

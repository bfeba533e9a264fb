"""Weighs what the agents report into one verdict on each host and each probed pair. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from volery.messages.topology import PROBE_EVERY_S, Host
from volery.topology.measurements import UNREACHABLE, Links
from volery_services.topology.roster import Member

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Survey:
    hosts: tuple[Host, ...]
    links: Links
    probers: tuple[Member, ...]
    """For each host, the one of its nodes that probes and is probed."""
    present: Mask
    """Whether each host is still heard on the bus."""


def survey(members: Iterable[Member], now: float) -> Survey:
    nodes_on: dict[str, list[Member]] = {}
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


def _directed_links(probers: tuple[Member, ...], now: float) -> tuple[Links, Mask]:
    """Each prober's verdicts on known hosts, and which hosts have ever exchanged a probe."""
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
    """Where both ends have a verdict: the far fresher, else one that answers, else the larger.

    An answer shows that both directions work. The other end may just refuse unasked datagrams.
    """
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
    """The hosts that the bus hears but no probe does, where a firewall is likelier than a fault.

    That is so if they never answered, or if every path among several hosts failed together.
    """
    working, tried = np.zeros((2, len(present)), bool)
    working[links.working.a] = working[links.working.b] = True
    broken = links.broken[present[links.broken.a] & present[links.broken.b]]
    tried[broken.a] = tried[broken.b] = True
    everywhere = tried.sum() > 2 and not working.any()
    blocked: Mask = tried & ~working & (everywhere | ~ever_answered)
    return blocked


def _host(prober: Member, nodes: list[Member], udp_blocked: bool) -> Host:
    return Host(
        name=prober.report.host,
        nodes=tuple(member.node for member in nodes),
        addresses=tuple(sorted({member.report.address for member in nodes})),
        zone=prober.report.zone,
        rack=prober.report.rack,
        bus_rtt_us=prober.report.bus_rtt_us,
        udp_blocked=udp_blocked,
    )

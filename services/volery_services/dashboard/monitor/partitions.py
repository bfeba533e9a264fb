"""Tells a broken network from dead nodes, as far as that can be done. Pure.

A cut may leave the bus whole, so that both sides say what they cannot reach. Or it takes one side
off the bus too, and then all that shows is a cluster of hosts that has fallen silent as one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from volery.messages.overview import Alert, AlertKind
from volery.messages.statistics import EXAMPLES, Statistics
from volery_services.dashboard.monitor.reading import Network, Reading

_MOST_CLUSTERS = 10
"""That have an alert of their own. The alert for failed nodes counts them all."""


def is_unclear(reading: Reading, census: Statistics) -> bool:
    """Whether a partition that is not found may be there all the same."""
    if not (network := _network_to_judge(reading, census)):
        return True
    if not (network.broken and reading.lately_silent):
        return False
    down = _hosts_with(network, census.silent.first)
    return any(map(down.isdisjoint, network.broken))


def among_the_living(reading: Reading, census: Statistics, at: float) -> Iterator[Alert]:
    if not ((network := _network_to_judge(reading, census)) and network.broken):
        return
    excused = _hosts_with(network, reading.lately_silent)
    if pairs := list(filter(excused.isdisjoint, network.broken)):
        cut_off = Counter(host for pair in pairs for host in pair)
        who = " and ".join(pairs[0])
        if len(pairs) > 1:
            who = f"{len(pairs):,} pairs of hosts, such as {who},"
        yield Alert(
            kind=AlertKind.PARTITION,
            severity="critical",
            summary=f"{who} are up but cannot reach each other",
            since=at,
            count=len(cut_off),
            hosts=[host for host, _ in cut_off.most_common(EXAMPLES)],
        )


def off_the_bus(
    reading: Reading, census: Statistics, standing: Iterable[Alert], at: float
) -> Iterator[Alert]:
    """The topology soon forgets silent hosts, so from then on an alert rests on its own nodes."""
    if not (failed := set(census.failed.first)):
        return
    silent = set(census.silent.first)
    kept = {alert.about: alert for alert in standing if alert.nodes}
    for alert in kept.values():
        is_as_silent = silent.issuperset(alert.nodes) and len(silent) >= alert.count
        if is_as_silent and not failed.isdisjoint(alert.nodes):
            yield alert
    if not reading.network or census.silent.count == sum(census.figures.nodes.values()):
        return
    nodes_on, room = reading.network.nodes_on, _MOST_CLUSTERS - len(kept)
    lost = _hosts_with(reading.network, failed)
    for name, hosts in reading.network.clusters.items():
        nodes = [node for host in hosts for node in nodes_on[host]]
        has_fallen_silent = silent.issuperset(nodes) and len(lost.intersection(hosts)) > 1
        if has_fallen_silent and room > 0 and name not in kept:
            room -= 1
            yield Alert(
                kind=AlertKind.PARTITION,
                about=name,
                severity="critical",
                summary=f"all {len(hosts):,} hosts of cluster {name} are cut off or down",
                since=at,
                count=len(hosts),
                nodes=[node for node in nodes if node in failed][:EXAMPLES],
                hosts=hosts[:EXAMPLES],
            )


def _network_to_judge(reading: Reading, census: Statistics) -> Network | None:
    """A broken path means nothing unless we know which nodes are dead."""
    knows_the_dead = reading.leaders.get("detector") and census.silent.is_whole
    return reading.network if knows_the_dead else None


def _hosts_with(network: Network, nodes: Iterable[str]) -> set[str]:
    """One node probes for its whole host, and it may be any of them."""
    wanted = set(nodes)
    return {host for host, its in network.nodes_on.items() if not wanted.isdisjoint(its)}

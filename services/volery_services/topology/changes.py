"""The events that tell one snapshot from the one before. Pure."""

from collections.abc import Iterator

from volery.messages.events import ClusterEvent, ReachEvent
from volery.topology.measurements import Measurements

_NAMES_PER_EVENT = 100


def cluster_events(previous: Measurements, current: Measurements) -> Iterator[ClusterEvent]:
    before, after = previous.clusters(), current.clusters()
    for name in sorted(before | after):
        were, are = set(before.get(name, ())), set(after.get(name, ()))
        if were != are:
            yield ClusterEvent(
                at=current.taken_at or 0,
                version=current.version,
                cluster=name,
                size=len(are),
                joined=sorted(are - were)[:_NAMES_PER_EVENT],
                left=sorted(were - are)[:_NAMES_PER_EVENT],
            )


def reach_event(previous: Measurements, current: Measurements) -> ReachEvent | None:
    were, are = _broken_pairs(previous), _broken_pairs(current)
    index = {host.name: number for number, host in enumerate(current.hosts)}
    # A pair that is no longer probed, as when its host is forgotten, has not healed.
    healed = [
        (a, b)
        for a, b in were - are
        if a in index and b in index and current.links.find(index[a], index[b]) is not None
    ]
    if not healed and are <= were:
        return None
    return ReachEvent(
        at=current.taken_at or 0,
        version=current.version,
        unreachable_pairs=len(are),
        broken=sorted(are - were)[:_NAMES_PER_EVENT],
        healed=sorted(healed)[:_NAMES_PER_EVENT],
    )


def _broken_pairs(measurements: Measurements) -> set[tuple[str, str]]:
    broken, hosts = measurements.links.broken, measurements.hosts
    ends = zip(broken.a.tolist(), broken.b.tolist(), strict=True)
    return {(hosts[a].name, hosts[b].name) for a, b in ends}

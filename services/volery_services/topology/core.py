"""Computes a snapshot, its events and the next probe plans from the agents' reports. It is pure."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from volery.messages.events import ClusterEvent, ReachEvent
from volery.messages.topology import REPORT_EVERY_S, ProbePlan, ProbeTarget
from volery.topology.measurements import Measurements
from volery.topology.table import DistanceTable
from volery_services.topology import naming, planning
from volery_services.topology.roster import LONGEST_PERIOD_S, NodeEntry
from volery_services.topology.survey import survey

_REPORTS_PER_S = 250
_NAMES_PER_EVENT = 100


@dataclass(frozen=True, eq=False)
class CarriedState:
    """The state that one snapshot passes to the next. A new leader has only the measurements."""

    measurements: Measurements = field(default_factory=Measurements)
    plans: Mapping[str, ProbePlan] = field(default_factory=dict)
    """The latest probe plan of each node, by the node's name."""
    pending: naming.PendingChanges = field(default_factory=naming.PendingChanges)


class Recomputed(NamedTuple):
    memory: CarriedState
    table: DistanceTable
    events: list[ClusterEvent | ReachEvent]


def period_s(nodes: int) -> float:
    """Return the seconds between reports and between snapshots, which keep the load level."""
    return min(LONGEST_PERIOD_S, max(REPORT_EVERY_S, nodes // _REPORTS_PER_S))


def is_due(nodes: int, has_changes: bool, since_last_s: float) -> bool:
    """Return whether to take a snapshot. A change hastens it, but less so in a large cluster."""
    is_early_allowed = has_changes and since_last_s >= nodes / _REPORTS_PER_S
    return is_early_allowed or since_last_s >= period_s(nodes)


def recompute(
    members: Sequence[NodeEntry], memory: CarriedState, key: bytes, now: float, wall_time: float
) -> Recomputed:
    found, previous = survey(members, now), memory.measurements
    # Versions follow the clock, so they still rise after all instances have restarted.
    version = max(previous.version + 1, int(wall_time * 1000))
    table = DistanceTable.of(Measurements(found.hosts, found.links, version, wall_time))

    names, pending = naming.name_clusters(table, previous, memory.pending, now)
    hosts = (host.model_copy(update={"cluster": names.get(host.name)}) for host in found.hosts)
    current = replace(table.measurements, hosts=tuple(hosts))
    events: list[ClusterEvent | ReachEvent] = [*_cluster_events(previous, current)]
    if reach := _reach_event(previous, current):
        events.append(reach)

    unconfirmed = {
        member.node: plan.targets
        for member in members
        if (plan := memory.plans.get(member.node)) and plan.digest != member.report.plan
    }
    targets = planning.plan(found, table, unconfirmed, wall_time - (previous.taken_at or 0))
    by_node = {prober.node: its for prober, its in zip(found.probers, targets, strict=True)}
    every_s = period_s(len(members))
    plans = {m.node: _probe_plan(by_node.get(m.node, ()), key, every_s) for m in members}
    return Recomputed(
        CarriedState(current, plans, pending), replace(table, measurements=current), events
    )


def _probe_plan(targets: Sequence[ProbeTarget], key: bytes, every_s: float) -> ProbePlan:
    content = repr([every_s, *((t.host, t.address, t.port, t.every_s) for t in targets)])
    digest = hashlib.blake2s(content.encode(), key=key, digest_size=8).hexdigest()
    return ProbePlan(digest=digest, key=key, report_every_s=every_s, targets=tuple(targets))


def _cluster_events(previous: Measurements, current: Measurements) -> Iterator[ClusterEvent]:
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


def _reach_event(previous: Measurements, current: Measurements) -> ReachEvent | None:
    were, are = set(previous.broken_pairs()), set(current.broken_pairs())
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

"""From the agents' reports to a snapshot, its events and the next probe plans. Pure."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from volery.messages.events import ClusterEvent, ReachEvent
from volery.messages.topology import REPORT_EVERY_S, ProbePlan, ProbeTarget
from volery.topology.measurements import Measurements
from volery.topology.table import Table
from volery_services.topology import changes, naming, planning
from volery_services.topology.roster import LONGEST_PERIOD_S, Member
from volery_services.topology.survey import survey

_REPORTS_PER_S = 250


@dataclass(frozen=True, eq=False)
class Memory:
    """What one snapshot hands to the next. A new leader starts with only the measurements."""

    measurements: Measurements = field(default_factory=Measurements)
    plans: Mapping[str, ProbePlan] = field(default_factory=dict)
    """By node."""
    probation: naming.Probation = field(default_factory=naming.Probation)


class Outcome(NamedTuple):
    memory: Memory
    table: Table
    events: list[ClusterEvent | ReachEvent]


def period_s(nodes: int) -> float:
    """How often agents report and snapshots are taken, so that the service's load stays level."""
    return min(LONGEST_PERIOD_S, max(REPORT_EVERY_S, nodes // _REPORTS_PER_S))


def is_due(nodes: int, has_news: bool, since_last_s: float) -> bool:
    """News goes out at once in a small cluster. A large one always has some, so it must wait."""
    return since_last_s >= period_s(nodes) or (has_news and since_last_s >= nodes / _REPORTS_PER_S)


def recompute(
    members: Sequence[Member], memory: Memory, key: bytes, now: float, wall_time: float
) -> Outcome:
    found, previous = survey(members, now), memory.measurements
    # From the clock, so that versions still rise when every instance has been restarted.
    version = max(previous.version + 1, int(wall_time * 1000))
    table = Table.of(Measurements(found.hosts, found.links, version, wall_time))

    names, probation = naming.name_clusters(table, previous, memory.probation, now)
    hosts = (host.model_copy(update={"cluster": names.get(host.name)}) for host in found.hosts)
    current = replace(table.measurements, hosts=tuple(hosts))
    events: list[ClusterEvent | ReachEvent] = [*changes.cluster_events(previous, current)]
    if reach := changes.reach_event(previous, current):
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
    return Outcome(Memory(current, plans, probation), replace(table, measurements=current), events)


def _probe_plan(targets: Sequence[ProbeTarget], key: bytes, every_s: float) -> ProbePlan:
    content = repr([every_s, *((t.host, t.address, t.port, t.every_s) for t in targets)])
    digest = hashlib.blake2s(content.encode(), key=key, digest_size=8).hexdigest()
    return ProbePlan(digest=digest, key=key, report_every_s=every_s, targets=tuple(targets))

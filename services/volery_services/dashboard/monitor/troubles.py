"""What is wrong in one reading. Pure. `alarms` decides when that is worth telling."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from volery.overview import Alert, AlertKind, Use
from volery.runtime.census import EXAMPLES, Affected, Census
from volery.status import NodeState
from volery.units import Size
from volery_services.dashboard.monitor.reading import ROLES, STORES, Network, Reading

Key = tuple[AlertKind, str]

RAISE_AT = 0.9
CLEAR_BELOW = 0.8

_NAMED_IN_SUMMARY = 3
_WITHOUT_A_LEADER = {
    "scheduler": "no job is taken or placed",
    "detector": "a node that dies is not noticed",
    "store": "output and files cannot be stored or read",
    "topology": "distances are not measured",
}
_WHEN_FULL = {
    "files": ("the file store", "sent files, results and checkpoints are refused"),
    "output": ("the output store", "the oldest output is dropped early"),
    "disk": ("the bus's disk", "the cluster stops"),
}


class Troubles(NamedTuple):
    found: dict[Key, Alert]
    unknown: set[Key | AlertKind]
    """What the reading has no word on."""

    def is_unknown(self, key: Key) -> bool:
        return key in self.unknown or key[0] in self.unknown


def find(reading: Reading, standing: Container[Key], at: float) -> Troubles:
    """A level whose alert is `standing` must fall further before it counts as well again."""

    def is_high(kind: AlertKind, about: str, use: Use) -> bool:
        return use.used >= use.total * (CLEAR_BELOW if (kind, about) in standing else RAISE_AT)

    found = [_no_leader(role, at) for role, leader in reading.leaders.items() if leader is None]
    for store, use in reading.stores.items():
        if is_high(AlertKind.STORE_FILLING, store, use):
            found.append(_store_filling(store, use, at))
    unknown = _unknown_in(reading)
    if census := reading.census:
        found += _of_nodes_and_jobs(census, at)
        for resource, use in census.figures.resources.items():
            if is_high(AlertKind.CAPACITY, resource, use):
                found.append(_capacity(resource, use, census.figures.tasks_queued, at))
    if reading.network and AlertKind.PARTITION not in unknown:
        found += _partition(reading.network, reading.lately_silent, at)
    return Troubles({(alert.kind, alert.about): alert for alert in found}, unknown)


def _unknown_in(reading: Reading) -> set[Key | AlertKind]:
    unknown: set[Key | AlertKind] = {
        *((AlertKind.NO_LEADER, role) for role in ROLES if role not in reading.leaders),
        *((AlertKind.STORE_FILLING, store) for store in STORES if store not in reading.stores),
    }
    if (census := reading.census) is None:
        unknown.update(set(AlertKind) - {AlertKind.NO_LEADER, AlertKind.STORE_FILLING})
    elif reading.network is None or census.silent.count > len(census.silent.first):
        unknown.add(AlertKind.PARTITION)
    return unknown


def _no_leader(role: str, at: float) -> Alert:
    return Alert(
        kind=AlertKind.NO_LEADER,
        about=role,
        severity="warning" if role == "topology" else "critical",
        summary=f"the {role} service has no leader, so {_WITHOUT_A_LEADER[role]}",
        since=at,
    )


def _store_filling(store: str, use: Use, at: float) -> Alert:
    name, outcome = _WHEN_FULL[store]
    level = f"{Size(int(use.used))} of {Size(int(use.total))}"
    return Alert(
        kind=AlertKind.STORE_FILLING,
        about=store,
        severity="critical" if store == "disk" else "warning",
        summary=f"{name} holds {level}; when it is full, {outcome}",
        since=at,
    )


def _capacity(resource: str, use: Use, queued: int, at: float) -> Alert:
    name = {"cpus": "CPUs", "gpus": "GPUs"}.get(resource, resource.removeprefix("resource:"))
    waiting = f", and {queued:,} task{' waits' if queued == 1 else 's wait'}" if queued else ""
    return Alert(
        kind=AlertKind.CAPACITY,
        about=resource,
        severity="warning",
        summary=f"{use.used / use.total:.0%} of the {name} in use{waiting}",
        since=at,
    )


def _of_nodes_and_jobs(census: Census, at: float) -> Iterator[Alert]:
    nodes = census.figures.nodes
    is_any_left = nodes[NodeState.AVAILABLE] or nodes[NodeState.BUSY]
    for kind, affected, verbs in (
        (AlertKind.NODE_FAILED, census.failed, ("has failed", "have failed")),
        (AlertKind.NODE_QUARANTINED, census.quarantined, ("is quarantined", "are quarantined")),
    ):
        if affected.count:
            yield Alert(
                kind=kind,
                severity="warning" if is_any_left else "critical",
                summary=_sentence("node", affected, *verbs),
                since=at,
                count=affected.count,
                nodes=affected.first,
            )
    if (misfits := census.misfits).count:
        yield Alert(
            kind=AlertKind.JOB_FITS_NO_NODE,
            severity="warning",
            summary=_sentence("job", misfits, "fits no node in service", "fit no node in service"),
            since=at,
            count=misfits.count,
            jobs=list(map(int, misfits.first)),
        )


def _partition(network: Network, silent: frozenset[str], at: float) -> Iterator[Alert]:
    down = {host for host, nodes in network.nodes_on.items() if silent.issuperset(nodes)}
    if pairs := [pair for pair in network.broken if down.isdisjoint(pair)]:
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


def _sentence(noun: str, affected: Affected, of_one: str, of_many: str) -> str:
    names = ", ".join(affected.first[:_NAMED_IN_SUMMARY])
    if affected.count == 1:
        return f"{noun} {names} {of_one}"
    more = ", ..." if affected.count > _NAMED_IN_SUMMARY else ""
    return f"{affected.count:,} {noun}s {of_many}: {names}{more}"

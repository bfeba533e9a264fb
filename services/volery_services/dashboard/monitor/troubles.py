"""What is wrong in one reading. Pure. `alarms` decides when that is worth telling."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from volery import limits
from volery.messages.overview import Alert, AlertKind, Use
from volery.messages.statistics import EXAMPLES, Affected, Statistics
from volery.messages.status import NodeState
from volery.units import Size
from volery_services.dashboard.monitor import partitions
from volery_services.dashboard.monitor.reading import ROLES, STORES, Reading

Key = tuple[AlertKind, str]

_LOW_SHARE = 0.1
_AMPLE_BYTES = 20 * limits.GIB
"""A large disk can be nine tenths full and have room for years."""
_NAMED_IN_SUMMARY = 3
_WITHOUT_A_LEADER = {
    "scheduler": "no job is taken or placed",
    "detector": "a node that dies is not noticed",
    "store": "output and files cannot be stored or read",
    "topology": "distances are not measured",
}
_WHEN_FULL = {
    "files": ("the file store", "those over their share lose files, or must wait"),
    "output": ("the output store", "those who have the most lose their oldest output"),
    "disk": ("the bus's disk", "the cluster stops"),
}


class Troubles(NamedTuple):
    found: dict[Key, Alert]
    unknown: set[Key | AlertKind]
    """What the reading has no word on."""

    def is_unknown(self, key: Key) -> bool:
        return key in self.unknown or key[0] in self.unknown


def find(reading: Reading, standing: Mapping[Key, Alert], at: float) -> Troubles:
    """A level whose alert is `standing` must fall further before it counts as well again."""

    def is_high(key: Key, use: Use, ample: float = math.inf) -> bool:
        margin = min(use.total * _LOW_SHARE, ample)
        return use.total - use.used <= margin * (2 if key in standing else 1)

    found = [_no_leader(role, at) for role, leader in reading.leaders.items() if leader is None]
    if reading.leaders.get("scheduler") and not (reading.census or reading.is_counting):
        found.append(_no_leader("scheduler", at, "a leader that does not answer"))
    for store, use in reading.stores.items():
        if is_high(
            (AlertKind.STORE_FILLING, store),
            Use(used=use.used - use.spare, total=use.total),
            _AMPLE_BYTES,
        ):
            found.append(_store_filling(store, use, at))
    if census := reading.census:
        found += _of_nodes_and_jobs(census, at)
        for resource, use in census.figures.resources.items():
            if is_high((AlertKind.CAPACITY, resource), use):
                found.append(_capacity(resource, use, census.figures.tasks_queued, at))
        cuts = [alert for alert in standing.values() if alert.kind is AlertKind.PARTITION]
        found += partitions.off_the_bus(reading, census, cuts, at)
        found += partitions.among_the_living(reading, census, at)
    by_key = {(alert.kind, alert.about): alert for alert in found}
    return Troubles(by_key, _unknown_in(reading) - by_key.keys())


def _unknown_in(reading: Reading) -> set[Key | AlertKind]:
    unknown: set[Key | AlertKind] = {
        *((AlertKind.NO_LEADER, role) for role in ROLES if role not in reading.leaders),
        *((AlertKind.STORE_FILLING, store) for store in STORES if store not in reading.stores),
    }
    if (census := reading.census) is None:
        unknown.update(set(AlertKind) - {AlertKind.NO_LEADER, AlertKind.STORE_FILLING})
    elif not census.silent.is_whole:
        unknown.add(AlertKind.PARTITION)
    elif partitions.is_unclear(reading, census):
        unknown.add((AlertKind.PARTITION, ""))
    return unknown


def _no_leader(role: str, at: float, has: str = "no leader") -> Alert:
    return Alert(
        kind=AlertKind.NO_LEADER,
        about=role,
        severity="warning" if role == "topology" else "critical",
        summary=f"the {role} service has {has}, so {_WITHOUT_A_LEADER[role]}",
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


def _of_nodes_and_jobs(census: Statistics, at: float) -> Iterator[Alert]:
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
                nodes=affected.first[:EXAMPLES],
            )
    if nodes[NodeState.FAILED] and not (is_any_left or census.failed.count):
        yield Alert(
            kind=AlertKind.NODE_FAILED,
            severity="critical",
            summary="no node is in service: all have been stopped or taken out",
            since=at,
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


def _sentence(noun: str, affected: Affected, of_one: str, of_many: str) -> str:
    names = ", ".join(affected.first[:_NAMED_IN_SUMMARY])
    if affected.count == 1:
        return f"{noun} {names} {of_one}"
    more = ", ..." if affected.count > _NAMED_IN_SUMMARY else ""
    return f"{affected.count:,} {noun}s {of_many}: {names}{more}"

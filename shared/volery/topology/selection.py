"""Chooses the hosts for a task's ranks. Pure, deterministic, and safe to call from any thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats, Indices
from volery.topology.proximity import Field, tightest
from volery.topology.table import Table
from volery.topology.thrift import least_wasteful
from volery.units import format_seconds

_ANY_REACHABLE = np.finfo(np.float32).max


@dataclass(frozen=True, slots=True)
class Offer:
    host: str
    slots: int
    """How many of the job's ranks fit on the host now: at least one."""
    cpus: float
    """All the host's CPUs, which an exclusive job takes whether it uses them or not."""


@dataclass(frozen=True, slots=True)
class Demand:
    ranks: int
    rank_cpus: float = 1
    """The ranks use the same wherever they go, so the least waste is the fewest CPUs taken."""
    one_per_host: bool = False
    single_host: bool = False
    exclusive: bool = False
    anywhere: bool = False
    within_us: float | None = None
    near: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Selection:
    ranks_on: dict[str, int]
    diameter_us: float | None
    """None if the distance between two of the hosts is unknown."""
    measured_at: float | None
    """The wall time of the oldest measurement between them, if every pair was measured."""
    estimated: bool = False
    """Whether the diameter rests on an estimate for some pair."""


@dataclass(frozen=True, slots=True)
class Shortfall:
    reason: str


def select(table: Table, offers: Sequence[Offer], demand: Demand) -> Selection | Shortfall:
    """Place all the ranks or none. Among equal choices, earlier offers win."""
    if shortfall := _lack_of_room(offers, demand):
        return shortfall
    if demand.single_host:
        offers = [offer for offer in offers if offer.slots >= demand.ranks]
    offers = sorted(offers, key=lambda offer: offer.host not in table.index)
    most = 1 if demand.one_per_host else demand.ranks
    slots = np.minimum([offer.slots for offer in offers], most)
    rows = table.indices(offer.host for offer in offers)
    padded, bound = table.cautious, _ANY_REACHABLE
    if demand.within_us is not None:
        padded, bound = table.at_worst, np.float32(min(demand.within_us, float(UNKNOWN) / 2))
    field = Field(padded, rows, slots, _reach(table, padded, offers, demand.near))

    chosen = _choose(field, offers, demand, bound)
    if chosen is None:
        return Shortfall(
            f"no free hosts with room for {demand.ranks} ranks can all reach each other"
        )
    ranks_on = _fill(chosen, slots, demand.ranks)
    chosen = np.array(list(ranks_on))
    spread = table.spread(rows[chosen])
    if demand.within_us is not None and (width := field.diameter(chosen)) > bound:
        return _too_wide(float(width), len(chosen), spread.estimated, demand)
    return Selection({offers[host].host: ranks for host, ranks in ranks_on.items()}, *spread)


def _choose(
    field: Field, offers: Sequence[Offer], demand: Demand, bound: np.float32
) -> Indices | None:
    millicpus = [round(offer.cpus * 1000) for offer in offers if demand.exclusive]

    def best_of(among: Field, hosts: Indices) -> Indices | None:
        among = among.only(hosts)
        if demand.exclusive:
            found = least_wasteful(among, np.take(millicpus, hosts), demand.ranks, bound)
        else:
            found = tightest(among, demand.ranks)
        return None if found is None else hosts[found]

    if demand.anywhere and not (demand.exclusive or demand.near):
        first = _first_that_fit(field, demand.ranks)
        if first is not None and field.diameter(first) <= bound:
            return first
    chosen = best_of(field, np.arange(len(field)))
    apart = field.without_reach()
    if chosen is None or field.reach[chosen].max() <= apart.diameter(chosen):
        return chosen
    # If the `near` hosts are far from all, that distance hides how wide the group itself is.
    other = best_of(apart, np.flatnonzero(field.reach <= field.diameter(chosen)))
    return other if other is not None and apart.diameter(other) < apart.diameter(chosen) else chosen


def _first_that_fit(field: Field, wanted: int) -> Indices | None:
    chosen, open_hosts = [], np.ones(len(field), bool)
    while wanted > 0 and open_hosts.any():
        chosen.append(host := open_hosts.argmax())
        wanted -= int(field.slots[host])
        open_hosts &= field.distances(np.array([host]))[0] < UNREACHABLE
        open_hosts[host] = False
    return np.array(chosen) if wanted <= 0 else None


def _reach(table: Table, padded: Floats, offers: Sequence[Offer], near: Sequence[str]) -> Floats:
    """Each offer's distance to the farthest `near` host."""
    reach = np.zeros(len(offers), np.float32)
    rows = table.indices(offer.host for offer in offers if near)
    for anchor, row in zip(near, table.indices(near), strict=True):
        distances = padded[row, rows]
        if anchor not in table.index:
            distances[[offer.host == anchor for offer in offers]] = 0
        np.maximum(reach, distances, out=reach)
    # They are no part of the task, so being cut off from them is the last choice, not a ban.
    return np.minimum(reach, 2 * UNKNOWN)


def _fill(hosts: Indices, slots: Indices, ranks: int) -> dict[int, int]:
    """Deal the ranks to the roomiest hosts first, so that as few as possible are used."""
    ranks_on = {}
    for host in hosts[np.argsort(-slots[hosts], kind="stable")].tolist():
        if ranks:
            ranks_on[host] = min(ranks, int(slots[host]))
            ranks -= ranks_on[host]
    return ranks_on


def _lack_of_room(offers: Sequence[Offer], demand: Demand) -> Shortfall | None:
    kind = "idle" if demand.exclusive else "free"
    if not offers:
        return Shortfall(f"no {kind} host has room for a rank")
    if demand.single_host:
        room = 1 if demand.one_per_host else max(offer.slots for offer in offers)
        reason = f"the roomiest {kind} host fits {room} of the {demand.ranks} ranks"
    elif demand.one_per_host:
        room = len(offers)
        reason = f"{demand.ranks} hosts are needed, and {room} {'are' if room > 1 else 'is'} {kind}"
    else:
        room = sum(offer.slots for offer in offers)
        reason = f"the {kind} hosts fit {room} of the {demand.ranks} ranks"
    return Shortfall(reason) if room < demand.ranks else None


def _too_wide(width_us: float, hosts: int, estimated: bool, demand: Demand) -> Shortfall:
    assert demand.within_us is not None
    asked = format_seconds(demand.within_us / 1e6)
    near = ", ".join(demand.near[:3]) + (", ..." if len(demand.near) > 3 else "")
    if width_us >= UNKNOWN:
        target = f"{asked} of {near}" if near else asked
        return Shortfall(f"no free hosts with enough room are known to be within {target}")
    found = format_seconds(width_us / 1e6)
    if found == asked:
        found, asked = f"{width_us:g} us", f"{demand.within_us:g} us"
    subject = "the closest free host is"
    if hosts > 1:
        subject = f"the closest {hosts} free hosts {'may be' if estimated else 'are'}"
    place = "apart"
    if near:
        place = f"from {near}" if hosts == 1 else f"from {near} or each other"
    return Shortfall(f"{subject} {found} {place}, over the {asked} asked for")

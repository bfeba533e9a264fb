"""Chooses the hosts for a task's ranks. It is deterministic, and safe to call from any thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volery.topology.closest import HostPool, tightest
from volery.topology.exclusive import least_wasteful
from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats, IndexArray, plain
from volery.topology.table import DistanceTable
from volery.units import format_seconds

_ANY_REACHABLE = np.finfo(np.float32).max


@dataclass(frozen=True, slots=True)
class HostOffer:
    host: str
    slots: int
    """How many of the job's ranks fit on the host now. This is at least one."""
    cpus: float
    """The host's total CPUs, all of which an exclusive job takes whether it uses them or not."""


@dataclass(frozen=True, slots=True)
class HostRequest:
    """A task's ranks, and its placement options, which mean what the flags of `submit` mean."""

    ranks: int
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
    """The longest round trip between two of the hosts. None if any of those is unknown."""
    measured_at: float | None
    """The wall time of the oldest measurement between them, if every pair was measured."""
    estimated: bool = False
    """Whether the distance of at least one pair is an estimate."""


@dataclass(frozen=True, slots=True)
class Shortfall:
    reason: str


def select(
    table: DistanceTable, offers: Sequence[HostOffer], demand: HostRequest
) -> Selection | Shortfall:
    """Choose hosts for all the ranks, or say why there are none. Earlier offers win ties."""
    if shortfall := _lack_of_room(offers, demand):
        return shortfall
    if demand.single_host:
        offers = [offer for offer in offers if offer.slots >= demand.ranks]
    offers = sorted(offers, key=lambda offer: offer.host not in table.index)
    max_slots = 1 if demand.one_per_host else demand.ranks
    slots = np.minimum([offer.slots for offer in offers], max_slots)
    rows = table.indices(offer.host for offer in offers)
    padded, bound = table.conservative, _ANY_REACHABLE
    if demand.within_us is not None:
        padded, bound = table.worst_case, np.float32(min(demand.within_us, float(UNKNOWN) / 2))
    pool = HostPool(padded, rows, slots, _reach(table, padded, offers, demand.near))

    chosen = _choose(pool, offers, demand, bound)
    if chosen is None:
        room = f"room for {demand.ranks} ranks"
        return Shortfall(f"no free hosts with {room} can all reach each other")
    ranks_on = _fill(chosen, slots, demand.ranks)
    chosen = np.array(list(ranks_on))
    selection = _describe(table, rows[chosen], {offers[at].host: n for at, n in ranks_on.items()})
    if demand.within_us is not None and (width := pool.diameter(chosen)) > bound:
        return _too_wide(float(width), len(chosen), selection.estimated, demand)
    return selection


def _describe(table: DistanceTable, rows: IndexArray, ranks_on: dict[str, int]) -> Selection:
    """Return a `Selection` with the diameter of the hosts in `rows`, and how well it is known."""
    if len(rows) < 2:
        return Selection(ranks_on, 0.0, None)
    widest = table.padded[np.ix_(rows, rows)].max()
    diameter_us = plain(widest) if widest < UNKNOWN else None
    links, taken_at = table.measurements.links, table.measurements.taken_at
    if taken_at is None:
        return Selection(ranks_on, diameter_us, None)
    chosen = np.zeros(len(table.padded), bool)
    chosen[rows] = True
    ages = links.age_s[chosen[links.a] & chosen[links.b]]
    if len(ages) < len(rows) * (len(rows) - 1) // 2:
        return Selection(ranks_on, diameter_us, None, estimated=diameter_us is not None)
    return Selection(ranks_on, diameter_us, taken_at - float(ages.max()))


def _choose(
    pool: HostPool, offers: Sequence[HostOffer], demand: HostRequest, bound: np.float32
) -> IndexArray | None:
    """Return the indices of the best offers, or None. Their diameter may exceed `bound`."""
    millicpus = [round(offer.cpus * 1000) for offer in offers if demand.exclusive]

    def best_of(among: HostPool, hosts: IndexArray) -> IndexArray | None:
        among = among.only(hosts)
        if demand.exclusive:
            found = least_wasteful(among, np.take(millicpus, hosts), demand.ranks, bound)
        else:
            found = tightest(among, demand.ranks)
        return None if found is None else hosts[found]

    if demand.anywhere and not (demand.exclusive or demand.near):
        first = _first_that_fit(pool, demand.ranks)
        if first is not None and pool.diameter(first) <= bound:
            return first
    chosen = best_of(pool, np.arange(len(pool)))
    ignoring_near = pool.without_reach()
    if chosen is None or pool.reach[chosen].max() <= ignoring_near.diameter(chosen):
        return chosen
    # If the `near` hosts are far away, that distance hides the group's own diameter, so try again.
    other = best_of(ignoring_near, np.flatnonzero(pool.reach <= pool.diameter(chosen)))
    if other is not None and ignoring_near.diameter(other) < ignoring_near.diameter(chosen):
        return other
    return chosen


def _first_that_fit(pool: HostPool, wanted: int) -> IndexArray | None:
    """Take hosts in order until they have `wanted` slots, skipping any that one cannot reach."""
    chosen, open_hosts = [], np.ones(len(pool), bool)
    while wanted > 0 and open_hosts.any():
        chosen.append(host := open_hosts.argmax())
        wanted -= int(pool.slots[host])
        open_hosts &= pool.distances(np.array([host]))[0] < UNREACHABLE
        open_hosts[host] = False
    return np.array(chosen) if wanted <= 0 else None


def _reach(
    table: DistanceTable, padded: Floats, offers: Sequence[HostOffer], near: Sequence[str]
) -> Floats:
    """Return each offer's distance to the farthest `near` host."""
    reach = np.zeros(len(offers), np.float32)
    rows = table.indices(offer.host for offer in offers if near)
    for near_host, row in zip(near, table.indices(near), strict=True):
        distances = padded[row, rows]
        if near_host not in table.index:
            distances[[offer.host == near_host for offer in offers]] = 0
        np.maximum(reach, distances, out=reach)
    # A host that cannot reach a `near` host is the last choice, but it is still allowed.
    return np.minimum(reach, 2 * UNKNOWN)


def _fill(hosts: IndexArray, slots: IndexArray, ranks: int) -> dict[int, int]:
    """Assign the ranks to the hosts with the most slots first, so that the fewest are used."""
    ranks_on = {}
    for host in hosts[np.argsort(-slots[hosts], kind="stable")].tolist():
        if ranks:
            ranks_on[host] = min(ranks, int(slots[host]))
            ranks -= ranks_on[host]
    return ranks_on


def _lack_of_room(offers: Sequence[HostOffer], demand: HostRequest) -> Shortfall | None:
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


def _too_wide(width_us: float, hosts: int, estimated: bool, demand: HostRequest) -> Shortfall:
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

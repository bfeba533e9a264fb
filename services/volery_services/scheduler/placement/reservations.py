"""Reserves nodes for a job that does not fit yet, and decides which jobs may backfill them.

A reservation lasts from pass to pass, or the job would chase whichever nodes looked emptiest and
get none. It is reviewed at doubling intervals, so that it moves away from a task that never ends
but in time outlasts the tasks that do. Reservations are not logged: a new leader chooses again.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from volery.topology.selection import Selection
from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.placement.fit import Fit, Placement, ReservedNode
from volery_services.scheduler.placement.free_resources import (
    EstimateBasis,
    FreeResources,
    Timeline,
)
from volery_services.scheduler.placement.order import OVERDUE_AFTER_S, OVERDUE_AFTER_VIRTUAL
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger

_LEEWAY_LASTS_VIRTUAL = 1.0

_RESERVATIONS_KEPT = 256
_FIRST_REVIEW_S = 10.0
_NODES_COMPARED = 16


@dataclass(frozen=True)
class Reservation:
    selection: Selection
    nodes: Counter[str]
    made_at: float
    reviews: int = 0
    best_in: int | None = None
    """The topology's version, if a search chose these hosts while they were free."""
    overdue_since: float | None = None
    """The virtual time at which the job passed its waiting threshold."""


class Reservations:
    def __init__(self, ledger: Ledger, finder: Finder) -> None:
        self._ledger = ledger
        self._state = ledger.state
        self._finder = finder
        self._by_job: dict[int, Reservation] = {}

    def dry_copy(self, finder: Finder) -> Self:
        dry = type(self)(self._ledger, finder)
        dry._by_job = dict(self._by_job)
        return dry

    def drop(self, job: int) -> None:
        self._by_job.pop(job, None)

    def placement_for(self, job: int, fit: Fit) -> Placement | None:
        """Use the job's reserved hosts if they are free and a search has already chosen them."""
        own = self._by_job.get(job)
        return fit.place_on(own.selection, fit.now) if own and self._is_still_best(own) else None

    def renew(
        self, job: int, fit: Fit, taken: Selection | None, is_overdue: bool
    ) -> Reservation | None:
        """Keep, move or make the job's reservation, and return it if there are hosts for one.

        `taken` has the hosts that a search chose for the job, but that others got meanwhile.
        """
        old = self._by_job.pop(job, None)
        if not (new := self._revised(old, fit, taken)):
            return None
        since = old.overdue_since if old else None
        if since is None and is_overdue:
            since = self._state.head.virtual_time
        if new.overdue_since != since:
            new = replace(new, overdue_since=since)
        if len(self._by_job) >= _RESERVATIONS_KEPT:
            del self._by_job[next(iter(self._by_job))]
        return self._by_job.setdefault(job, new)

    def _revised(
        self, old: Reservation | None, fit: Fit, taken: Selection | None
    ) -> Reservation | None:
        kept = old if old and self._is_worth_keeping(old, fit) else None
        if taken and not (kept and self._is_still_best(kept)):
            return self._on(taken, fit, 0, self._finder.searches.topology.version) or kept
        if old and self._ledger.now >= old.made_at + _FIRST_REVIEW_S * 2**old.reviews:
            return self._choose(fit, old.reviews + 1) or kept
        return kept or self._choose(fit, 0)

    def _choose(self, fit: Fit, reviews: int) -> Reservation | None:
        """Reserve the hosts that are free soonest, or the closest if those are too far apart."""
        loads, now, finder = self._state.loads, self._ledger.now, self._finder
        nodes = sorted(self._state.nodes.values(), key=lambda node: loads[node.name].fullness)
        if not (enough := fit.enough(nodes, fit.once_drained)):
            return None
        usable = filter(fit.once_drained, nodes)
        compared = list(itertools.islice(usable, 2 * len(enough) + _NODES_COMPARED * 2**reviews))
        timeline = Timeline(self._state, {node.profile.host for node in compared}, now)
        soonest = finder.first_freed(fit, "soonest", compared, timeline.free, timeline)
        if soonest and (placement := fit.place_on(soonest, fit.given(timeline.free))):
            return Reservation(soonest, Counter(placement.nodes), now, reviews)
        selection = soonest or finder.choose(fit, "any", [*compared, *usable], fit.once_drained)
        return self._on(selection, fit, reviews, None) if selection else None

    def _on(
        self, hosts: Selection, fit: Fit, reviews: int, best_in: int | None
    ) -> Reservation | None:
        if not (placement := fit.place_on(hosts, fit.once_drained)):
            return None
        return Reservation(hosts, Counter(placement.nodes), self._ledger.now, reviews, best_in)

    def _is_still_best(self, reservation: Reservation) -> bool:
        return reservation.best_in == self._finder.searches.topology.version

    def _is_worth_keeping(self, old: Reservation, fit: Fit) -> bool:
        """Return False if the nodes no longer suit the job, or are free but too far apart."""
        if self._finder.shortfall(fit.needs) and fit.place_on(old.selection, fit.now):
            return False
        nodes = [self._state.nodes[name] for name in old.nodes if name in self._state.nodes]
        return (
            len(nodes) == len(old.nodes)
            and {node.profile.host for node in nodes} == old.selection.ranks_on.keys()
            and all(fit.once_drained(node) >= old.nodes[node.name] for node in nodes)
        )


@dataclass(frozen=True)
class BackfillWindow:
    """A reservation in one pass. Others may use what it spares, or its nodes up to `until`."""

    job: int
    reserved: dict[str, ReservedNode]
    until: float
    basis: EstimateBasis = EstimateBasis.LIMITS
    leeway_s: float = 0
    """How far past `until` a task's time limit may reach, if it is expected to end in time."""
    trusts_guesses: bool = False
    """Whether a task with no time limit may backfill if it is expected to end in time."""

    @classmethod
    def of(cls, ledger: Ledger, job: Job, fit: Fit, reservation: Reservation) -> Self:
        state, policy, since = ledger.state, ledger.rules.policy, reservation.overdue_since
        timeline = _until_it_fits(state, fit, reservation, ledger.now)
        # Guesses can be wrong many times over, so a job that has waited very long trusts none.
        waited_s = ledger.now - job.queued.at
        overdue_by = 0 if since is None else state.head.virtual_time - since
        takes_risks = policy.short and waited_s < OVERDUE_AFTER_S
        is_sure = timeline.basis is EstimateBasis.LIMITS
        trusts_guesses = takes_risks and not is_sure and overdue_by < OVERDUE_AFTER_VIRTUAL
        leeway_s = waited_s if takes_risks and overdue_by < _LEEWAY_LASTS_VIRTUAL else 0
        if policy.backfill:
            free = timeline.free if is_sure or trusts_guesses else FreeResources(state)
            reserved = _reserved_nodes(state, job, reservation, free)
        else:
            usable = filter(fit.once_drained, state.open.values())
            reserved = {node.name: ReservedNode(job.id, job.user) for node in usable}
        return cls(job.id, reserved, timeline.at, timeline.basis, leeway_s, trusts_guesses)

    def admits(self, job: Job, expected_s: float | None, now: float) -> bool:
        """Return whether a task of this job would end early enough to use the reserved nodes."""
        left_s = self.until - now
        should_end_in_time = expected_s is not None and expected_s <= left_s
        if job.limit_s is None:
            return should_end_in_time and self.trusts_guesses and not job.spec.service
        return job.limit_s <= left_s + (self.leeway_s if should_end_in_time else 0)


def _until_it_fits(state: State, fit: Fit, reservation: Reservation, now: float) -> Timeline:
    timeline = Timeline(state, reservation.selection.ranks_on, now)
    slots = fit.given(timeline.free)
    for name, ranks in reservation.nodes.items():
        while slots(state.nodes[name]) < ranks and next(timeline, None):
            pass
    timeline.end_simultaneous()
    return timeline


def _reserved_nodes(
    state: State, job: Job, reservation: Reservation, free: FreeResources
) -> dict[str, ReservedNode]:
    """Return what each node can spare, if `free` is what will be free when the job starts."""
    if job.requirements.exclusive:
        names = (name for host in reservation.selection.ranks_on for name in state.hosts[host])
        return {name: ReservedNode(job.id, job.user) for name in names}
    for name, ranks in reservation.nodes.items():
        free.charge(job.requirements, name, ranks)
    return {name: ReservedNode(job.id, job.user, dict(free.on(name))) for name in reservation.nodes}

"""The nodes that a job waits for when it does not fit.

A claim lasts from pass to pass, or the job would chase whichever nodes looked emptiest and get
none. It is reviewed at doubling intervals: so it moves on from a task that never ends, and yet in
time stands for longer than the tasks that do.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace

from volery.topology.selection import Selection
from volery_services.scheduler.placement.finder import Finder
from volery_services.scheduler.placement.fit import Fit, Plan
from volery_services.scheduler.placement.free_resources import Timeline
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger

_CLAIMS_KEPT = 256
_FIRST_REVIEW_S = 10.0
_NODES_COMPARED = 16


@dataclass(frozen=True)
class Claim:
    selection: Selection
    nodes: Counter[str]
    made_at: float
    reviews: int = 0
    best_in: int | None = None
    """The topology's version, if a search chose these hosts while they were free."""
    patient_since: float | None = None
    """The turnover at which the job was first seen to have been patient enough."""


class Claims:
    def __init__(self, ledger: Ledger, finder: Finder, known: "Claims | None" = None) -> None:
        self._ledger = ledger
        self._state = ledger.state
        self._finder = finder
        self._claims: dict[int, Claim] = dict(known._claims) if known else {}

    def drop(self, job: Job) -> None:
        self._claims.pop(job.id, None)

    def plan_for(self, fit: Fit) -> Plan | None:
        """Spares a second search for the hosts that one has chosen already."""
        claim = self._claims.get(fit.job.id)
        return fit.plan(claim.selection, fit.now) if claim and self._is_still_best(claim) else None

    def renew(self, fit: Fit, taken: Selection | None, has_been_patient: bool) -> Claim | None:
        """`taken` are hosts that a search chose for the job, but that others got meanwhile."""
        old = self._claims.pop(fit.job.id, None)
        if not (claim := self._revised(old, fit, taken)):
            return None
        since = old.patient_since if old else None
        if since is None and has_been_patient:
            since = self._state.head.turnovers
        if claim.patient_since != since:
            claim = replace(claim, patient_since=since)
        if len(self._claims) >= _CLAIMS_KEPT:
            del self._claims[next(iter(self._claims))]
        self._claims[fit.job.id] = claim
        return claim

    def _revised(self, old: Claim | None, fit: Fit, taken: Selection | None) -> Claim | None:
        kept = old if old and self._is_worth_keeping(old, fit) else None
        if taken and not (kept and self._is_still_best(kept)):
            return self._on(taken, fit, 0, self._finder.searches.topology.version) or kept
        if old and self._ledger.now >= old.made_at + _FIRST_REVIEW_S * 2**old.reviews:
            return self._choose(fit, old.reviews + 1) or kept
        return kept or self._choose(fit, 0)

    def _choose(self, fit: Fit, reviews: int) -> Claim | None:
        """The hosts that will be free soonest. If those are too far apart, the closest of all."""
        loads, now = self._state.loads, self._ledger.now
        nodes = sorted(self._state.nodes.values(), key=lambda node: loads[node.name].fullness)
        if not (enough := fit.enough(nodes, fit.once_drained)):
            return None
        usable = filter(fit.once_drained, nodes)
        compared = list(itertools.islice(usable, 2 * len(enough) + _NODES_COMPARED * 2**reviews))
        timeline = Timeline(self._state, {node.profile.host for node in compared}, now)
        soonest = self._finder.first_freed(fit, "soonest", compared, timeline.rooms, timeline)
        if soonest and (plan := fit.plan(soonest, fit.given(timeline.rooms))):
            return Claim(soonest, Counter(plan.nodes), now, reviews)
        selection = soonest or self._finder.choose(
            fit, "any", [*compared, *usable], fit.once_drained
        )
        return self._on(selection, fit, reviews) if selection else None

    def _on(
        self, hosts: Selection, fit: Fit, reviews: int, best_in: int | None = None
    ) -> Claim | None:
        plan = fit.plan(hosts, fit.once_drained)
        return (
            Claim(hosts, Counter(plan.nodes), self._ledger.now, reviews, best_in) if plan else None
        )

    def _is_still_best(self, claim: Claim) -> bool:
        return claim.best_in == self._finder.searches.topology.version

    def _is_worth_keeping(self, claim: Claim, fit: Fit) -> bool:
        """Not if its nodes have left, nor if they are free and have turned out too far apart."""
        if self._finder.shortfall(fit.job) and fit.plan(claim.selection, fit.now):
            return False
        nodes = [self._state.nodes[name] for name in claim.nodes if name in self._state.nodes]
        return (
            len(nodes) == len(claim.nodes)
            and {node.profile.host for node in nodes} == claim.selection.ranks_on.keys()
            and all(fit.once_drained(node) >= claim.nodes[node.name] for node in nodes)
        )

"""Finds the nodes for one task: now, or as soon as they come free."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from datetime import timedelta

from volery.topology.selection import Demand, Selection, Shortfall
from volery.topology.snapshot import Topology
from volery_services.scheduler.placement.fit import Census, Fit, Kept, Plan, Slots
from volery_services.scheduler.placement.free_resources import Rooms
from volery_services.scheduler.placement.preference import Preference
from volery_services.scheduler.placement.searches import Searches
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Node

_WAIT_FOR_ANOTHER_NODE_S = 30.0
_VERDICTS_KEPT = 10_000
_NOW = "now"


class Finder:
    def __init__(self, ledger: Ledger, searches: Searches) -> None:
        self.searches = searches
        self._ledger = ledger
        self._state = ledger.state
        self.preference = Preference(ledger.state, ledger.rules.policy.pack)
        self._surveyed: Topology | None = None
        self._could_fit: dict[Hashable, bool] = {}

    def dry(self) -> "Finder":
        """One whose searches are its own, and are made at once."""
        finder = copy.copy(self)
        finder.searches = Searches(self.searches.topology, all_inline=True)
        return finder

    def observe(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.NodeJoined | facts.NodeForgotten):
            self._surveyed = None
        moves_a_rank = isinstance(fact, facts.Placed | facts.RankEnded)
        if isinstance(fact, facts.NodeFact) or (moves_a_rank and self._is_of_a_service(fact)):
            self._could_fit.clear()

    def could_fit(self, job: Job) -> bool:
        """Whether there would be room if all other jobs ended, distances aside."""
        if (verdict := self._could_fit.get(job.needs)) is None:
            if len(self._could_fit) >= _VERDICTS_KEPT:
                self._could_fit.clear()
            fit = Fit(self._state, job)
            enough = fit.enough(self._state.nodes.values(), fit.once_drained)
            verdict = self._could_fit[job.needs] = enough is not None
        return verdict

    def fit_for(self, job: Job, task: int, kept: Mapping[str, Kept] | None = None) -> Fit:
        """Against the nodes that the task would wait for."""
        return Fit(self._state, job, kept, self._refused(job, task))

    def find(self, fit: Fit, task: int) -> Plan | Selection | None:
        """A plan, or else hosts that were chosen for the task but have been taken since."""
        if shunned := self._shunned(fit.job, task):
            outcome = self._find(Fit(self._state, fit.job, fit.kept, shunned), "elsewhere")
            if outcome or fit.barred:
                return outcome
        return self._find(fit, _NOW)

    def shortfall(self, job: Job) -> Shortfall | None:
        """Why the latest search among free hosts found none."""
        return self.searches.last_shortfall((job.needs, _NOW))

    def first_freed(
        self, fit: Fit, purpose: str, nodes: Iterable[Node], rooms: Rooms, freed: Iterator[str]
    ) -> Selection | None:
        """Among the first hosts to have room, as `freed` ends ranks in `rooms` and names nodes."""
        census, slots, state = Census(fit.job), fit.given(rooms), self._state
        neighbours = (state.hosts[state.nodes[name].profile.host].values() for name in freed)
        changed = itertools.chain(nodes, itertools.chain.from_iterable(neighbours))
        if any(census.count(node, slots(node)) for node in changed):
            return self.choose(fit, purpose, [state.nodes[name] for name in census.nodes], slots)
        return None

    def choose(self, fit: Fit, purpose: str, nodes: list[Node], slots: Slots) -> Selection | None:
        """The closest hosts, and among equally close ones those of the earlier nodes."""
        if fit.job.goes_anywhere:
            node = next(filter(slots, nodes), None)
            return Selection({node.profile.host: 1}, None, None) if node else None
        key = (fit.job.needs, purpose)
        if not (result := self.searches.take(key)) and fit.enough(nodes, slots):
            offers = fit.offers(nodes, slots)
            self.searches.begin(key, offers, self._demand(fit.job), self._ledger.now)
            result = self.searches.take(key)
        return result if isinstance(result, Selection) else None

    def _find(self, fit: Fit, purpose: str) -> Plan | Selection | None:
        job, preference = fit.job, self.preference
        if self._surveyed is not self.searches.topology:
            preference.forget(self.searches.topology)
            self._surveyed = self.searches.topology
        if job.goes_anywhere:
            return Plan([node.name]) if (node := preference.best(fit)) else None
        nodes = list(filter(fit.now, self._state.open_for(job)))
        if fit.enough(nodes, fit.now):
            nodes.sort(key=lambda node: preference.key(job, node))
        selection = (
            self._by_its_data(fit, purpose, nodes)
            if job.spec.prefer_data
            else self.choose(fit, purpose, nodes, fit.now)
        )
        return selection and (fit.plan(selection, fit.now) or selection)

    def _by_its_data(self, fit: Fit, purpose: str, nodes: list[Node]) -> Selection | None:
        """Among the nearest of the sorted nodes that will do, unless those are too far apart."""
        remoteness, narrowed = self.preference.remoteness(fit.job), f"{purpose}, by its data"
        if enough := fit.enough(nodes, fit.now):
            nearest = [
                node for node in nodes if remoteness[node.name] <= remoteness[enough[-1].name]
            ]
            selection = self.choose(fit, narrowed, nearest, fit.now)
            if not self.searches.last_shortfall((fit.job.needs, narrowed)):
                return selection
        return self.choose(fit, purpose, nodes, fit.now)

    def _shunned(self, job: Job, task: int) -> set[str]:
        shunned = set(dict(job.setbacks[task].failed_on)) if task in job.setbacks else set()
        if job.spec.move_when_overloaded:
            shunned |= {name for name, n in self._state.open.items() if n.condition.overloaded}
        return shunned

    def _refused(self, job: Job, task: int) -> set[str]:
        """A node that fails everything is always free, so a mere preference would not avoid it."""
        setback = job.setbacks.get(task)
        if not setback or self._ledger.now > setback.not_before + _WAIT_FOR_ANOTHER_NODE_S:
            return set()
        fit = Fit(self._state, job, barred=(failed_on := set(dict(setback.failed_on))))
        return failed_on if fit.enough(self._state.nodes.values(), fit.once_drained) else set()

    def _is_of_a_service(self, fact: facts.Fact) -> bool:
        return isinstance(fact, facts.JobFact) and self._state.jobs[fact.job].spec.service

    def _demand(self, job: Job) -> Demand:
        spec = job.spec
        return Demand(
            ranks=spec.rank_count,
            rank_cpus=spec.cpus,
            one_per_host=spec.nodes is not None,
            single_host=spec.single_host,
            exclusive=spec.exclusive,
            anywhere=spec.anywhere,
            within_us=None if spec.within is None else spec.within / timedelta(microseconds=1),
            near=self._hosts_of(spec.near),
        )

    def _hosts_of(self, near: int | str | None) -> tuple[str, ...]:
        if isinstance(near, str):
            return (self._state.host_named(near) or near,)
        if near is None or not (job := self._state.jobs.get(near)):
            return ()
        attempts = job.running.values() or job.history[-1:]
        return tuple(dict.fromkeys(rank.host for attempt in attempts for rank in attempt.ranks))

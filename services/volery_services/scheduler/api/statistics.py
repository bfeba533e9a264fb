"""Counts the cluster for the monitor, at a cost that follows what has changed since last time.

While tasks are being placed, it only notes what the facts touch. The counting waits for a request.
"""

from collections.abc import Collection

from volery import limits
from volery.messages.overview import Figures
from volery.messages.statistics import Affected, Statistics, StatisticsReply
from volery.messages.status import JobState, NodeState
from volery_services.scheduler.api.job_counts import JobCounts
from volery_services.scheduler.api.meters import Meters
from volery_services.scheduler.api.node_counts import NodeCounts
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.state import facts

_NAMES_BYTES = 128 * limits.KIB


class CensusTaker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.meters = Meters(scheduler.ledger)
        self._scheduler = scheduler
        self._jobs = JobCounts(scheduler.state)
        self._nodes = NodeCounts(scheduler.state)
        scheduler.ledger.observers.append(self._observe)

    def take(self) -> StatisticsReply:
        jobs, nodes, meters = self._jobs, self._nodes, self.meters
        if not (jobs.catch_up() and nodes.catch_up()):
            return StatisticsReply(census=None)
        figures = Figures(
            nodes={state: nodes.states[state] for state in NodeState},
            jobs={state: jobs.states[state] for state in JobState},
            tasks_queued=jobs.tasks_queued,
            tasks_running=jobs.tasks_running,
            longest_wait_s=jobs.longest_wait_s(self._scheduler.ledger.now),
            resources=nodes.uses(),
        )
        census = Statistics(
            figures=figures,
            silent=_affected(nodes.silent),
            failed=_affected(nodes.failed),
            quarantined=_affected(nodes.quarantined),
            misfits=jobs.misfits(self._scheduler.placement.latest.finder),
            attempts=meters.attempts,
            requeues=meters.requeues,
            queue_wait=meters.queue_wait,
            start_delay=meters.start_delay,
            rounds=meters.rounds,
        )
        return StatisticsReply(census=census)

    def _observe(self, fact: facts.Fact) -> None:
        """Every fact comes here, and on a model `type` is ten times as quick as `isinstance`."""
        if isinstance(fact, facts.JobFact):
            self._jobs.stale.add(fact.job)
            if type(fact) is facts.Placed:
                self._nodes.stale.update(fact.nodes)
            elif type(fact) is facts.RankEnded or type(fact) is facts.RankExited:
                attempt = self._scheduler.state.jobs[fact.job].running[fact.task]
                self._nodes.stale.add(attempt.ranks[fact.rank].node)
            elif type(fact) is facts.GivenBack:
                self._nodes.stale.add(fact.node)
            elif type(fact) is facts.JobForgotten:
                self._jobs.recount(fact.job)  # At once, or `stale` would grow while nobody asks.
        elif type(fact) is facts.NodeForgotten:
            self._nodes.recount(fact.node)
        elif isinstance(fact, facts.NodeFact):
            self._nodes.stale.add(fact.node)
        elif type(fact) is facts.Enrolled and fact.entry.member.kind == "node":
            self._nodes.stale.add(fact.entry.member.name)


def _affected(names: Collection[str]) -> Affected:
    first, room = [], _NAMES_BYTES
    for name in sorted(names):
        if (room := room - len(name.encode())) < 0:
            break
        first.append(name)
    return Affected(count=len(names), first=first)

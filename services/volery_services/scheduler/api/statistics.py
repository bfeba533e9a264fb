"""Collects the cluster's statistics for the monitor.

Recording a fact only marks its job or node as stale. Those are recounted when a request comes.
"""

from collections.abc import Collection

from volery import limits
from volery.messages.overview import Figures
from volery.messages.statistics import Affected, Histogram, Statistics, StatisticsReply
from volery.messages.status import JobState, NodeState
from volery_services.scheduler.api.job_counts import JobCounts
from volery_services.scheduler.api.node_counts import NodeCounts
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.lifecycle import outcomes
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Fault, Job
from volery_services.scheduler.state.ledger import Ledger

_NAMES_BYTES = 128 * limits.KIB
_SHORT_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_LONG_S = (0.01, 0.1, 1, 10, 60, 300, 900, 3600, 14_400, 86_400)
_CAUSES = {
    Fault.TASK: "task_failed",
    Fault.NODE: "node_lost",
    Fault.EVICTION: "evicted",
    Fault.NOBODY: "not_started",
}


class CensusTaker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.meters = Meters(scheduler.ledger)
        self._scheduler = scheduler
        self._jobs = JobCounts(scheduler.state)
        self._nodes = NodeCounts(scheduler.state)
        scheduler.ledger.observers.append(self._observe)

    def take(self) -> StatisticsReply:
        """Return the statistics, or an empty reply if the caller must ask again to finish."""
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
        counted = Statistics(
            figures=figures,
            silent=_affected(nodes.silent),
            failed=_affected(nodes.failed),
            quarantined=_affected(nodes.quarantined),
            misfits=jobs.misfits(self._scheduler.placer.finder),
            attempts=meters.attempts,
            requeues=meters.requeues,
            queue_wait=meters.queue_wait,
            start_delay=meters.start_delay,
            rounds=meters.rounds,
        )
        return StatisticsReply(census=counted)

    def _observe(self, fact: facts.Fact) -> None:
        """Mark what the fact touches as stale. `type` is much faster here than `isinstance`."""
        if isinstance(fact, facts.JobFact):
            self._jobs.stale.add(fact.job)
            if type(fact) is facts.Placed:
                self._nodes.stale.update(fact.nodes)
            elif type(fact) is facts.RankEnded or type(fact) is facts.RankExited:
                attempt = self._scheduler.state.jobs[fact.job].running[fact.task]
                self._nodes.stale.add(attempt.ranks[fact.rank].node)
            elif type(fact) is facts.TaskReturned:
                self._nodes.stale.add(fact.node)
            elif type(fact) is facts.JobForgotten:
                self._jobs.recount(fact.job)  # Otherwise `stale` grows while nobody asks.
        elif type(fact) is facts.NodeForgotten:
            self._nodes.recount(fact.node)
        elif isinstance(fact, facts.NodeFact):
            self._nodes.stale.add(fact.node)
        elif type(fact) is facts.Enrolled and fact.entry.member.kind == "node":
            self._nodes.stale.add(fact.entry.member.name)


class Meters:
    """Latency histograms and attempt counts since this leader took over."""

    def __init__(self, ledger: Ledger) -> None:
        self.queue_wait = Histogram(_LONG_S)
        self.start_delay = Histogram(_SHORT_S)
        self.rounds = Histogram(_SHORT_S)
        self.attempts = {state: 0 for state in JobState if state.ended}
        self.requeues = dict.fromkeys(_CAUSES.values(), 0)
        self._ledger = ledger
        self._jobs = ledger.state.jobs
        ledger.observers.append(self._observe)

    def _observe(self, fact: facts.Fact) -> None:
        if type(fact) is facts.Placed:
            job = self._jobs[fact.job]
            if len(job.running) == 1 and not job.history:
                self.queue_wait.add(self._ledger.now - self._ready_at(job))
        elif type(fact) is facts.RankStarted and fact.rank == 0:
            attempt = self._jobs[fact.job].running[fact.task]
            self.start_delay.add(attempt.allocated_s(self._ledger.now))
        elif type(fact) is facts.AttemptEnded:
            self.attempts[fact.outcome.state] += 1
            job = self._jobs[fact.job]
            if fact.retry and (cause := outcomes.root_cause(job.spec, job.history[-1])):
                self.requeues[_CAUSES[cause.fault]] += 1

    def _ready_at(self, job: Job) -> float:
        """Estimate when the job's dependencies were met. A parent that still runs counts as now."""
        parents = filter(None, map(self._jobs.get, job.spec.parents))
        return max([job.submitted_at, *(p.ended_at or self._ledger.now for p in parents)])


def _affected(names: Collection[str]) -> Affected:
    first, room = [], _NAMES_BYTES
    for name in sorted(names):
        if (room := room - len(name.encode())) < 0:
            break
        first.append(name)
    return Affected(count=len(names), first=first)

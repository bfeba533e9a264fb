"""Times and counts what happens under one leader, for the monitor."""

from volery.messages.statistics import Histogram
from volery.messages.status import JobState
from volery_services.scheduler.lifecycle import outcomes
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Fault, Job
from volery_services.scheduler.state.ledger import Ledger

_SHORT_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_LONG_S = (0.01, 0.1, 1, 10, 60, 300, 900, 3600, 14_400, 86_400)
_CAUSES = {
    Fault.TASK: "task_failed",
    Fault.NODE: "node_lost",
    Fault.EVICTION: "evicted",
    Fault.NOBODY: "not_started",
}


class Meters:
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
            self.start_delay.add(attempt.seated_s(self._ledger.now))
        elif type(fact) is facts.AttemptOver:
            self.attempts[fact.outcome.state] += 1
            job = self._jobs[fact.job]
            if fact.setback and (blame := outcomes.blame_for_attempt(job.spec, job.history[-1])):
                self.requeues[_CAUSES[blame.fault]] += 1

    def _ready_at(self, job: Job) -> float:
        """A parent that it follows task by task had just ended a task, if it is still running."""
        parents = filter(None, map(self._jobs.get, job.spec.parents))
        return max([job.submitted_at, *(p.ended_at or self._ledger.now for p in parents)])

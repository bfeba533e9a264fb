"""An attempt's life, from what its ranks report to what follows when it is over."""

from volery.messages.protocol import Cause, RankEnd, RankReport, Storing
from volery.messages.status import JobState
from volery_services.scheduler.lifecycle import dependencies, outcomes
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Attempt, Blame, Fault, Job
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Hold, Liveness
from volery_services.scheduler.state.tasks import Ending, Origin

STRIKES_TO_QUARANTINE = 5
QUARANTINED = "quarantined: "


def on_rank_report(ledger: Ledger, attempt: Attempt, number: int, report: RankReport) -> None:
    rank, job, task = attempt.ranks[number], attempt.job, attempt.task
    if report.ready and not rank.ready:
        ledger.record(facts.RankPrepared(job=job, task=task, rank=number, ready=report.ready))
    if report.start and not rank.start:
        ledger.record(facts.RankStarted(job=job, task=task, rank=number, start=report.start))
    if report.end:
        end_rank(ledger, attempt, number, report.end)
    elif report.storing:
        _on_storing(ledger, attempt, number, report.storing)
    elif report.healthy != rank.healthy:
        ledger.record(facts.HealthChanged(job=job, task=task, rank=number, healthy=report.healthy))


def is_given_back(attempt: Attempt, report: RankReport) -> bool:
    is_returned = report.end is not None and report.end.cause is Cause.RETURNED
    has_run = attempt.ranks[0].storing is not None
    return is_returned and attempt.was_sent_ahead and not (attempt.stopping or has_run)


def stop(ledger: Ledger, attempt: Attempt, blame: Blame) -> None:
    """Have every rank stopped. The first cause given is the one that counts."""
    if attempt.stopping is None:
        ledger.record(facts.Stopping(job=attempt.job, task=attempt.task, blame=blame))


def abandon(ledger: Ledger, job: Job, ending: Ending) -> None:
    """Stop what runs of the job, and place no more of it."""
    ledger.record(facts.Abandoned(job=job.id, ending=ending))
    for attempt in job.running.values():
        stop(ledger, attempt, Blame(Fault.NOBODY, ending.reason))
    dependencies.on_tasks_ended(ledger, job)


def end_rank(ledger: Ledger, attempt: Attempt, number: int, end: RankEnd) -> None:
    job = ledger.state.jobs[attempt.job]
    ledger.record(facts.RankEnded(job=job.id, task=attempt.task, rank=number, end=end))
    if len(attempt.ranks) > 1 and (blame := _blame_in_gang(ledger, job, attempt, number, end)):
        stop(ledger, attempt, blame)
    if attempt.is_over:
        _close(ledger, job, attempt)


def _on_storing(ledger: Ledger, attempt: Attempt, number: int, storing: Storing) -> None:
    """A gang must not wait for a failed rank's files before its other ranks are stopped."""
    job = ledger.state.jobs[attempt.job]
    if storing != attempt.ranks[number].storing:
        ledger.record(facts.RankExited(job=job.id, task=attempt.task, rank=number, storing=storing))
    if len(attempt.ranks) > 1 and (
        blame := _blame_in_gang(ledger, job, attempt, number, storing.end)
    ):
        stop(ledger, attempt, blame)


def _blame_in_gang(
    ledger: Ledger, job: Job, attempt: Attempt, number: int, end: RankEnd
) -> Blame | None:
    blame = outcomes.blame_for(job.spec, attempt.ranks[number].node, end)
    if blame is None and number == 0 and job.spec.launch == "first":
        return Blame(Fault.NOBODY, "its command has ended")
    if attempt.stopping or blame is None or blame.fault is not Fault.TASK:
        return blame
    reason = f"rank {number}: {blame.reason}"
    for fellow in attempt.ranks:
        if not fellow.end and ledger.state.nodes[fellow.node].liveness is not Liveness.HEARD:
            return Blame(Fault.NODE, f"{reason} while node {fellow.node} was silent", end.exit_code)
    return blame._replace(reason=reason)


def _close(ledger: Ledger, job: Job, attempt: Attempt) -> None:
    earlier = job.setbacks.get(attempt.task)
    outcome, setback = outcomes.conclude(job, attempt, ledger.now)
    ledger.record(
        facts.AttemptOver(job=job.id, task=attempt.task, outcome=outcome, setback=setback)
    )
    if earlier and outcome.state is JobState.COMPLETED:
        for name, failed_at in dict(earlier.failed_on).items():
            _strike(ledger, name, failed_at)
    if setback is None:
        dependencies.on_tasks_ended(ledger, job, attempt.task)
    most = job.spec.max_fails
    is_live = not job.abandoned and job.ended_at is None
    if most is not None and is_live and job.table.count(JobState.FAILED) > most:
        reason = f"more than {most:,} tasks failed" if most else "another task failed"
        abandon(ledger, job, Ending(JobState.CANCELLED, reason, origin=Origin.MAX_FAILS))


def _strike(ledger: Ledger, name: str, failed_at: float) -> None:
    """A task that failed on this node has completed, so the node may be what was wrong."""
    node = ledger.state.nodes.get(name)
    if node is None or node.hold or node.succeeded_at >= failed_at:
        return
    ledger.record(facts.NodeStruck(node=name))
    if node.strikes >= STRIKES_TO_QUARANTINE:
        reason = f"{node.strikes} tasks in a row failed here and completed elsewhere"
        ledger.record(facts.NodeHeld(node=name, hold=Hold(QUARANTINED + reason)))

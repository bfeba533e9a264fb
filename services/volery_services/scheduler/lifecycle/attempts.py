"""Records what ranks report, starts gangs, stops attempts, and acts on an attempt's end."""

from dataclasses import replace

from volery.messages.protocol import (
    Casualty,
    HostPair,
    Peer,
    RankEnd,
    RankReport,
    Rendezvous,
    Storing,
)
from volery.messages.status import JobState
from volery.topology.snapshot import Topology, spanning_tree
from volery_services.scheduler.lifecycle import dependencies, images, outcomes
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.attempt import Attempt, FailureCause, Fault
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Hold, HoldCause, Liveness
from volery_services.scheduler.state.tasks import Ending, Origin

STRIKES_TO_QUARANTINE = 5


def on_rank_report(ledger: Ledger, attempt: Attempt, number: int, report: RankReport) -> None:
    rank, job, task = attempt.ranks[number], attempt.job, attempt.task
    if report.ready and not rank.ready:
        ledger.record(facts.RankPrepared(job=job, task=task, rank=number, ready=report.ready))
    if report.start and not rank.start:
        ledger.record(facts.RankStarted(job=job, task=task, rank=number, start=report.start))
    if report.progress != rank.progress and not report.end:
        progress = report.progress
        ledger.record(facts.RankProgressed(job=job, task=task, rank=number, progress=progress))
    if report.end:
        end_rank(ledger, attempt, number, report.end)
    elif report.storing:
        _on_storing(ledger, attempt, number, report.storing)
    elif report.healthy != rank.healthy:
        ledger.record(facts.HealthChanged(job=job, task=task, rank=number, healthy=report.healthy))


def rendezvous_if_ready(ledger: Ledger, attempt: Attempt, topology: Topology) -> None:
    """Release a gang's start barrier once all ranks are ready, and tell them where each is."""
    if attempt.rendezvous or attempt.stopping or not all(r.ready or r.start for r in attempt.ranks):
        return
    if attempt.has_started or attempt.ends:  # The log has lost the rendezvous that they used.
        if not all(rank.start for rank in attempt.ranks):
            stop(ledger, attempt, FailureCause(Fault.NOBODY, "the log was restored as it started"))
        return
    nodes = ledger.state.nodes
    ready = [(rank, rank.ready) for rank in attempt.ranks if rank.ready]
    hosts = list(dict.fromkeys(rank.host for rank in attempt.ranks))
    rendezvous = Rendezvous(
        token=attempt.token,
        peers=[Peer(r.node, r.host, nodes[r.node].profile.address, own.port) for r, own in ready],
        master_port=ready[0][1].master_port,
        secret=ledger.new_token() + ledger.new_token(),
        links=[HostPair(*link) for link in spanning_tree(topology, hosts)],
    )
    ledger.record(facts.RendezvousSet(job=attempt.job, task=attempt.task, rendezvous=rendezvous))


def stop(ledger: Ledger, attempt: Attempt, cause: FailureCause) -> None:
    """Ask all ranks of the attempt to stop. If it is stopping already, the first cause stays."""
    if attempt.stopping is None:
        ledger.record(facts.Stopping(job=attempt.job, task=attempt.task, cause=cause))


def abandon(ledger: Ledger, job: Job, ending: Ending) -> None:
    """Stop the job's running tasks, and give `ending` to all tasks that still wait."""
    ledger.record(facts.Abandoned(job=job.id, ending=ending))
    for attempt in job.running.values():
        stop(ledger, attempt, FailureCause(Fault.NOBODY, ending.reason))
    dependencies.on_tasks_ended(ledger, job)


def end_rank(ledger: Ledger, attempt: Attempt, number: int, end: RankEnd) -> None:
    job = ledger.state.jobs[attempt.job]
    ledger.record(facts.RankEnded(job=job.id, task=attempt.task, rank=number, end=end))
    if cause := _cause_to_stop_gang(ledger, job, attempt, number, end):
        stop(ledger, attempt, cause)
    if attempt.is_over:
        _close(ledger, job, attempt)


def on_casualty(ledger: Ledger, node: str, casualty: Casualty) -> None:
    """Give back the requeue that a lost attempt used, and charge the one that ran out of memory.

    An attempt that is still current needs none of this, since the node will report its end.
    """
    job, task = ledger.state.jobs.get(casualty.job), casualty.task
    if not (job and (lost := job.reruns.get(task)) and node in lost.lost_on):
        return
    if job.table[job.indices.position(task)].token != casualty.token:
        return
    cause = outcomes.cause_of(job.spec, node, casualty.end)
    assert cause
    outcome, retry = outcomes.reassess(job.spec, lost, cause)
    if retry is None and (rerun := job.running.get(task)):
        stop(ledger, rerun, cause)  # It should never have started, and is charged as it ends.
        retry = replace(lost, lost_on=())
    ledger.record(facts.LossExplained(job=job.id, task=task, outcome=outcome, retry=retry))
    _follow_up(ledger, job, task, has_ended=retry is None)


def _on_storing(ledger: Ledger, attempt: Attempt, number: int, storing: Storing) -> None:
    """Record a rank's exit. If it failed, stop its gang without waiting for its files."""
    job = ledger.state.jobs[attempt.job]
    if storing != attempt.ranks[number].storing:
        ledger.record(facts.RankExited(job=job.id, task=attempt.task, rank=number, storing=storing))
    if cause := _cause_to_stop_gang(ledger, job, attempt, number, storing.end):
        stop(ledger, attempt, cause)


def _cause_to_stop_gang(
    ledger: Ledger, job: Job, attempt: Attempt, number: int, end: RankEnd
) -> FailureCause | None:
    """Return why the end of this rank must stop the gang's other ranks, or None if it need not."""
    if len(attempt.ranks) == 1:
        return None
    cause = outcomes.cause_of(job.spec, attempt.ranks[number].node, end)
    if cause is None and number == 0 and job.spec.launch == "first":
        return outcomes.COMMAND_ENDED
    if attempt.stopping or cause is None or cause.fault is not Fault.TASK:
        return cause
    reason = f"rank {number}: {cause.reason}"
    for peer in attempt.ranks:
        if not peer.end and ledger.state.nodes[peer.node].liveness is not Liveness.HEARD:
            reason += f" while node {peer.node} was silent"
            return FailureCause(Fault.NODE, reason, end.exit_code)
    return cause._replace(reason=reason)


def _close(ledger: Ledger, job: Job, attempt: Attempt) -> None:
    earlier = job.reruns.get(attempt.task)
    outcome, retry = outcomes.conclude(job, attempt, ledger.now)
    ledger.record(facts.AttemptEnded(job=job.id, task=attempt.task, outcome=outcome, retry=retry))
    if earlier and outcome.state is JobState.COMPLETED:
        for name, failed_at in dict(earlier.failed_on).items():
            _suspect_node(ledger, name, failed_at)
    _follow_up(ledger, job, attempt.task, has_ended=retry is None)
    is_live = not job.abandoned and job.ended_at is None
    if job.spec.image and is_live and images.is_refused(attempt) and not images.has_ever_run(job):
        abandon(ledger, job, Ending(JobState.FAILED, outcome.reason))  # All would fail alike.


def _follow_up(ledger: Ledger, job: Job, task: int, *, has_ended: bool) -> None:
    """Release what waited for a task that has ended, and give the job up after too many fails."""
    if has_ended:
        dependencies.on_tasks_ended(ledger, job, task)
    most = job.spec.max_fails
    is_live = not job.abandoned and job.ended_at is None
    if most is not None and is_live and job.table.count(JobState.FAILED) > most:
        reason = f"more than {most:,} tasks failed" if most else "another task failed"
        abandon(ledger, job, Ending(JobState.CANCELLED, reason, origin=Origin.MAX_FAILS))


def _suspect_node(ledger: Ledger, name: str, failed_at: float) -> None:
    """Give the node a strike, as a task failed there and has now completed. Quarantine if due."""
    node = ledger.state.nodes.get(name)
    if node is None or node.hold or node.succeeded_at >= failed_at:
        return
    ledger.record(facts.NodeSuspected(node=name))
    if node.strikes >= STRIKES_TO_QUARANTINE:
        reason = f"quarantined: {node.strikes} tasks in a row failed here and completed elsewhere"
        ledger.record(facts.NodeHeld(node=name, hold=Hold(reason), cause=HoldCause.QUARANTINE))

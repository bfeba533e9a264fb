"""Decides whether a task is requeued after an attempt, and whether that uses a retry or requeue."""

import signal
from dataclasses import replace

from volery.messages.protocol import NOTES, Cause, RankEnd
from volery.messages.status import JobState
from volery.messages.stored_job import JobFields
from volery.units import format_seconds
from volery_services.scheduler.lifecycle import images
from volery_services.scheduler.state.attempt import Attempt, FailureCause, Fault, RetryState
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.tasks import COMPLETED, Ending, exit_reason

SCALED_DOWN = "the service was scaled down"
COMMAND_ENDED = FailureCause(Fault.NOBODY, "its command has ended")
"""Why the idle ranks of a gang with `--launch first` are stopped."""

_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_STABLE_SERVICE_S = 60.0
_NODES_REMEMBERED = 8


def cause_of(spec: JobFields, node: str, end: RankEnd) -> FailureCause | None:
    """Return the failure cause for one rank's end, or None if the rank succeeded."""
    match end.cause:
        case Cause.EXIT if end.exit_code == 0 and not spec.service:
            return None
        case Cause.LOST:
            return FailureCause(Fault.NODE, f"node {node} was lost: {end.detail}")
        case Cause.NODE_FAULT:
            return FailureCause(Fault.NODE, f"node {node} could not run it: {end.detail}")
        case Cause.RETURNED if spec.rank_count == 1:
            return FailureCause(Fault.NOBODY, f"node {node} could not start it: {end.detail}")
        case Cause.BAD_CHECKPOINT:
            return FailureCause(Fault.NOBODY, f"its latest checkpoint is unusable: {end.detail}")
        case Cause.EVICTED:
            reason = f"evicted from node {node}: {end.detail or 'its agent was stopped'}"
            return FailureCause(Fault.EVICTION, reason, end.exit_code)
        case Cause.RETURNED | Cause.STOPPED:
            reason = f"evicted from node {node}: {end.detail}"
            return FailureCause(Fault.EVICTION, reason, end.exit_code)
        case Cause.INPUT_LOST:
            reason = "it reads standard input, which its `volery run` can no longer supply"
            return FailureCause(Fault.TASK, end.detail or reason, end.exit_code)
        case Cause.TIME_LIMIT if spec.time:
            limit = format_seconds(spec.time.total_seconds())
            reason = f"ran past its time limit of {limit}" + (end.detail and f"; {end.detail}")
            return FailureCause(Fault.TASK, reason, end.exit_code)
    reason = end.detail or _describe_exit(end)
    if end.was_paused:
        return FailureCause(Fault.NODE, f"{reason} after node {node} was cut off", end.exit_code)
    return FailureCause(Fault.TASK, reason, end.exit_code)


def conclude(job: Job, attempt: Attempt, now: float) -> tuple[Ending, RetryState | None]:
    """Return a finished attempt's outcome, and the task's retry state if it is to run again."""
    outcome, retry = _decide(job, attempt, now)
    notes = dict.fromkeys([attempt.note, *(note for end in attempt.ends for note in end.notes)])
    if said := [note for note in notes if note][:NOTES]:
        outcome = outcome._replace(reason="; ".join([outcome.reason, *said]))
    return outcome, retry


def _decide(job: Job, attempt: Attempt, now: float) -> tuple[Ending, RetryState | None]:
    cause = root_cause(job.spec, attempt)
    if cause is None:
        return COMPLETED, None
    if cancellation := attempt.cancelled or job.abandoned:
        return cancellation._replace(exit_code=cause.exit_code), None
    if not job.has_task(attempt.task):
        return Ending(JobState.CANCELLED, SCALED_DOWN, cause.exit_code), None
    if images.is_refused(attempt) and not job.spec.service:
        return Ending(JobState.FAILED, cause.reason, cause.exit_code), None
    retry = _charge(job.spec, attempt, job.reruns.get(attempt.task, RetryState()), cause, now)
    return _ending(job.spec, retry, cause)


def reassess(
    spec: JobFields, lost: RetryState, cause: FailureCause
) -> tuple[Ending, RetryState | None]:
    """Return the outcome and retry state of a lost attempt whose true cause is now known."""
    failures = lost.failures + (cause.fault is Fault.TASK)
    changed = replace(lost, reason=cause.reason, failures=failures, losses=lost.losses - 1)
    return _ending(spec, replace(changed, lost_on=()), cause)


def _ending(
    spec: JobFields, retry: RetryState, cause: FailureCause
) -> tuple[Ending, RetryState | None]:
    if not _may_rerun(spec, retry, cause.fault):
        reason = cause.reason + _why_no_rerun(spec, retry, cause.fault)
        return Ending(JobState.FAILED, reason, cause.exit_code), None
    state = JobState.FAILED if cause.fault in (Fault.TASK, Fault.NODE) else JobState.CANCELLED
    return Ending(state, cause.reason, cause.exit_code), retry


def root_cause(spec: JobFields, attempt: Attempt) -> FailureCause | None:
    """Return the root cause among the ends of all ranks, or None if the attempt succeeded."""
    ends = [(rank.node, rank.end) for rank in attempt.ranks if rank.end]
    causes = [cause for node, end in ends if (cause := cause_of(spec, node, end))]
    if not causes or (spec.launch == "first" and not cause_of(spec, *ends[0])):
        return None
    # A command that has exited with 0 still fails if its files are not stored.
    first = (
        attempt.stopping if attempt.stopping and attempt.stopping != COMMAND_ENDED else causes[0]
    )
    if first.fault is Fault.NODE and attempt.was_prefetched and not attempt.has_started:
        return first._replace(fault=Fault.NOBODY)  # It was probably still in the queue.
    if first.exit_code is None:
        first = first._replace(exit_code=causes[0].exit_code)
    if len(ends) == 1 or first.fault is Fault.NOBODY:
        return first
    # A rank that takes its node down is the cause, whatever its peers noticed first.
    for number, (_, end) in enumerate(ends):
        if end.cause is Cause.OUT_OF_MEMORY and not end.was_paused:
            return FailureCause(Fault.TASK, f"rank {number}: {end.detail}", end.exit_code)
    if first.fault is not Fault.TASK:
        return first
    # A rank often fails first merely because another rank was lost, evicted or paused.
    for node, end in ends:
        if end.cause in (Cause.LOST, Cause.NODE_FAULT, Cause.EVICTED):
            return cause_of(spec, node, end)
        if end.was_paused:
            reason = f"{first.reason} after node {node} was cut off"
            return FailureCause(Fault.NODE, reason, first.exit_code)
    return first


def _charge(
    spec: JobFields, attempt: Attempt, before: RetryState, cause: FailureCause, now: float
) -> RetryState:
    """Return the retry state after this failure, with its counts and backoff updated."""
    retry = replace(before, reason=cause.reason, not_before=now, lost_on=())
    if cause.fault is Fault.NODE:
        unfit = [
            (rank.node, 0.0)  # With a time of 0 the task avoids the node, but gives it no strike.
            for rank in attempt.ranks
            if rank.end and rank.end.cause is Cause.NODE_FAULT
        ]
        failed_on = (*before.failed_on, *unfit)[-_NODES_REMEMBERED:]
        lost = (rank.node for rank in attempt.ranks if rank.end and rank.end.cause is Cause.LOST)
        lost_on = tuple(dict.fromkeys(lost))[:_NODES_REMEMBERED]
        return replace(retry, losses=before.losses + 1, failed_on=failed_on, lost_on=lost_on)
    if cause.fault is not Fault.TASK:
        return retry
    was_stable = spec.service and now - attempt.placed_at >= _STABLE_SERVICE_S
    failures = 1 if was_stable else before.failures + 1
    backoff_s = min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 16), _LONGEST_BACKOFF_S)
    failed_nodes = [
        (rank.node, now)
        for rank in attempt.ranks
        if rank.end and rank.end.cause is not Cause.STOPPED and cause_of(spec, rank.node, rank.end)
    ]
    failed_on = (*before.failed_on, *failed_nodes)[-_NODES_REMEMBERED:]
    return replace(retry, failures=failures, not_before=now + backoff_s, failed_on=failed_on)


def _may_rerun(spec: JobFields, retry: RetryState, fault: Fault) -> bool:
    if spec.service or fault is Fault.NOBODY:
        return True
    if fault is Fault.TASK:
        return retry.failures <= spec.retries
    return spec.requeues > 0 and retry.losses <= spec.requeues


def _why_no_rerun(spec: JobFields, retry: RetryState, fault: Fault) -> str:
    if fault is Fault.TASK:
        return f"; all {retry.failures} tries failed" if spec.retries else ""
    if spec.requeues == 0:
        return "; the job does not allow a requeue"
    return f"; that makes {retry.losses} faults of nodes, and the job allows {spec.requeues}"


def _describe_exit(end: RankEnd) -> str:
    if end.signal is None:
        return exit_reason(end.exit_code)
    known = {number.value: number.name for number in signal.Signals}
    return f"killed by {known.get(end.signal, f'signal {end.signal}')}"

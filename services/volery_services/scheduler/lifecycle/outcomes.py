"""What the end of an attempt means for its task, and whose budget pays for it."""

import dataclasses
import signal

from volery.messages.protocol import NOTES, Cause, RankEnd
from volery.messages.status import JobState
from volery.messages.stored_job import JobFields
from volery.units import format_seconds
from volery_services.scheduler.state.jobs import Attempt, Blame, Fault, Job, Setback
from volery_services.scheduler.state.tasks import COMPLETED, Ending

SCALED_DOWN = "the service was scaled down"

_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_STABLE_SERVICE_S = 60.0
_NODES_REMEMBERED = 8


def blame_for(spec: JobFields, node: str, end: RankEnd) -> Blame | None:
    """Judge one rank's end. None is success."""
    match end.cause:
        case Cause.EXIT if end.exit_code == 0 and not spec.service:
            return None
        case Cause.LOST:
            return Blame(Fault.NODE, f"node {node} was lost: {end.detail}")
        case Cause.RETURNED if spec.rank_count == 1:
            return Blame(Fault.NOBODY, f"node {node} could not start it: {end.detail}")
        case Cause.BAD_CHECKPOINT:
            return Blame(Fault.NOBODY, f"its latest checkpoint was given up: {end.detail}")
        case Cause.EVICTED:
            reason = f"evicted from node {node}: its agent was stopped"
            return Blame(Fault.EVICTION, reason, end.exit_code)
        case Cause.RETURNED | Cause.STOPPED:
            return Blame(Fault.EVICTION, f"evicted from node {node}: {end.detail}", end.exit_code)
        case Cause.INPUT_LOST:
            reason = "it reads standard input, which the `volery run` that began it no longer has"
            return Blame(Fault.TASK, reason, end.exit_code)
        case Cause.TIME_LIMIT if spec.time:
            limit = format_seconds(spec.time.total_seconds())
            reason = f"ran past its time limit of {limit}" + (end.detail and f"; {end.detail}")
            return Blame(Fault.TASK, reason, end.exit_code)
    reason = end.detail or _describe_exit(end)
    if end.was_paused:
        return Blame(Fault.NODE, f"{reason} after node {node} was cut off", end.exit_code)
    return Blame(Fault.TASK, reason, end.exit_code)


def conclude(job: Job, attempt: Attempt, now: float) -> tuple[Ending, Setback | None]:
    """For an attempt that is over: its outcome, and the task's setback if it is to run again."""
    outcome, setback = _judge(job, attempt, now)
    notes = dict.fromkeys([attempt.note, *(note for end in attempt.ends for note in end.notes)])
    if said := [note for note in notes if note][:NOTES]:
        outcome = outcome._replace(reason="; ".join([outcome.reason, *said]))
    return outcome, setback


def _judge(job: Job, attempt: Attempt, now: float) -> tuple[Ending, Setback | None]:
    blame = blame_for_attempt(job.spec, attempt)
    if blame is None:
        return COMPLETED, None
    if imposed := attempt.cancelled or job.abandoned:
        return imposed._replace(exit_code=blame.exit_code), None
    if not job.has_task(attempt.task):
        return Ending(JobState.CANCELLED, SCALED_DOWN, blame.exit_code), None
    setback = _charge(job.spec, attempt, job.setbacks.get(attempt.task, Setback()), blame, now)
    if (spent := _spent_budget(job.spec, setback, blame.fault)) is not None:
        return Ending(JobState.FAILED, blame.reason + spent, blame.exit_code), None
    state = JobState.FAILED if blame.fault in (Fault.TASK, Fault.NODE) else JobState.CANCELLED
    return Ending(state, blame.reason, blame.exit_code), setback


def blame_for_attempt(spec: JobFields, attempt: Attempt) -> Blame | None:
    ends = [(rank.node, rank.end) for rank in attempt.ranks if rank.end]
    blames = [blame for node, end in ends if (blame := blame_for(spec, node, end))]
    if not blames or (spec.launch == "first" and not blame_for(spec, *ends[0])):
        return None
    first = attempt.stopping or blames[0]
    if first.fault is Fault.NODE and attempt.was_sent_ahead and not attempt.has_started:
        return first._replace(fault=Fault.NOBODY)  # Most likely it was only waiting there.
    if first.exit_code is None:
        first = first._replace(exit_code=blames[0].exit_code)
    if first.fault is not Fault.TASK or len(ends) == 1:
        return first
    # A rank often fails first merely because a fellow rank was lost, evicted or paused.
    for node, end in ends:
        if end.cause in (Cause.LOST, Cause.EVICTED):
            return blame_for(spec, node, end)
        if end.was_paused:
            return Blame(
                Fault.NODE, f"{first.reason} after node {node} was cut off", first.exit_code
            )
    return first


def _charge(
    spec: JobFields, attempt: Attempt, before: Setback, blame: Blame, now: float
) -> Setback:
    setback = dataclasses.replace(before, reason=blame.reason, not_before=now)
    if blame.fault is Fault.NODE:
        return dataclasses.replace(setback, losses=before.losses + 1)
    if blame.fault is not Fault.TASK:
        return setback
    was_stable = spec.service and now - attempt.placed_at >= _STABLE_SERVICE_S
    failures = 1 if was_stable else before.failures + 1
    backoff_s = min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 16), _LONGEST_BACKOFF_S)
    culprits = [
        (rank.node, now)
        for rank in attempt.ranks
        if rank.end and rank.end.cause is not Cause.STOPPED and blame_for(spec, rank.node, rank.end)
    ]
    failed_on = (*before.failed_on, *culprits)[-_NODES_REMEMBERED:]
    return dataclasses.replace(
        setback, failures=failures, not_before=now + backoff_s, failed_on=failed_on
    )


def _spent_budget(spec: JobFields, setback: Setback, fault: Fault) -> str | None:
    """The words to add to the reason if the task may not run again, else None."""
    if spec.service or fault is Fault.NOBODY:
        return None
    if fault is Fault.TASK:
        if setback.failures <= spec.retries:
            return None
        return f"; all {setback.failures} tries failed" if spec.retries else ""
    if spec.requeues == 0:
        return "; the job does not allow a requeue"
    if setback.losses > spec.requeues:
        return f"; that makes {setback.losses} lost nodes, and the job allows {spec.requeues}"
    return None


def _describe_exit(end: RankEnd) -> str:
    if end.signal is None:
        return f"exited with code {end.exit_code}"
    known = {number.value: number.name for number in signal.Signals}
    return f"killed by {known.get(end.signal, f'signal {end.signal}')}"

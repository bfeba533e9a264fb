"""What users ask of jobs: submit, cancel and scale. And how long ended jobs are kept."""

from volery import limits
from volery.errors import VoleryError
from volery.spec import JobSpec
from volery.status import JobState
from volery_services.scheduler import attempts, dependencies, facts, outcomes
from volery_services.scheduler.jobs import Blame, Fault, Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.tasks import Ending

_FORGOTTEN_PER_BATCH = 5_000


def submit(ledger: Ledger, user: str, spec: JobSpec) -> Job:
    state = ledger.state
    if spec.key and (known := state.keys.get((user, spec.key))):
        return state.jobs[known]
    if len(state.jobs) - len(state.ended) >= limits.UNFINISHED_JOBS:
        raise VoleryError("too_large", f"the queue is full: {limits.UNFINISHED_JOBS:,} jobs")
    parents = [state.job(parent) for parent in (*spec.after, *spec.after_any, *spec.after_failure)]
    # It may have grown since it was sent: overlapping ranges of an array are spelled out.
    limits.check_request_size(len(spec.model_dump_json(exclude_defaults=True).encode()))
    if isinstance(spec.near, int):
        state.job(spec.near)
    elif spec.near and not state.host_named(spec.near):
        raise VoleryError("not_found", f"near: there is no host, node or address {spec.near!r}")
    job_id = state.head.last_job + 1
    ledger.record(facts.Submitted(job=job_id, token=ledger.new_token(), user=user, spec=spec))
    for parent in parents:
        if parent.ended_at is not None:
            dependencies.on_job_ended(ledger, parent)
    return state.jobs[job_id]


def cancel(ledger: Ledger, user: str, job: Job) -> None:
    if job.ended_at is not None or job.abandoned:
        return
    reason = f"cancelled by {user}"
    ledger.record(facts.Abandoned(job=job.id, ending=Ending(JobState.CANCELLED, reason)))
    for attempt in job.running.values():
        attempts.stop(ledger, attempt, Blame(Fault.NOBODY, reason))
    if not job.running:
        dependencies.on_job_ended(ledger, job)


def scale(ledger: Ledger, job: Job, replicas: int) -> None:
    if not job.spec.service:
        raise VoleryError("invalid", f"job {job.id} is not a service")
    if job.abandoned:
        raise VoleryError("conflict", f"job {job.id} was cancelled")
    ledger.record(facts.Scaled(job=job.id, replicas=replicas))
    for task, attempt in job.running.items():
        if task >= replicas:
            attempts.stop(ledger, attempt, Blame(Fault.NOBODY, outcomes.SCALED_DOWN))


def forget_old_jobs(ledger: Ledger) -> None:
    ended, rules = ledger.state.ended, ledger.rules
    for _ in range(min(len(ended), _FORGOTTEN_PER_BATCH)):
        job_id, ended_at = next(iter(ended.items()))
        if ledger.now - ended_at < rules.keep_jobs_s and len(ended) <= rules.keep_jobs_count:
            return
        ledger.record(facts.JobForgotten(job=job_id))

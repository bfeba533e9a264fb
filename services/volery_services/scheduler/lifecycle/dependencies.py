"""Releases or cancels jobs that wait for other jobs, or for a time. `gates` has `after_each`."""

import heapq
from collections.abc import Mapping

from volery.errors import VoleryError
from volery.messages.status import JobState
from volery.messages.stored_job import JobFields
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job, indices_of
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.tasks import BLOCKED, Ending, Origin


def check(state: State, spec: JobFields, pending: Mapping[int, JobFields]) -> None:
    """Raise if a dependency is unknown or impossible. `pending` has the request's earlier jobs."""
    parents = {job: pending.get(job) or state.job(job).spec for job in sorted(spec.parents)}
    own = indices_of(spec)
    for job in sorted(set(spec.after_each)):
        if parents[job].service:
            raise VoleryError("invalid", "after_each: a service's replicas never complete")
        if missing := len(own) - len(own.intersection(indices_of(parents[job]))):
            name = parents[job].name if job in pending else job
            message = f"job {name} has no task for {missing:,} of this job's {len(own):,} indices"
            raise VoleryError("invalid", f"after_each: {message}")


def catch_up(ledger: Ledger, child: Job) -> None:
    """Apply to a new or retried job whatever its parents have already finished."""
    if child.table.blocked:
        ledger.record(facts.GatesUpdated(job=child.id))
    for parent in sorted(child.awaited):
        _resolve(ledger, child, ledger.state.jobs[parent])
    if child.table.ended or child.abandoned:
        on_tasks_ended(ledger, child)


def on_tasks_ended(ledger: Ledger, job: Job, task: int | None = None) -> None:
    """Release or cancel, transitively, what waited for this task, or for any task if it is None."""
    state, changed = ledger.state, [(job, task)]
    while changed:
        parent, task = changed.pop()
        for child in state.children_of(parent, by_index=True):
            if _is_blocked(child, task):
                ended = child.table.ended
                ledger.record(facts.GatesUpdated(job=child.id, task=task))
                if child.table.ended > ended:
                    changed.append((child, task))
        if parent.ended_at is not None:
            children = state.children_of(parent)
            changed += [(child, None) for child in children if _resolve(ledger, child, parent)]


def begin_due_jobs(ledger: Ledger) -> None:
    delayed, jobs = ledger.state.delayed, ledger.state.jobs
    while delayed and delayed[0][0] <= ledger.now:
        job = jobs.get(heapq.heappop(delayed)[1])
        if job and job.begins_at is not None:
            ledger.record(facts.Began(job=job.id))


def obstacle(child: JobFields, parent: Job) -> str | None:
    """Return why the child can never run after this parent's ending, or None if it still can."""
    state = parent.state
    if parent.id in child.after and state.ended and state is not JobState.COMPLETED:
        return f"its dependency, job {parent.id}, ended as {state}"
    if parent.id in child.after_failure and state.ended and state is not JobState.FAILED:
        return f"it was to run if job {parent.id} failed, which ended as {state}"
    return None


def predict(state: State, spec: JobFields) -> tuple[JobState, str | None]:
    """Predict the state of a job that is only planned, and why its parents would hold it back."""
    parents = [state.job(parent) for parent in sorted(spec.parents)]
    if reason := next(filter(None, (obstacle(spec, parent) for parent in parents)), None):
        return JobState.CANCELLED, reason
    awaited = ", ".join(str(parent.id) for parent in parents if parent.ended_at is None)
    return JobState.QUEUED, f"it would wait for job {awaited}" if awaited else None


def _resolve(ledger: Ledger, child: Job, parent: Job) -> bool:
    """Stop waiting for the parent if it has ended. Return whether that cancelled the child."""
    if parent.ended_at is None or parent.id not in child.awaited:
        return False
    if reason := obstacle(child.spec, parent):
        ending = Ending(JobState.CANCELLED, reason, origin=Origin.PARENT)
        ledger.record(facts.Abandoned(job=child.id, ending=ending))
    else:
        ledger.record(facts.ParentEnded(job=child.id, parent=parent.id))
    return reason is not None


def _is_blocked(child: Job, task: int | None) -> bool:
    if child.abandoned or not child.table.blocked:
        return False
    return task is None or (
        task in child.indices and child.table.mark(child.indices.position(task)) == BLOCKED
    )

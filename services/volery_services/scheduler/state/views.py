"""Builds the statuses of jobs that users see. It only reads the state."""

import itertools
from collections.abc import Callable, Mapping
from typing import Literal

from volery.messages.protocol import ENTRY_CHARACTERS, Cause
from volery.messages.status import (
    Asked,
    AttemptStatus,
    Endpoint,
    FailedTask,
    Failures,
    JobEnd,
    JobState,
    JobStatus,
)
from volery.times import format_utc
from volery.units import format_seconds
from volery_services.scheduler.state import naming
from volery_services.scheduler.state.attempt import PREEMPTED, Attempt, Fault
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.node_views import outage_doubt
from volery_services.scheduler.state.nodes import Liveness
from volery_services.scheduler.state.tasks import COMPLETED, Origin, exit_reason

Explain = Callable[[Job], str]

_ATTEMPTS_SHOWN = 20
_CAUSES_SHOWN = 10
_NODES_SHOWN = 64
_HOSTS_SHOWN = 1_000
_PARENTS_SHOWN = 5


def job_summary(state: State, job: Job, explain: Explain, now: float) -> JobStatus:
    job_state = job.state
    # Neither CPU time nor the count of workers says how well GPUs were used.
    effort = job.effort if job_state.ended and not job.spec.gpus else None
    return JobStatus(
        id=job.id,
        name=job.name,
        key=job.spec.key,
        tags=job.spec.tags,
        user=job.user,
        team=job.team,
        state=job_state,
        reason=job_reason(state, job, explain, now),
        waits_for_store=bool(job.storing) and _is_held_up(job.running[min(job.storing)]),
        exit_code=exit_code(job),
        is_plain_exit=job_state.ended and _is_plain_exit(job),
        tasks=_task_counts(job),
        gpus=job.spec.gpus * job.spec.rank_count,
        held_by=None if job_state.ended else job.held_by,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        speedup=effort.speedup if effort else None,
        efficiency=effort.efficiency if effort else None,
    )


def job_detail(state: State, job: Job, explain: Explain, now: float) -> JobStatus:
    details: dict[str, object] = {"asked": asked_by(job), "command": naming.command_of(job.spec)}
    details |= {"image": job.spec.image, "image_digest": job.digest_of(job.spec.image)}
    if attempts := [*job.history, *job.allocated()][-_ATTEMPTS_SHOWN:]:
        hosts = _hosts(job, latest := attempts[-1])
        details |= {
            "hosts": list(itertools.islice(hosts, _HOSTS_SHOWN)),
            "host_count": len(hosts),
            "diameter_us": latest.diameter_us,
            "measured_at": latest.measured_at,
            "in_scratch": any(rank.start.in_scratch for rank in latest.ranks if rank.start),
            "attempts": [attempt_status(attempt) for attempt in attempts],
            "failures": _failures(job) if job.spec.is_array else [],
        }
    return job_summary(state, job, explain, now).model_copy(update=details)


def asked_by(job: Job) -> Asked:
    spec = job.spec
    return Asked(
        ranks=spec.rank_count,
        one_per_host=bool(spec.nodes),
        cpus=spec.cpus,
        memory_bytes=spec.memory,
        gpus=spec.gpus,
        priority=spec.priority,
        time_s=job.limit_s,
        disk_bytes=spec.disk,
        pool=spec.pool,
        max_running=spec.max_running,
        preemptible=spec.preemptible,
    )


def _hosts(job: Job, latest: Attempt) -> Mapping[str, object]:
    is_array = job.size > 1 and not job.spec.service
    shown = job.running.values() if job.running and (is_array or job.spec.service) else [latest]
    hosts = dict.fromkeys(rank.host for attempt in shown for rank in attempt.ranks)
    return {**job.table.hosts, **hosts} if is_array else hosts


def job_reason(state: State, job: Job, explain: Explain, now: float) -> str:
    return _progress(state, job, explain, now) if job.ended_at is None else _end_reason(job)


def end_of(job: Job) -> JobEnd | None:
    """Return how the job has ended, or had when it was retried."""
    if job.ended_at is None:
        return job.previous_end
    reason = _end_reason(job)
    return JobEnd(
        id=job.id, name=job.name, state=job.state, exit_code=exit_code(job), reason=reason
    )


def begin_reason(begins_at: float, now: float) -> str:
    return f"it may begin at {format_utc(begins_at)}, in {format_seconds(max(begins_at - now, 1))}"


def exit_code(job: Job) -> int | None:
    """Return the most common exit code among tasks that ended as the job did, once it has ended."""
    if not (state := job.state).ended:
        return None
    return next((e.exit_code for e, _ in job.endings().most_common() if e.state is state), None)


def endpoints(state: State, job: Job) -> list[Endpoint]:
    found = []
    for task, attempt in sorted(job.running.items()):
        rank = attempt.ranks[0]
        node = state.nodes[rank.node]
        is_serving = rank.healthy and not (attempt.stopping or rank.storing)
        if is_serving and node.liveness is Liveness.HEARD and rank.start and rank.start.port:
            address = node.profile.address
            found.append(Endpoint(task=task, node=node.name, address=address, port=rank.start.port))
    return found


def _task_counts(job: Job) -> dict[JobState, int]:
    counts = dict.fromkeys(JobState, 0)
    for ending, count in job.endings().items():
        counts[ending.state] += count
    for attempt in job.allocated():
        counts[_attempt_state(attempt)] += 1
    counts[JobState.QUEUED] = job.queued_tasks
    return counts


def _failures(job: Job) -> list[Failures]:
    def example(position: int, entry: str | None) -> FailedTask:
        line = entry or job.spec.values_of(position).summary[:ENTRY_CHARACTERS] or None
        return FailedTask(task=job.indices[position], entry=line)

    tallies = [tally for tally in job.table.tallies if tally.examples]
    return [
        Failures(
            reason=tally.ending.reason,
            exit_code=tally.ending.exit_code,
            count=tally.count,
            first=[example(*sample) for sample in tally.examples],
        )
        for tally in sorted(tallies, key=lambda tally: -tally.count)[:_CAUSES_SHOWN]
    ]


def _is_plain_exit(job: Job) -> bool:
    if job.size > 1 and job.state is not JobState.COMPLETED:
        return False
    return all(ending.reason == exit_reason(ending.exit_code) for ending in job.endings())


def _end_reason(job: Job) -> str:
    state = job.state
    alike = [(e, count) for e, count in job.endings().most_common() if e.state is state]
    reason, count = alike[0][0].reason, sum(count for _, count in alike)
    if job.size <= 1 or job.spec.service:
        return reason
    if state is JobState.COMPLETED:
        summary = f"all {job.size:,} tasks completed"
        if noted := [(ending, count) for ending, count in alike if ending != COMPLETED]:
            note = noted[0][0].reason.removeprefix(f"{COMPLETED.reason}; ")
            others = ", or similar" if len(noted) > 1 else ""
            summary += f"; in {sum(count for _, count in noted):,} of them, {note}{others}"
        return summary
    summary = f"{count:,} of {job.size:,} tasks {state}: {reason}"
    if len({ending.reason for ending, _ in alike}) > 1:
        summary += ", and other causes"
    if job.abandoned and job.abandoned.origin is Origin.MAX_FAILS:
        summary += "; the rest were cancelled for that"
    return summary


def _progress(state: State, job: Job, explain: Explain, now: float) -> str:
    attempts = job.running.values() if job.spec.pauses_when_cut_off else ()
    for node in (rank.node for attempt in attempts for rank in attempt.ranks if not rank.end):
        if doubt := outage_doubt(state, node):
            return f"node {node} is silent{doubt}"
    if job.storing and job.size > 1:
        first = _storing_reason(job.running[task := min(job.storing)])
        ended = f"{job.table.ended:,} of {job.size:,} tasks ended"
        return f"{ended}; {len(job.storing):,} more have exited (task {task}: {first})"
    if job.abandoned and not job.storing:
        return f"stopping: {job.abandoned.reason}"
    if job.held_by and not job.running:
        return hold_reason(job)
    if job.begins_at is not None:
        return begin_reason(job.begins_at, now)
    if job.awaited:
        return "waiting for job " + ", ".join(map(str, sorted(job.awaited)[:_PARENTS_SHOWN]))
    waiting = _wait_reason(job, explain, now) if job.idle_tasks else ""
    if job.spec.service:
        progress = f"{len(endpoints(state, job))} of {job.size} replicas healthy{_rollout(job)}"
    elif job.size > 1:
        progress = f"{job.table.ended:,} of {job.size:,} tasks ended"
    else:
        return waiting or _running_reason(state, job, next(iter(job.running.values())))
    return f"{progress}; {waiting}" if waiting else progress


def hold_reason(job: Job) -> str:
    return f"held by {job.held_by}, until `volery release {job.id}`"


def _rollout(job: Job) -> str:
    """Describe how far a service's update has come, as a suffix for its reason."""
    left = sum(len(revision.tasks) for revision in job.earlier.values())
    if job.updates and job.updates.failure:
        return f"; its update was undone, as {job.updates.failure}"
    return (
        f"; updating, with {left} left to replace" if job.updates and job.updates.fallback else ""
    )


def _wait_reason(job: Job, explain: Explain, now: float) -> str:
    if job.held_by:
        return hold_reason(job)
    if job.is_throttled:
        return f"it may run {job.spec.max_running:,} at once"
    if job.table.blocked == job.idle_tasks:
        parents = ", ".join(map(str, job.spec.after_each[:_PARENTS_SHOWN]))
        return f"waiting for the same tasks of job {parents}"
    retry = next((s for task, s in job.reruns.items() if task not in job.running), None)
    if retry is None:
        return explain(job)
    if retry.not_before > now:
        return f"{retry.reason}; trying again in {format_seconds(retry.not_before - now)}"
    return f"{retry.reason}; {explain(job)}"


def _running_reason(state: State, job: Job, attempt: Attempt) -> str:
    for rank in attempt.ranks:
        if not rank.end and state.nodes[rank.node].liveness is not Liveness.HEARD:
            return f"node {rank.node} is silent, and has until the attempt's grace ends to return"
    if attempt.task in job.storing:
        return _attempt_reason(attempt)
    if not (attempt.has_started or attempt.stopping or _activity(attempt)):
        return _attempt_reason(attempt) + _preparing(job, attempt)
    in_scratch = any(rank.start and rank.start.in_scratch for rank in attempt.ranks)
    return _attempt_reason(attempt) + "; in its scratch folder, not the submitter's" * in_scratch


def _preparing(job: Job, attempt: Attempt) -> str:
    """Describe what a placed task is still fetching or waiting for, as a suffix for its reason."""
    spec = job.spec
    needed = {"image": spec.image, "files": spec.files, "packages": spec.has_environment}
    needed |= {"checkpoint": bool(attempt.restores)}
    chosen = " and ".join(word for word in needed if needed[word])
    words = chosen and f"; getting its {chosen}"
    late = [number for number, rank in enumerate(attempt.ranks) if not rank.ready]
    if 0 < len(late) < len(attempt.ranks):
        return f"{words}; rank {late[0]}, on node {attempt.ranks[late[0]].node}, is not ready"
    return words


def _attempt_state(attempt: Attempt) -> JobState:
    if attempt.outcome:
        return attempt.outcome.state
    return JobState.RUNNING if attempt.has_started else JobState.SCHEDULED


def _attempt_reason(attempt: Attempt) -> str:
    if attempt.outcome:
        return attempt.outcome.reason
    if all(rank.has_exited for rank in attempt.ranks):
        return f"it has exited, and {_storing_reason(attempt)}"
    if attempt.stopping:
        return f"stopping: {attempt.stopping.reason}"
    nodes = {rank.node for rank in attempt.ranks}
    place = f"node {attempt.ranks[0].node}" if len(nodes) == 1 else f"{len(nodes)} nodes"
    note = attempt.note and f"; {attempt.note}"
    stage = "running" if attempt.has_started else "starting"
    return f"{stage} on {place}{_activity(attempt)}{note}"


def _activity(attempt: Attempt) -> str:
    """Describe the first transfer or wait that a node reports, as a suffix for a reason."""
    for rank in attempt.ranks:
        if not rank.end and rank.progress and (activity := rank.progress.activity):
            return f"; {activity}" + f", on node {rank.node}" * (len(attempt.ranks) > 1)
    return ""


def _is_held_up(attempt: Attempt) -> bool:
    return any(rank.storing.is_held_up for rank in attempt.ranks if rank.storing)


def _storing_reason(attempt: Attempt) -> str:
    waits = (f"its files are on node {r.node}: {r.storing.why}" for r in attempt.ranks if r.storing)
    return next(waits, "") + _activity(attempt)


def attempt_status(attempt: Attempt) -> AttemptStatus:
    ends = attempt.ends
    return AttemptStatus(
        task=attempt.task,
        attempt=attempt.number,
        state=_attempt_state(attempt),
        reason=_attempt_reason(attempt),
        exit_code=attempt.outcome.exit_code if attempt.outcome else None,
        nodes=list(dict.fromkeys(rank.node for rank in attempt.ranks))[:_NODES_SHOWN],
        placed_at=attempt.placed_at,
        ended_at=attempt.ended_at,
        cpu_s=sum(end.cpu_s for end in ends) if ends else None,
        peak_memory_bytes=max((end.peak_memory_bytes for end in ends), default=None),
        paused_s=max(rank.paused_s for rank in attempt.ranks),
        from_checkpoint=attempt.restores is not None,
        input_bytes=max((end.input_bytes for end in ends), default=0),
        stopped_as=_stopped_as(attempt),
    )


def _stopped_as(attempt: Attempt) -> Literal["preempted", "evicted"] | None:
    if not attempt.outcome or attempt.outcome.state is JobState.COMPLETED:
        return None
    if attempt.stopping and attempt.stopping.fault is Fault.EVICTION:
        return "preempted" if attempt.stopping.reason.startswith(PREEMPTED) else "evicted"
    is_by_node = not attempt.stopping and any(end.cause is Cause.EVICTED for end in attempt.ends)
    return "evicted" if is_by_node else None

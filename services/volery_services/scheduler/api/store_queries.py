"""Answers the services that know nothing of jobs: who may read what, and what is still needed."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from volery.errors import VoleryError
from volery.messages import store_queries
from volery.messages.directory_snapshot import CheckHost, ReadDirectory
from volery.messages.files import BlobKind, Parent, TaskOutcome
from volery.messages.status import JobState
from volery.messages.store_queries import BlobOwner
from volery.messages.stored_job import JobFields
from volery.wire import Message
from volery_services.scheduler.api import output_sources
from volery_services.scheduler.lifecycle import enrolment, membership
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job

_RANKS_PER_PAGE = 500
_TASKS_PER_LOOK = 5_000


def locate(state: State, request: store_queries.Locate) -> store_queries.Located:
    job = state.job_for(state.head.directory.caller(request.user), request.job)
    return store_queries.Located(sources=output_sources.locate(job, request))


def vouch(state: State, request: store_queries.CheckRank) -> store_queries.Grant:
    if not (placed := state.rank_on(request.node, request.token, request.rank)):
        raise VoleryError("denied", "this node has no such attempt, or it has been superseded")
    job = state.jobs[placed[0].job]
    spec = job.spec
    whole = {*spec.after, *spec.after_any, *spec.after_failure}
    parents = [
        Parent(id=number, version=f"{parent.token}@{parent.ended_at}" if number in whole else None)
        for number in sorted(spec.parents)
        if (parent := state.jobs.get(number)) and parent.has_results and parent.user == job.user
    ]
    return store_queries.Grant(
        user=job.user,
        job=job.id,
        job_token=job.token,
        task=placed[0].task,
        sent=sent_with(spec),
        parents=parents,
    )


def find_job(state: State, request: store_queries.FindJob) -> store_queries.FoundJob:
    job = state.job_for(state.head.directory.caller(request.user), request.job)
    return store_queries.FoundJob(token=job.token)


def find_quotas(state: State, request: store_queries.FindQuotas) -> store_queries.Quotas:
    limits_of = state.head.directory.limits_of
    return store_queries.Quotas(sizes=[limits_of(user).storage for user in request.users])


def find_results(state: State, request: store_queries.FindResults) -> store_queries.FoundResults:
    job = state.job_for(state.head.directory.caller(request.user), request.job)
    positions = output_sources.positions(job, request.task, request.only_this_task)
    has_any = job.checkpoints if request.checkpoint else job.has_results
    placed = range(positions.start, min(positions.stop, len(job.table) if has_any else 0))
    attempts: list[tuple[int, str]] = []
    checkpoints: list[tuple[int, list[str]]] = []
    next_task = None
    for looks, position in enumerate(placed):
        ranks = (len(attempts) + len(checkpoints)) * job.spec.rank_count
        if looks >= _TASKS_PER_LOOK or ranks >= _RANKS_PER_PAGE:
            next_task = job.indices[position]
            break
        if request.checkpoint:
            if kept := job.checkpoints.get(task := job.indices[position]):
                checkpoints.append((task, kept[-1]))
        elif job.indices[position] in job.storing:
            attempt = job.running[job.indices[position]]
            ends = (rank.end or (rank.storing and rank.storing.end) for rank in attempt.ranks)
            if any(end and end.has_results for end in ends):
                attempts.append((attempt.task, attempt.token))
        elif (row := job.table[position]).has_results:
            task = job.indices[position]
            if job.ending_of(task) or position >= job.size:
                attempts.append((task, row.token))
    return store_queries.FoundResults(
        owner=job.user,
        job_token=job.token,
        ranks=job.spec.rank_count,
        has_many_tasks=job.spec.is_array or job.spec.service,
        is_needed=_family_end(state, job.id) is None,
        attempts=attempts,
        next_task=next_task,
        checkpoints=checkpoints,
        checkpoint_dir=job.spec.checkpoint_dir,
    )


def review(state: State, request: store_queries.ReviewBlobs) -> store_queries.BlobReview:
    senders = _senders(state, [claim for claim in request.claims if claim.kind is BlobKind.SENT])
    family_end = functools.cache(functools.partial(_family_end, state))

    def needed_until(claim: BlobOwner) -> float | None:
        if claim.kind is BlobKind.SENT:
            return _last_end(senders[claim.user, claim.name])
        if not (job := _job_of(state, claim.job, claim.job_token, claim.task)):
            return 0
        if claim.kind is BlobKind.CHECKPOINT:
            return job.ended_at if _may_be_restored(job, claim) else 0
        token, running = claim.name.partition(".")[0], job.running.get(claim.task)
        if running and running.token == token:
            return None
        is_latest = job.table[job.indices.position(claim.task)].token == token
        return family_end(job.id) if is_latest else 0

    return store_queries.BlobReview(needed_until=[needed_until(claim) for claim in request.claims])


def completed(state: State, request: store_queries.Completed) -> TaskOutcome:
    job = _job_of(state, request.job, request.job_token, request.task)
    ending = job.ending_of(request.task) if job else None
    if not (job and ending and ending.state is JobState.COMPLETED):
        return TaskOutcome(kept=None)
    return TaskOutcome(kept=[ref for refs in job.checkpoints.get(request.task, ()) for ref in refs])


def _job_of(state: State, number: int, token: str, task: int) -> Job | None:
    job = state.jobs.get(number)
    return job if job and job.token == token and task in job.indices else None


def sent_with(spec: JobFields) -> list[str]:
    """Return the digests of all that was uploaded for the job."""
    digests = (
        spec.files,
        spec.file_attributes,
        spec.calls,
        spec.stored_lines and spec.stored_lines.digest,
    )
    return [digest for digest in digests if digest]


def _senders(state: State, claims: list[BlobOwner]) -> dict[tuple[str, str], list[Job]]:
    senders: dict[tuple[str, str], list[Job]] = {(claim.user, claim.name): [] for claim in claims}
    for job in state.jobs.values() if claims else ():
        for digest in sent_with(job.spec):
            senders.get((job.user, digest), []).append(job)
    return senders


def _family_end(state: State, job: int) -> float | None:
    """Another user's dependant gets none of its results, and so has no say."""
    parent = state.jobs[job]
    return _last_end([parent, *(c for c in state.children_of(parent) if c.user == parent.user)])


def _last_end(jobs: Iterable[Job]) -> float | None:
    ends = [job.ended_at for job in jobs]
    return None if None in ends else max(filter(None, ends), default=0)


def _may_be_restored(job: Job, claim: BlobOwner) -> bool:
    """A running attempt may yet commit what it has stored, or restore what it was started from."""
    token, _, number, _ = claim.name.split(".")
    kept = list(job.checkpoints.get(claim.task, ()))
    if running := job.running.get(claim.task):
        if running.token == token and int(number) > running.whole:
            return True
        if running.restores and not all(rank.start for rank in running.ranks):
            kept.append(running.restores)
    return any(claim.name in refs for refs in kept)


class Question(NamedTuple):
    request: type[store_queries.Query]
    answer: Callable[[State, Any], Message]


QUESTIONS = {
    question.request.topic: question
    for question in (
        Question(store_queries.Locate, locate),
        Question(store_queries.CheckRank, vouch),
        Question(store_queries.FindQuotas, find_quotas),
        Question(store_queries.FindJob, find_job),
        Question(store_queries.FindResults, find_results),
        Question(store_queries.ReviewBlobs, review),
        Question(store_queries.Completed, completed),
        Question(ReadDirectory, enrolment.read_roll),
        Question(CheckHost, membership.vouch_for_host),
    )
}

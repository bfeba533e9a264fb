"""Applies facts to the state. Leaders, standbys and restarts all change the state only this way."""

from typing import assert_never

import numpy as np

from volery.indices import Indices
from volery.times import begin_time, format_utc
from volery_services.scheduler.state import (
    facts,
    fold_attempts,
    fold_directory,
    fold_nodes,
    fold_updates,
    fold_users,
    gates,
)
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job, SpeedupMeter, WaitClocks, size_of
from volery_services.scheduler.state.tasks import BLOCKED, READY, Ending


def replay(state: State, batch: facts.Batch) -> None:
    for fact in batch.facts:
        apply(state, fact, batch.at)
    state.head.position, state.head.at = batch.position, batch.at


def apply(state: State, fact: facts.Fact, at: float) -> None:
    match fact:
        case facts.Placed():
            fold_attempts.place(state, state.jobs[fact.job], fact, at)
        case facts.TaskFact():
            fold_attempts.apply(state, state.jobs[fact.job], fact, at)
        case facts.JobSubmitted():
            _submit(state, fact, at)
        case facts.Prefetched():
            fold_attempts.prefetch(state, state.jobs[fact.job], fact, at)
        case facts.JobFact():
            _apply_to_job(state, state.jobs[fact.job], fact, at)
        case facts.JobsChanged():
            fold_users.append_changes(state, fact, at)
        case facts.UserFact():
            fold_users.apply(state.head, fact, at)
        case facts.NodeJoined():
            fold_nodes.join(state, fact, at)
        case facts.NodeForgotten():
            state.drop_node(fact.node)
        case facts.NodeFact():
            fold_nodes.apply(state, state.nodes[fact.node], fact, at)
        case _:
            _apply_to_cluster(state, fact, at)


def _apply_to_cluster(state: State, fact: facts.AnyClusterFact, at: float) -> None:
    head = state.head
    match fact:
        case facts.FeedsTrimmed():
            fold_users.trim_feeds(head, fact)
        case facts.Elected():
            head.lineage, head.usage_half_life_s = fact.lineage, fact.usage_half_life_s
            head.directory.first_admin = fact.first_admin
        case facts.Enrolled() | facts.DefaultsSet() | facts.TeamSet() | facts.NodesReserved():
            fold_directory.apply(state, fact, at)
        case facts.CommitteeChosen():
            head.committees.replace(fact.committee, state.nodes.values())
        case facts.Restored():
            _restore(state, fact, at)
        case _:
            assert_never(fact)


def _restore(state: State, fact: facts.Restored, at: float) -> None:
    head = state.head
    head.lineage, head.unaccounted = fact.lineage, dict(fact.unaccounted)
    head.last_job = head.last_restored_job = fact.last_job
    head.last_epoch = fact.last_epoch
    head.directory.last_number = max(head.directory.last_number, fact.last_user_number)
    head.accounts.on_restored(head.at, at)
    head.changes.on_restored(at)
    lost = f"what happened after {format_utc(head.at)} is lost"
    fold_users.audit(head, at, fold_users.CLUSTER, "restore", "the log", lost)
    for node in state.nodes.values():
        fold_nodes.on_restored(state, node, fact.last_epoch)


def _submit(state: State, fact: facts.JobSubmitted, at: float) -> None:
    spec, now = fact.spec, WaitClocks(at, state.head.virtual_time)
    job = Job(fact.job, fact.token, fact.user, spec, at, size_of(spec), now, spec.awaited)
    job.team = state.head.directory.team_name_of(job.user)
    job.held_by = job.user if spec.hold else None
    if spec.after_each:
        job.table.set_all(job.table.having(job.size, READY), BLOCKED)
        job.advance()
    if not spec.service and (job.size > 1 or spec.rank_count > 1):
        job.effort = SpeedupMeter()
    if spec.begin and (begins_at := begin_time(spec.begin, at)) > at:
        job.begins_at = begins_at
    state.add_job(job)
    fold_users.audit(state.head, at, job.user, "submit", f"job {job.id}", job.name)
    state.head.accounts.on_submitted(job, at)
    state.head.last_job = fact.job


def _apply_to_job(state: State, job: Job, fact: facts.AnyJobFact, at: float) -> None:
    if not job.startable:
        job.queued = WaitClocks(at, state.head.virtual_time)
    match fact:
        case facts.JobForgotten():
            return state.drop_job(job.id)
        case facts.ParentEnded():
            job.awaited.remove(fact.parent)
        case facts.ImagePinned():
            job.pin_image(fact.image, fact.digest)
        case facts.Began():
            job.begins_at = None
        case facts.InputsDropped():
            state.inputs.remove_ended(job)
            job.lost_inputs = job.spec.inputs_digest
            job.spec = job.spec.model_copy(update={"inputs": {}})
        case facts.GatesUpdated():
            parents = [state.jobs[parent] for parent in sorted(set(job.spec.after_each))]
            gates.update(job, parents, fact.task)
        case facts.Abandoned():
            job.abandoned = fact.ending
            job.awaited.clear()
            _drop_reruns(job, list(job.reruns), READY)
        case facts.TasksCancelled():
            _cancel_tasks(job, Indices.from_stored(fact.tasks), fact.ending)
        case facts.LossExplained():
            _explain_loss(state, job, fact, at)
        case facts.Reopened():
            _reopen(state, job, fact)
        case facts.HoldSet() | facts.Updated() | facts.RolledOut():
            fold_updates.apply(state, job, fact)
        case facts.Scaled():
            job.size = fact.replicas
            _drop_reruns(job, [task for task in job.reruns if task >= job.size], READY)
        case _:
            assert_never(fact)
    job.advance()
    return fold_attempts.end_if_finished(state, job, at)


def _drop_reruns(job: Job, tasks: list[int], to: int | Ending) -> None:
    for task in tasks:
        del job.reruns[task]
        if task not in job.running:
            job.table.set(position := job.indices.position(task), to)
            job.advance(back_to=position)


def _cancel_tasks(job: Job, picked: Indices, ending: Ending) -> None:
    chosen = np.zeros(job.indices.position(picked[len(picked) - 1]) + 1, np.bool_)
    for part in job.indices.intersection(picked).ranges:
        chosen[job.indices.places(part)] = True
    job.table.set_all(chosen & job.table.having(len(chosen), READY, BLOCKED), ending)
    _drop_reruns(job, [task for task in job.reruns if task in picked], ending)
    for task, attempt in job.running.items():
        if task in picked:
            attempt.cancelled = ending


def _explain_loss(state: State, job: Job, fact: facts.LossExplained, at: float) -> None:
    row = job.table[position := job.indices.position(fact.task)]
    for attempt in job.history:
        if attempt.token == row.token:
            attempt.outcome = fact.outcome
    if fact.retry:
        job.reruns[fact.task] = fact.retry
    else:
        del job.reruns[fact.task]
        job.table.write(position, row._replace(ending=fact.outcome), None)
        state.head.accounts.on_task_ended(job, fact.outcome.state, at)


def _reopen(state: State, job: Job, fact: facts.Reopened) -> None:
    to = BLOCKED if job.spec.after_each else READY
    job.table.reopen(lambda ending: ending.is_undone_by(fact.origins), to)
    job.advance(back_to=0)
    if job.started_at is None:
        job.awaited = job.spec.awaited
    for child in state.children_of(job):
        if job.id in child.spec.awaited and child.started_at is None and child.ended_at is None:
            child.awaited.add(job.id)
    state.unfinished[job.user] += job.ended_at is not None
    if job.ended_at is not None:
        state.inputs.add(job)
    state.unlist_as_ended(job)
    job.reopen()
    job.move_to(state.head.directory.team_name_of(job.user))
    job.previous_end = fact.previous_end or job.previous_end
    job.retry_key = fact.key or job.retry_key

"""Updates, holds and releases jobs at a user's request."""

from datetime import timedelta
from typing import Any

from volery import limits
from volery.errors import VoleryError
from volery.messages.features import Feature
from volery.messages.spec import JobSpec
from volery.messages.stored_job import JobFields, StoredJob
from volery.messages.updates import IN_PLACE_FIELDS, NO_LIMIT, SERVICE_FIELDS, STALE_SCRIPT, Amend
from volery.units import format_seconds, parse_duration
from volery.wire import decode
from volery_services.scheduler.lifecycle import admission, quotas, secrets
from volery_services.scheduler.state import facts, resources
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.directory import Caller
from volery_services.scheduler.state.fold_updates import differences
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger

_REPLACED_BY = {
    "command": ("script", "script_path"),
    "script": ("command", "script_path"),
    "files": ("file_attributes",),
    "packages": ("project_dir",),
}
"""For each field of an update, those of the old spec that no longer hold with it."""


def hold(ledger: Ledger, caller: Caller, job: Job) -> None:
    """Hold the job. An admin's hold replaces its owner's, and not the other way round."""
    check_is_live(job)
    if job.held_by is None or (job.held_by == job.user and caller.name != job.user):
        ledger.record(facts.HoldSet(job=job.id, by=caller.name))


def release(ledger: Ledger, caller: Caller, job: Job) -> None:
    if job.held_by not in (None, caller.name) and not caller.is_admin:
        raise VoleryError(
            "denied", f"job {job.id} is held by {job.held_by}, so an admin releases it"
        )
    if job.held_by:
        ledger.record(facts.HoldSet(job=job.id, by=None))


def check_is_live(job: Job) -> None:
    if job.ended_at is not None or job.abandoned:
        remedy = "`retry` runs it again, and `resubmit` makes a new job of it"
        raise VoleryError("conflict", f"job {job.id} has ended or is stopping; {remedy}")


def checked_spec(ledger: Ledger, caller: Caller, job: Job, request: Amend) -> StoredJob:
    """Return the spec that the request would give the job, or raise. Nothing is recorded."""
    spec = job.spec.model_copy(update=_changes(job, request))
    changed = differences(job.spec, spec)
    if "time" in changed:
        _check_time(ledger, job, spec)
    if changed - IN_PLACE_FIELDS and len(job.earlier) >= limits.REVISIONS:
        cause = f"the tasks of job {job.id} still run {limits.REVISIONS} earlier versions of it"
        raise VoleryError("conflict", cause)
    if changed and spec.service:
        _check_service(ledger.state, job, spec)
    # What stays as it is may be over a limit that was lowered since. An admin may set any priority.
    if changed - IN_PLACE_FIELDS:
        admission.check_resources(ledger.state, job.user, spec)
    if "priority" in changed and not caller.is_admin:
        admission.check_priority(ledger.state, job.user, spec.priority)
    return spec


def record(ledger: Ledger, job: Job, spec: StoredJob, key: str | None = None) -> None:
    if spec != job.spec:
        ledger.record(facts.Updated(job=job.id, spec=spec, key=key))


def _changes(job: Job, request: Amend) -> dict[str, Any]:
    spec = job.spec
    given = {name: value for name, value in request if value is not None}
    del given["id"]
    given.pop("key", None)
    if not spec.service and (fixed := sorted(given.keys() & SERVICE_FIELDS)):
        raise VoleryError("invalid", f"{fixed[0]}: only a service's can change; use `resubmit`")
    if "time" in given:
        given["time"] = _new_limit(job, given["time"])
    for name in given.keys() & {"env", "resource"}:
        given[name] = getattr(spec, name) | given[name]
    if "secrets" in given:
        given["secrets"] = tuple(dict.fromkeys([*spec.secrets, *given["secrets"]]))
    if spec.script_path and "files" in given and not given.keys() & {"command", "script"}:
        raise VoleryError("invalid", STALE_SCRIPT)
    replaced = {field for name in given for field in _REPLACED_BY.get(name, ())}
    return {name: JobFields.model_fields[name].default for name in replaced} | given


def _new_limit(job: Job, change: str) -> timedelta | None:
    if change == NO_LIMIT:
        return None
    if not change.startswith("+"):
        return parse_duration(change)
    if job.spec.time is None:
        raise VoleryError("invalid", f"time: job {job.id} has no time limit to add to")
    try:
        return parse_duration((job.spec.time + parse_duration(change[1:])).total_seconds())
    except ValueError as error:
        raise VoleryError("invalid", f"time: {error}") from None


def _check_time(ledger: Ledger, job: Job, spec: StoredJob) -> None:
    if spec.warn_signal and not spec.time:
        raise VoleryError("invalid", "time: a job with a warn_signal needs a time limit")
    for attempt in (it for task, it in job.running.items() if task not in job.storing):
        ran_s = attempt.allocated_s(ledger.now) - max(rank.paused_s for rank in attempt.ranks)
        is_shorter = spec.time and (job.spec.time is None or spec.time < job.spec.time)
        if spec.time and is_shorter and ran_s >= spec.time.total_seconds():
            cause = f"it has run for {format_seconds(ran_s)}, and would be stopped at once"
            raise VoleryError("invalid", f"time: {cause}; add time as in +2h, or cancel it")
        for node in (ledger.state.nodes[rank.node] for rank in attempt.ranks if not rank.end):
            is_able = Feature.UPDATES in node.profile.features
            if not is_able or attempt.placed_at < node.updatable_from:
                cause = (
                    f"an older agent on node {node.name} started it, and cannot change its limit"
                )
                raise VoleryError("conflict", f"time: {cause}")


def _check_service(state: State, job: Job, spec: StoredJob) -> None:
    """Check the new spec as a whole, as a submit would."""
    sent = spec.model_dump_json(include=set(JobFields.model_fields), exclude_defaults=True).encode()
    limits.check_request_size(len(sent))
    decode(JobSpec, sent)
    for name in spec.secret_names:
        secrets.find(state, job.user, name)
    in_all = {kind: amount * job.size for kind, amount in resources.asked_by(spec)}
    has_new_sizes = resources.asked_by(spec) != job.requirements.per_rank
    if has_new_sizes and quotas.could_never_hold(state, job.requirements, in_all):
        raise VoleryError(
            "denied", f"{job.size} such replicas are over a limit of {job.user}'s or their team's"
        )

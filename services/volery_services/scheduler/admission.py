"""How jobs enter the state, alone or as a graph, and how long ended ones are kept."""

from collections.abc import Mapping

from volery import limits
from volery.errors import VoleryError
from volery.graph import Graph
from volery.spec import JobSpec
from volery_services.scheduler import dependencies, facts
from volery_services.scheduler.jobs import size_of
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.state import State

_FORGOTTEN_PER_BATCH = 5_000
_TASKS_PER_GRAPH = 10 * limits.TASKS_PER_JOB


def submit(ledger: Ledger, user: str, spec: JobSpec) -> int:
    if known := _known(ledger.state, user, spec):
        return known
    check(ledger.state, spec, pending={})
    return _enter(ledger, user, spec)


def submit_graph(ledger: Ledger, user: str, graph: Graph) -> list[int]:
    """Nothing is recorded until every job has passed. The ids are in the order of the request."""
    state, ids = ledger.state, [0] * len(graph.jobs)
    named: dict[str, int] = {}
    pending: dict[int, JobSpec] = {}
    for place in graph.order():
        spec = graph.spec_at(place, named)
        if not (job_id := _known(state, user, spec)):
            try:
                check(state, spec, pending)
            except VoleryError as error:
                raise VoleryError(error.code, f"job {spec.name or place + 1}: {error}") from None
            job_id = state.head.last_job + len(pending) + 1
            pending[job_id] = spec
        ids[place] = named[spec.name or ""] = job_id
    if (tasks := sum(map(size_of, pending.values()))) > _TASKS_PER_GRAPH:
        message = f"{tasks:,} tasks are over the limit of {_TASKS_PER_GRAPH:,} for one graph"
        raise VoleryError("too_large", message)
    for spec in pending.values():
        _enter(ledger, user, spec)
    return ids


def check(state: State, spec: JobSpec, pending: Mapping[int, JobSpec]) -> None:
    if len(state.jobs) - len(state.ended) + len(pending) >= limits.UNFINISHED_JOBS:
        raise VoleryError("too_large", f"the queue is full: {limits.UNFINISHED_JOBS:,} jobs")
    # It may have grown since it was sent: overlapping ranges of an array are spelled out.
    limits.check_request_size(len(spec.model_dump_json(exclude_defaults=True).encode()))
    if spec.parents:
        dependencies.check(state, spec, pending)
    if isinstance(spec.near, int):
        state.job(spec.near)
    elif spec.near and not state.host_named(spec.near):
        raise VoleryError("not_found", f"near: there is no host, node or address {spec.near!r}")


def forget_old_jobs(ledger: Ledger) -> None:
    """A job outlasts its time while a dependant may yet need its results."""
    state, rules = ledger.state, ledger.rules
    surplus = len(state.ended) - rules.keep_jobs_count
    due: list[int] = []
    for older, (job_id, ended_at) in enumerate(state.ended.items()):
        is_kept = older >= surplus and ledger.now - ended_at < rules.keep_jobs_s
        if is_kept or len(due) == _FORGOTTEN_PER_BATCH:
            break
        if all(child in state.ended for child in state.dependants.get(job_id, ())):
            due.append(job_id)
    for job_id in due:
        ledger.record(facts.JobForgotten(job=job_id))


def _known(state: State, user: str, spec: JobSpec) -> int | None:
    return state.keys.get((user, spec.key)) if spec.key else None


def _enter(ledger: Ledger, user: str, spec: JobSpec) -> int:
    job_id = ledger.state.head.last_job + 1
    ledger.record(facts.Submitted(job=job_id, token=ledger.new_token(), user=user, spec=spec))
    dependencies.catch_up(ledger, ledger.state.jobs[job_id])
    return job_id

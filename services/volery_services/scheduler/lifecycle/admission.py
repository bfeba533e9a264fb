"""How jobs enter the state, alone or as a graph."""

from volery import limits
from volery.errors import VoleryError
from volery.messages.graph import Graph
from volery.messages.spec import JobSpec
from volery.messages.stored_job import JobFields, StoredJob
from volery.units import Size
from volery_services.scheduler.lifecycle import dependencies, quotas, resends
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import size_of
from volery_services.scheduler.state.ledger import Ledger


def submit(ledger: Ledger, user: str, spec: JobSpec) -> int:
    if known := resends.earlier_job(ledger.state, user, spec):
        return known
    Intake(ledger.state, user).add(spec)
    return _enter(ledger, user, spec)


def submit_graph(ledger: Ledger, user: str, graph: Graph) -> list[int]:
    """Nothing is recorded until every job has passed. The ids are in the order of the request."""
    intake, ids = Intake(ledger.state, user), [0] * len(graph.jobs)
    named: dict[str, int] = {}
    for place in graph.order():
        spec = graph.spec_at(place, named)
        try:
            job_id = resends.earlier_job(ledger.state, user, spec) or intake.add(spec)
        except VoleryError as error:
            raise VoleryError(error.code, f"{graph.label_at(place)}: {error}") from None
        ids[place] = named[spec.name or ""] = job_id
    for spec in intake.pending.values():
        _enter(ledger, user, spec)
    return ids


class Intake:
    """Checks the new jobs of one request, each alone and all together."""

    def __init__(self, state: State, user: str) -> None:
        self.pending: dict[int, JobSpec] = {}
        self._user = user
        self._state = state
        self._bytes = 0
        self._followed = 0

    def add(self, spec: JobSpec) -> int:
        """Gives the id that the job will have."""
        state = self._state
        self._check_sizes(spec)
        check_limits(state, self._user, spec, new_jobs=len(self.pending) + 1)
        if spec.parents:
            dependencies.check(state, spec, self.pending)
        if isinstance(spec.near, int):
            state.job(spec.near)
        elif spec.near and not state.host_named(spec.near):
            raise VoleryError("not_found", f"near: there is no host, node or address {spec.near!r}")
        self.pending[job_id := state.head.last_job + len(self.pending) + 1] = spec
        return job_id

    def _check_sizes(self, spec: JobSpec) -> None:
        unfinished = len(self._state.jobs) - len(self._state.ended) + len(self.pending)
        if unfinished >= limits.UNFINISHED_JOBS:
            raise VoleryError("too_large", f"the queue is full: {limits.UNFINISHED_JOBS:,} jobs")
        # It may have grown since it was sent: by its graph's PATH, or by ranges spelled out.
        limits.check_request_size(size := len(spec.model_dump_json(exclude_defaults=True).encode()))
        self._bytes += size
        self._followed += size_of(spec) * len(set(spec.after_each)) if spec.after_each else 0
        if self._bytes > limits.GRAPH_BYTES:
            limit = Size(limits.GRAPH_BYTES)
            raise VoleryError("too_large", f"with their folder and PATH, the jobs are over {limit}")
        if self._followed > limits.FOLLOWED_TASKS:
            limit_words = f"one request may have {limits.FOLLOWED_TASKS:,} tasks times parents"
            raise VoleryError("too_large", f"after_each: {limit_words}")


def check_limits(state: State, user: str, spec: JobFields, new_jobs: int) -> None:
    allowed = state.head.directory.limits_of(user)
    if allowed.priority is not None and spec.priority > allowed.priority:
        raise VoleryError("denied", f"priority: {user} may use {allowed.priority} at most")
    queued, most = state.unfinished[user], allowed.queued_jobs
    if most is not None and new_jobs and queued + new_jobs > most:
        cause = f"{user} may have {most:,} job(s) queued or running, and has {queued:,}"
        raise VoleryError("denied", cause + (f"; this adds {new_jobs:,}" if new_jobs > 1 else ""))
    quotas.check(user, allowed, spec)


def _enter(ledger: Ledger, user: str, spec: JobSpec) -> int:
    job_id = ledger.state.head.last_job + 1
    stored = StoredJob.of(spec)
    ledger.record(facts.Submitted(job=job_id, token=ledger.new_token(), user=user, spec=stored))
    dependencies.catch_up(ledger, ledger.state.jobs[job_id])
    return job_id

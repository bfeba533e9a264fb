"""The scheduler's side of `volery.api.<user>.<verb>`."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from volery import api, limits
from volery.errors import VoleryError
from volery.graph import Graph
from volery.spec import JobSpec
from volery.status import JobStatus, NodeStatus
from volery.wire import M, Message, Request, encode
from volery_services.scheduler import admission, membership, steering, views
from volery_services.scheduler.core import Scheduler

Later = Callable[[], Message]
"""A reply that is worked out after placement has run, so that it shows the request's effect."""


class Verb(NamedTuple):
    request: type[Request]
    handle: Callable[[Scheduler, str, Any], Later]


def submit(scheduler: Scheduler, user: str, spec: JobSpec) -> Later:
    job_id = admission.submit(scheduler.ledger, user, spec)
    return lambda: api.Submitted(id=job_id)


def graph(scheduler: Scheduler, user: str, request: Graph) -> Later:
    ids = admission.submit_graph(scheduler.ledger, user, request)
    return lambda: api.SubmittedGraph(ids=ids)


def status(scheduler: Scheduler, _user: str, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    return lambda: scheduler.status(job)


def why(scheduler: Scheduler, _user: str, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    return lambda: scheduler.why(job)


def plan(scheduler: Scheduler, user: str, spec: JobSpec) -> Later:
    admission.Intake(scheduler.state).add(spec)
    return lambda: scheduler.plan(user, spec)


def cancel(scheduler: Scheduler, user: str, request: api.Cancel) -> Later:
    job = scheduler.state.job(request.id)
    if request.tasks is None:
        steering.cancel(scheduler.ledger, user, job)
    else:
        steering.cancel_tasks(scheduler.ledger, user, job, request.tasks)
    return status(scheduler, user, request)


def retry(scheduler: Scheduler, user: str, request: api.Retry) -> Later:
    steering.retry(scheduler.ledger, scheduler.state.job(request.id), request.key)
    return status(scheduler, user, request)


def scale(scheduler: Scheduler, user: str, request: api.Scale) -> Later:
    steering.scale(scheduler.ledger, scheduler.state.job(request.id), request.replicas)
    return status(scheduler, user, request)


def endpoints(scheduler: Scheduler, _user: str, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    if not job.spec.service:
        raise VoleryError("invalid", f"job {job.id} is not a service")
    return lambda: api.Endpoints(endpoints=views.endpoints(scheduler.state, job))


def jobs(scheduler: Scheduler, _user: str, request: api.ListJobs) -> Later:
    def matches() -> Iterable[JobStatus]:
        for job in reversed(scheduler.state.jobs.values()):
            if (
                (request.cursor is None or job.id < request.cursor)
                and request.user in (None, job.user)
                and (not request.states or job.state in request.states)
            ):
                yield scheduler.summary(job)

    def page() -> api.JobPage:
        found, has_more = _page(matches())
        return api.JobPage(jobs=found, cursor=found[-1].id if has_more else None)

    return page


def nodes(scheduler: Scheduler, _user: str, request: api.ListNodes) -> Later:
    state = scheduler.state

    def page() -> api.NodePage:
        following = (name for name in state.nodes if name > (request.cursor or ""))
        names = heapq.nsmallest(limits.PAGE_ITEMS + 1, following)
        found, has_more = _page(views.node_status(state, state.nodes[name]) for name in names)
        return api.NodePage(nodes=found, cursor=found[-1].name if has_more else None)

    return page


def drain(scheduler: Scheduler, user: str, request: api.Drain) -> Later:
    deadline_s = None if request.deadline is None else request.deadline.total_seconds()
    node = scheduler.state.node(request.node)
    membership.drain(scheduler.ledger, node, request.reason or f"drained by {user}", deadline_s)
    return _node_status(scheduler, request.node)


def resume(scheduler: Scheduler, _user: str, request: api.AboutNode) -> Later:
    membership.resume(scheduler.ledger, scheduler.state.node(request.node))
    return _node_status(scheduler, request.node)


def remove(scheduler: Scheduler, _user: str, request: api.AboutNode) -> Later:
    membership.remove(scheduler.ledger, scheduler.state.node(request.node))
    return api.Done


VERBS = {
    "submit": Verb(JobSpec, submit),
    "graph": Verb(Graph, graph),
    "status": Verb(api.AboutJob, status),
    "wait": Verb(api.Wait, status),
    "why": Verb(api.AboutJob, why),
    "plan": Verb(JobSpec, plan),
    "cancel": Verb(api.Cancel, cancel),
    "retry": Verb(api.Retry, retry),
    "scale": Verb(api.Scale, scale),
    "endpoints": Verb(api.AboutJob, endpoints),
    "jobs": Verb(api.ListJobs, jobs),
    "nodes": Verb(api.ListNodes, nodes),
    "drain": Verb(api.Drain, drain),
    "resume": Verb(api.AboutNode, resume),
    "remove": Verb(api.AboutNode, remove),
}


def _node_status(scheduler: Scheduler, name: str) -> Callable[[], NodeStatus]:
    return lambda: views.node_status(scheduler.state, scheduler.state.node(name))


def _page(items: Iterable[M]) -> tuple[list[M], bool]:
    """As many items as fit in one reply, and whether any are left."""
    page: list[M] = []
    room = limits.MESSAGE_BYTES // 2
    for item in itertools.islice(items, limits.PAGE_ITEMS + 1):
        if room < 0 or len(page) == limits.PAGE_ITEMS:
            return page, True
        room -= len(encode(item))
        page.append(item)
    return page, False

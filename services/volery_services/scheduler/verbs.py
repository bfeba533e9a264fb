"""The scheduler's side of `volery.api.<user>.<verb>`."""

from collections.abc import Callable
from typing import Any

from volery import accounting, api, directory
from volery.errors import VoleryError
from volery.graph import Graph
from volery.spec import JobSpec
from volery.stored_job import JobFields
from volery.wire import Message
from volery_services.scheduler import (
    admission,
    enrolment,
    inspection,
    listing,
    membership,
    privacy,
    statements,
    steering,
    views,
)
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.directory import Caller
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.rights import Later, Verb, Who


def submit(scheduler: Scheduler, caller: Caller, spec: JobSpec) -> Later:
    job_id = admission.submit(scheduler.ledger, caller.name, spec)
    return lambda: api.Submitted(id=job_id)


def graph(scheduler: Scheduler, caller: Caller, request: Graph) -> Later:
    ids = admission.submit_graph(scheduler.ledger, caller.name, request)
    return lambda: api.SubmittedGraph(ids=ids)


def status(scheduler: Scheduler, caller: Caller, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    return lambda: privacy.job(caller, scheduler.status(job))


def describe(scheduler: Scheduler, caller: Caller, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    return lambda: inspection.job_description(scheduler, caller, job)


def spec(scheduler: Scheduler, _caller: Caller, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    fields = {name: getattr(job.spec, name) for name in JobFields.model_fields}
    fields["copy_of"] = job.id
    return lambda: JobFields.model_construct(**fields)


def why(scheduler: Scheduler, caller: Caller, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    return lambda: privacy.explanation(caller, scheduler.why(job))


def plan(scheduler: Scheduler, caller: Caller, spec: JobSpec) -> Later:
    admission.Intake(scheduler.state, caller.name).add(spec)
    return lambda: privacy.explanation(caller, scheduler.plan(caller.name, spec))


def cancel(scheduler: Scheduler, caller: Caller, request: api.Cancel) -> Later:
    job = scheduler.state.job(request.id)
    if request.tasks is None:
        steering.cancel(scheduler.ledger, caller.name, job)
    else:
        steering.cancel_tasks(scheduler.ledger, caller.name, job, request.tasks)
    return status(scheduler, caller, request)


def retry(scheduler: Scheduler, caller: Caller, request: api.Retry) -> Later:
    steering.retry(scheduler.ledger, scheduler.state.job(request.id), request.key)
    return status(scheduler, caller, request)


def scale(scheduler: Scheduler, caller: Caller, request: api.Scale) -> Later:
    steering.scale(scheduler.ledger, scheduler.state.job(request.id), request.replicas)
    return status(scheduler, caller, request)


def endpoints(scheduler: Scheduler, _caller: Caller, request: api.AboutJob) -> Later:
    job = scheduler.state.job(request.id)
    if not job.spec.service:
        raise VoleryError("invalid", f"job {job.id} is not a service")
    return lambda: api.Endpoints(endpoints=views.endpoints(scheduler.state, job))


def node(scheduler: Scheduler, caller: Caller, request: api.AboutNode) -> Later:
    return lambda: inspection.node_description(scheduler, caller, request.node)


def drain(scheduler: Scheduler, caller: Caller, request: api.Drain) -> Later:
    deadline_s = None if request.deadline is None else request.deadline.total_seconds()
    reason = request.reason or f"drained by {caller.name}"
    membership.drain(scheduler.ledger, scheduler.state.node(request.node), reason, deadline_s)
    return _node_status(scheduler, request.node)


def resume(scheduler: Scheduler, _caller: Caller, request: api.AboutNode) -> Later:
    membership.resume(scheduler.ledger, scheduler.state.node(request.node))
    return _node_status(scheduler, request.node)


def remove(scheduler: Scheduler, _caller: Caller, request: api.AboutNode) -> Later:
    membership.remove(scheduler.ledger, scheduler.state.node(request.node))
    return api.Done


def whoami(scheduler: Scheduler, caller: Caller, _request: directory.WhoAmI) -> Later:
    listed = scheduler.state.head.directory
    return lambda: directory.Identity(
        name=caller.name,
        admin=caller.is_admin,
        account=listed.account_of(caller.name),
        limits=listed.limits_of(caller.name),
        now=scheduler.ledger.now,
    )


def _node_status(scheduler: Scheduler, name: str) -> Later:
    return lambda: views.node_status(scheduler.state, scheduler.state.node(name))


def _enrolling(change: Callable[[Ledger, Any], Message]) -> Callable[..., Later]:
    def handle(scheduler: Scheduler, _caller: Caller, request: object) -> Later:
        reply = change(scheduler.ledger, request)
        return lambda: reply

    return handle


VERBS = {
    "submit": Verb(Who.ANYONE, JobSpec, submit),
    "graph": Verb(Who.ANYONE, Graph, graph),
    "plan": Verb(Who.ANYONE, JobSpec, plan),
    "status": Verb(Who.ANYONE, api.AboutJob, status),
    "wait": Verb(Who.ANYONE, api.Wait, status),
    "describe": Verb(Who.ANYONE, api.AboutJob, describe),
    "jobs": Verb(Who.ANYONE, api.ListJobs, listing.jobs),
    "nodes": Verb(Who.ANYONE, api.ListNodes, listing.nodes),
    "node": Verb(Who.ANYONE, api.AboutNode, node),
    "usage": Verb(Who.ANYONE, accounting.AskUsage, statements.usage),
    "whoami": Verb(Who.ANYONE, directory.WhoAmI, whoami),
    "spec": Verb(Who.OWNER, api.AboutJob, spec),
    "why": Verb(Who.OWNER, api.AboutJob, why),
    "cancel": Verb(Who.OWNER, api.Cancel, cancel),
    "retry": Verb(Who.OWNER, api.Retry, retry),
    "scale": Verb(Who.OWNER, api.Scale, scale),
    "endpoints": Verb(Who.OWNER, api.AboutJob, endpoints),
    "drain": Verb(Who.ADMIN, api.Drain, drain),
    "resume": Verb(Who.ADMIN, api.AboutNode, resume),
    "remove": Verb(Who.ADMIN, api.AboutNode, remove),
    "members": Verb(Who.ADMIN, directory.ListMembers, listing.members),
    "add-user": Verb(Who.ADMIN, directory.AddUser, _enrolling(enrolment.add_user)),
    "set-user": Verb(Who.ADMIN, directory.SetUser, _enrolling(enrolment.set_user)),
    "revoke-user": Verb(Who.ADMIN, directory.RevokeUser, _enrolling(enrolment.revoke_user)),
    "set-defaults": Verb(Who.ADMIN, directory.SetDefaults, _enrolling(enrolment.set_defaults)),
    "add-node": Verb(Who.ADMIN, directory.AddNode, _enrolling(enrolment.add_node)),
    "revoke-node": Verb(Who.ADMIN, directory.RevokeNode, _enrolling(enrolment.revoke_node)),
}

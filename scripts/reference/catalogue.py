"""Every verb and event of the bus. Tests hold a running cluster to it."""

from typing import NamedTuple

from volery import accounting, api, directory, events, inspection, overview, status, stdin, storage
from volery.files import messages as files
from volery.spec import JobSpec
from volery.topology import heatmap
from volery.topology import messages as topology
from volery.wire import Message, Request
from volery_services.dashboard.web.messages import AskLink, Link
from volery_services.scheduler import verbs as scheduler
from volery_services.topology import queries


class Verb(NamedTuple):
    who: str
    request: type[Request]
    reply: type[Message] | None
    """None for bytes."""
    does: str


_OF_THE_SCHEDULER = {
    "submit": (api.Submitted, "Queues a job. Answered once it is in the log."),
    "graph": (api.SubmittedGraph, "Queues several jobs that name each other, or none of them."),
    "plan": (status.Explanation, "What would become of a job. Nothing is queued."),
    "status": (status.JobStatus, "A job's state and reason."),
    "wait": (status.JobStatus, "The same, once the job has ended or the time is up."),
    "describe": (inspection.JobDescription, "A job, with its relatives and attempts."),
    "spec": (JobSpec, "A job as it was submitted, variables included."),
    "why": (status.Explanation, "Why a job waits."),
    "jobs": (api.JobPage, "Lists the jobs that are kept."),
    "cancel": (status.JobStatus, "Stops a job, or some of its tasks."),
    "retry": (status.JobStatus, "Runs a job's failures again."),
    "scale": (status.JobStatus, "Changes how many replicas a service keeps."),
    "endpoints": (api.Endpoints, "A service's healthy replicas."),
    "nodes": (api.NodePage, "Lists the nodes."),
    "node": (inspection.NodeDescription, "A node, with the work on it."),
    "drain": (status.NodeStatus, "Gives a node no new work."),
    "resume": (status.NodeStatus, "Puts a node back in service."),
    "remove": (api.Done, "Forgets a failed node."),
    "usage": (accounting.Usage, "What users have had of the cluster. Only admins see others."),
    "whoami": (directory.Identity, "The caller, and their limits."),
    "members": (directory.MemberPage, "Lists the users, or the nodes that have a credential."),
    "add-user": (directory.Member, "Lets a user in."),
    "set-user": (directory.Member, "Changes a user."),
    "revoke-user": (directory.Member, "Disconnects a user for good, and cancels their jobs."),
    "set-defaults": (directory.Limits, "Changes the limits of users who have none of their own."),
    "add-node": (directory.Member, "Gives a node a credential of its own."),
    "revoke-node": (directory.Member, "Disconnects a node for good."),
}
_OF_THE_STORE = {
    "logs": Verb("owner", api.ReadLogs, api.LogPage, "A job's output."),
    "input": Verb("owner", stdin.SendInput, stdin.InputWanted, "Feeds a job's standard input."),
    "results": Verb(
        "owner", files.ListResults, files.ResultPage, "Lists a job's results or checkpoints."
    ),
    "discard": Verb("owner", api.AboutJob, api.Done, "Drops an ended job's results."),
    "storage": Verb("anyone", storage.AskStorage, storage.Storage, "What users have stored."),
    "keep": Verb("anyone", files.Keep, files.Missing, "Makes a parcel of chunks."),
    "put": Verb("anyone", files.Put, api.Done, "Uploads a chunk, which follows a newline."),
    "open": Verb("owner", files.Open, files.Contents, "Lists a parcel's chunks."),
    "get": Verb("owner", files.Get, None, "Downloads a chunk, which follows a newline."),
}
_OF_TOPOLOGY = {
    "distance": (topology.Distance, "Between two hosts."),
    "distances": (topology.Distances, "From one host to all others."),
    "clusters": (topology.Clusters, "Groups the hosts."),
    "closest": (topology.Closest, "The hosts whose widest pair is narrowest."),
    "heatmap": (heatmap.Heatmap, "Any part of the distances, in up to 64 by 64 cells."),
}
_OF_THE_DASHBOARD = {
    "overview": Verb("anyone", overview.AskOverview, overview.Overview, "The cluster's figures."),
    "alerts": Verb("anyone", overview.ListAlerts, overview.Alerts, "What is wrong."),
    "link": Verb("anyone", AskLink, Link, "A ticket to put after the page's `url` as `#ticket=`."),
}

SERVICES: dict[str, dict[str, Verb]] = {
    "scheduler": {
        name: Verb(scheduler.VERBS[name].who.value, scheduler.VERBS[name].request, *rest)
        for name, rest in _OF_THE_SCHEDULER.items()
    },
    "store": _OF_THE_STORE,
    "topology": {
        "topology": Verb("anyone", topology.PageRequest, topology.Page, "A page of a snapshot."),
        **{name: Verb("anyone", queries.VERBS[name][0], *r) for name, r in _OF_TOPOLOGY.items()},
    },
    "dashboard": _OF_THE_DASHBOARD,
}
VERBS = {name: verb for verbs in SERVICES.values() for name, verb in verbs.items()}

EVENTS: dict[str, type[events.Event]] = {
    "volery.event.job.<id>.<state>": events.JobEvent,
    "volery.event.node.<name>.<state>": events.NodeEvent,
    "volery.event.refused.<user>": events.RefusalEvent,
    "volery.event.alert.<kind>.<state>": events.AlertEvent,
    "volery.event.topology.cluster": events.ClusterEvent,
    "volery.event.topology.reach": events.ReachEvent,
}

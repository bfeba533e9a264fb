"""Declares every verb of the bus once: its service, who may call it, its request and its reply.

Clients send by this table, services subscribe by it, and docs/bus-reference.md is made from it.
"""

import os
import pkgutil
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from volery.errors import VoleryError
from volery.wire import Message

# Most commands send one verb, so a model's module is imported only when that verb is first used.
# Until then `api.Wait` is only the text "api:Wait". A type checker sees the real modules.
if TYPE_CHECKING:
    from volery.messages import (
        accounting,
        api,
        directory,
        feeds,
        files,
        graph,
        images,
        inspection,
        intake,
        interactive,
        overview,
        protocol,
        schedules,
        secrets,
        spec,
        status,
        stdin,
        stored_job,
        teams,
        topology,
        updates,
    )
else:

    class _Lazy(NamedTuple):
        module: str

        def __getattr__(self, model):
            return f"{self.module}:{model}"

    for _, _module, _ in pkgutil.iter_modules([os.path.dirname(__file__)]):
        globals()[_module] = _Lazy(_module)

Q = TypeVar("Q", bound=Message)
R = TypeVar("R", bound=Message | bytes)


class Who(StrEnum):
    """Who may call a verb."""

    ANYONE = "anyone"
    """Any user who is not revoked. The private fields of other users' jobs are left empty."""
    READER = "reader"
    """The job's owner, an admin, or a member of its team if that team has `read_jobs`."""
    OWNER = "owner"
    """The user who owns the job or blob that the request names, or an admin."""
    ADMIN = "admin"
    NODE = "node"
    """An agent, for a rank on its node. These verbs are not public."""


@dataclass(frozen=True, eq=False)
class Verb(Generic[Q, R]):
    name: str
    service: str
    who: Who
    _request: type[Q]
    _reply: type[R]
    takes_pieces: bool
    """Whether its requests and replies can travel in the frames of `transport.pieces`."""

    @cached_property
    def request(self) -> type[Q]:
        return _loaded(self._request)

    @cached_property
    def reply(self) -> type[R]:
        return _loaded(self._reply)

    def check_admin(self, user: str, is_admin: bool) -> None:
        """Raise `denied` if the verb is for admins and the user is not one."""
        if self.who is Who.ADMIN and not is_admin:
            raise VoleryError("denied", f"only an admin may do that, and {user} is not one")


def _loaded(model: type[R]) -> type[R]:
    return pkgutil.resolve_name(f"volery.messages.{model}") if isinstance(model, str) else model


VERBS: dict[str, Verb[Any, Any]] = {}
"""The verbs that users send to `volery.api.<user>.<verb>`, by name."""


class _Service(NamedTuple):
    name: str
    takes_pieces: bool = False

    def verb(self, name: str, who: Who, request: type[Q], reply: type[R]) -> Verb[Q, R]:
        verb = Verb(name, self.name, who, request, reply, self.takes_pieces)
        if who is not Who.NODE:
            VERBS[name] = verb
        return verb


_scheduler = _Service("scheduler")

SUBMIT = _scheduler.verb("submit", Who.ANYONE, spec.JobSpec, api.Submitted)
"""Queues a job. The reply comes once it is in the log."""
GRAPH = _scheduler.verb("graph", Who.ANYONE, graph.Graph, api.SubmittedGraph)
"""Queues several jobs that depend on each other: all of them or none."""
PLAN = _scheduler.verb("plan", Who.ANYONE, spec.JobSpec, status.Explanation)
"""Says where and when a job would start. Nothing is queued."""
STATUS = _scheduler.verb("status", Who.ANYONE, api.ChooseJob, status.JobStatus)
"""Gives a job's state and the reason for it."""
WAIT = _scheduler.verb("wait", Who.ANYONE, api.Wait, status.JobStatus)
"""Gives a job's status once it has ended, or when `wait_s` has passed."""
CHANGES = _scheduler.verb("changes", Who.ANYONE, feeds.ReadChanges, feeds.ChangePage)
"""Gives the next changes of the caller's jobs, or waits up to `wait_s` for one."""
DESCRIBE = _scheduler.verb("describe", Who.ANYONE, api.AboutJob, inspection.JobDescription)
"""Gives a job's details, with its parents, children and attempts."""
SPEC = _scheduler.verb("spec", Who.OWNER, api.AboutJob, stored_job.JobFields)
"""Gives a job as it was submitted, including its environment variables."""
WHY = _scheduler.verb("why", Who.READER, api.AboutJob, status.Explanation)
"""Says why a job waits."""
JOBS = _scheduler.verb("jobs", Who.ANYONE, api.ListJobs, api.JobPage)
"""Lists the jobs that are kept."""
CANCEL = _scheduler.verb("cancel", Who.OWNER, api.Cancel, status.JobStatus)
"""Stops a job, or some of its tasks. With a filter, the reply is a `Cancelled`."""
CANCEL_MATCHING = Verb(CANCEL.name, CANCEL.service, CANCEL.who, api.Cancel, api.Cancelled, False)
"""The same verb as it is sent with a filter, for the type of that reply."""
RETRY = _scheduler.verb("retry", Who.OWNER, updates.Retry, status.JobStatus)
"""Runs a job's failed tasks again."""
UPDATE = _scheduler.verb("update", Who.OWNER, updates.Update, status.JobStatus)
"""Changes an unfinished job."""
HOLD = _scheduler.verb("hold", Who.OWNER, api.AboutJob, status.JobStatus)
"""Keeps a job's tasks from starting. Those that run go on."""
RELEASE = _scheduler.verb("release", Who.OWNER, api.AboutJob, status.JobStatus)
"""Ends a hold."""
TASKS = _scheduler.verb("tasks", Who.READER, api.ListTasks, api.TaskPage)
"""Lists a job's tasks, each with its state, host and cause."""
SCALE = _scheduler.verb("scale", Who.OWNER, api.Scale, status.JobStatus)
"""Changes how many replicas a service keeps."""
ENDPOINTS = _scheduler.verb("endpoints", Who.READER, api.AboutJob, api.Endpoints)
"""Lists a service's healthy replicas."""
SECRETS = _scheduler.verb("secrets", Who.ANYONE, secrets.ListSecrets, secrets.Secrets)
"""Lists the names of the caller's secrets."""
SET_SECRET = _scheduler.verb("set-secret", Who.ANYONE, secrets.SetSecret, api.Done)
"""Stores a secret of the caller's, or replaces its value."""
REMOVE_SECRET = _scheduler.verb("remove-secret", Who.ANYONE, secrets.AboutSecret, api.Done)
"""Deletes a secret of the caller's."""
SCHEDULES = _scheduler.verb(
    "schedules", Who.ANYONE, schedules.ListSchedules, schedules.SchedulePage
)
"""Lists the caller's schedules, or for an admin everyone's."""
ADD_SCHEDULE = _scheduler.verb(
    "add-schedule", Who.ANYONE, schedules.AddSchedule, schedules.ScheduleStatus
)
"""Submits a job at each time that a cron expression names."""
PAUSE_SCHEDULE = _scheduler.verb(
    "pause-schedule", Who.ANYONE, schedules.ChooseSchedule, schedules.ScheduleStatus
)
"""Stops a schedule's ticks."""
RESUME_SCHEDULE = _scheduler.verb(
    "resume-schedule", Who.ANYONE, schedules.ChooseSchedule, schedules.ScheduleStatus
)
"""Lets a paused schedule go on with its next tick."""
REMOVE_SCHEDULE = _scheduler.verb("remove-schedule", Who.ANYONE, schedules.ChooseSchedule, api.Done)
"""Deletes a schedule. Its jobs are left alone."""
NODES = _scheduler.verb("nodes", Who.ANYONE, api.ListNodes, api.NodePage)
"""Lists the nodes."""
NODE = _scheduler.verb("node", Who.ANYONE, api.AboutNode, inspection.NodeDescription)
"""Gives a node's details, with the jobs that run on it."""
DRAIN = _scheduler.verb("drain", Who.ADMIN, api.Drain, status.NodeStatus)
"""Stops placing new work on a node."""
RESUME = _scheduler.verb("resume", Who.ADMIN, api.AboutNode, status.NodeStatus)
"""Puts a node back in service."""
REMOVE = _scheduler.verb("remove", Who.ADMIN, api.Remove, api.Done)
"""Forgets a failed node."""
USAGE = _scheduler.verb("usage", Who.ANYONE, accounting.AskUsage, accounting.Usage)
"""Sums the resources that users or teams have used. Only admins see those of others."""
WHOAMI = _scheduler.verb("whoami", Who.ANYONE, directory.WhoAmI, directory.Identity)
"""Gives the caller's name and limits."""
MEMBERS = _scheduler.verb("members", Who.ADMIN, directory.ListMembers, directory.MemberPage)
"""Lists the users, or the nodes that have a credential."""
ADD_USER = _scheduler.verb("add-user", Who.ADMIN, directory.AddUser, directory.Member)
"""Adds a user."""
SET_USER = _scheduler.verb("set-user", Who.ADMIN, directory.SetUser, directory.Member)
"""Changes a user."""
REVOKE_USER = _scheduler.verb("revoke-user", Who.ADMIN, directory.RevokeUser, directory.Member)
"""Disconnects a user permanently, and cancels their jobs."""
SET_DEFAULTS = _scheduler.verb("set-defaults", Who.ADMIN, directory.SetDefaults, directory.Limits)
"""Changes the limits of users who have none of their own."""
TEAMS = _scheduler.verb("teams", Who.ANYONE, teams.ListTeams, teams.TeamPage)
"""Lists the caller's team, or for an admin all teams."""
ADD_TEAM = _scheduler.verb("add-team", Who.ADMIN, teams.SetTeam, teams.TeamStatus)
"""Adds a team."""
SET_TEAM = _scheduler.verb("set-team", Who.ADMIN, teams.SetTeam, teams.TeamStatus)
"""Changes a team."""
REMOVE_TEAM = _scheduler.verb("remove-team", Who.ADMIN, teams.AboutTeam, api.Done)
"""Removes a team that has no members and no reserved nodes."""
RESERVE = _scheduler.verb("reserve", Who.ADMIN, teams.Reserve, api.Done)
"""Keeps nodes for one team's jobs."""
UNRESERVE = _scheduler.verb("unreserve", Who.ADMIN, teams.Unreserve, api.Done)
"""Opens reserved nodes to all again."""
ADD_NODE = _scheduler.verb("add-node", Who.ADMIN, directory.AddNode, directory.Member)
"""Gives a node a credential of its own."""
REVOKE_NODE = _scheduler.verb("revoke-node", Who.ADMIN, directory.RevokeNode, directory.Member)
"""Disconnects a node permanently."""
AUDIT = _scheduler.verb("audit", Who.ADMIN, feeds.ReadAudit, feeds.AuditPage)
"""Lists who submitted, cancelled or changed what."""
RANK_SECRETS = _scheduler.verb("secrets", Who.NODE, secrets.AskSecrets, secrets.SealedSecrets)
"""Gives a node the secrets of a rank that is placed on it."""
RANK_IMAGE = _scheduler.verb("image", Who.NODE, images.AskImage, images.PinnedImage)
"""Pins the digest of a job's image, and gives a node that runs it the login to its registry."""
COMMIT = _scheduler.verb("commit", Who.NODE, protocol.Commit, protocol.Committed)
"""Records that a rank's checkpoint is stored."""

ENQUEUE = _Service("store").verb("enqueue", Who.ANYONE, spec.JobSpec, intake.Enqueued)
"""Stores a job for the scheduler to take, which need not be running."""

_store = _Service("store", takes_pieces=True)

LOGS = _store.verb("logs", Who.READER, api.ReadLogs, api.LogPage)
"""Reads a job's output."""
INPUT = _store.verb("input", Who.OWNER, stdin.SendInput, stdin.InputWanted)
"""Feeds a job's standard input."""
RESULTS = _store.verb("results", Who.READER, files.ListResults, files.ResultPage)
"""Lists a job's results or checkpoints."""
READ = _store.verb("read", Who.READER, files.ReadResult, files.ResultContents)
"""Reads a result file, or lists a task's result files."""
READ_EACH = _store.verb("read-each", Who.READER, files.ReadEach, files.TaskFilePage)
"""Reads a small result file of each task, such as the JSON file with its scores."""
DISCARD = _store.verb("discard", Who.OWNER, api.AboutJob, api.Done)
"""Deletes an ended job's results."""
STORAGE = _store.verb("storage", Who.ANYONE, accounting.AskStorage, accounting.Storage)
"""Sums what users have stored. Only admins see other users."""
KEEP = _store.verb("keep", Who.ANYONE, files.Keep, files.Missing)
"""Makes a blob from uploaded chunks, or says which are missing."""
PUT = _store.verb("put", Who.ANYONE, files.Put, api.Done)
"""Uploads a chunk, which follows a newline."""
OPEN = _store.verb("open", Who.READER, files.Open, files.Contents)
"""Lists a blob's chunks."""
GET = _store.verb("get", Who.READER, files.Get, bytes)
"""Downloads a chunk, which follows a newline."""
ROUTE = _store.verb("route", Who.ANYONE, files.AskRoute, files.Route)
"""Says whether files go to an object store."""
SIGN_PUT = _store.verb("sign-put", Who.ANYONE, files.SignPut, files.Address)
"""Gives a short-lived address to which to upload one chunk."""
PUT_DONE = _store.verb("put-done", Who.ANYONE, files.PutDone, api.Done)
"""Reports that a chunk has been uploaded to its address."""
SIGN_GET = _store.verb("sign-get", Who.READER, files.AboutChunk, files.Address)
"""Gives a short-lived address from which to download one chunk."""
PARENTS = _store.verb("parents", Who.NODE, files.ForRank, files.Parents)
"""Lists the jobs whose results a rank may read."""
OUTCOME = _store.verb("outcome", Who.NODE, files.AboutTask, files.TaskOutcome)
"""Says whether a task has completed, and which of its checkpoints to keep."""
WRITE_OUTPUT = _store.verb("output", Who.NODE, protocol.OutputChunk, api.Done)
"""Stores a chunk of a rank's output, which follows a newline."""
READ_INPUT = _store.verb("input", Who.NODE, stdin.AskInput, stdin.InputAnswer)
"""Reads the next chunk of a rank's standard input."""

_relay = _Service("store")

EXEC = _relay.verb("exec", Who.OWNER, interactive.Exec, interactive.Opened)
"""Starts a command inside a running task, and opens its stream."""
ATTACH = _relay.verb("attach", Who.OWNER, interactive.Attach, interactive.Opened)
"""Opens the stream of the terminal of a job with `pty`, and closes any earlier one."""
PORT_FORWARD = _relay.verb("port-forward", Who.OWNER, interactive.Forward, interactive.Opened)
"""Opens a stream for `stream-connect`, which carries nothing itself and ends with the task."""
SIGNAL = _relay.verb("signal", Who.OWNER, interactive.Signal, interactive.Signalled)
"""Sends a signal to the processes of a job's running tasks."""
STREAM_CONNECT = _relay.verb("stream-connect", Who.OWNER, interactive.Connect, interactive.Opened)
"""Opens a connection to the port of a `port-forward`, as a stream of its own."""
STREAM_READ = _relay.verb("stream-read", Who.OWNER, interactive.Read, interactive.Output)
"""Gives a stream's next output, or waits up to `wait_s` for some."""
STREAM_WRITE = _relay.verb("stream-write", Who.OWNER, interactive.Write, interactive.Written)
"""Gives a stream input, or waits up to `wait_s` for room."""
STREAM_CONTROL = _relay.verb("stream-control", Who.OWNER, interactive.Control, api.Done)
"""Resizes a stream's terminal, signals its command, or closes it."""

_topology = _Service("topology")

TOPOLOGY = _topology.verb("topology", Who.ANYONE, topology.PageRequest, topology.Page)
"""Gives one page of a snapshot of all hosts and measured distances."""
DISTANCE = _topology.verb("distance", Who.ANYONE, topology.DistanceRequest, topology.Distance)
"""Gives the distance between two hosts."""
DISTANCES = _topology.verb("distances", Who.ANYONE, topology.DistancesRequest, topology.Distances)
"""Gives the distances from one host to all others."""
CLUSTERS = _topology.verb("clusters", Who.ANYONE, topology.ClustersRequest, topology.Clusters)
"""Groups the hosts by distance."""
CLOSEST = _topology.verb("closest", Who.ANYONE, topology.ClosestRequest, topology.Closest)
"""Finds the hosts whose longest round trip to each other is shortest."""
HEATMAP = _topology.verb("heatmap", Who.ANYONE, topology.HeatmapRequest, topology.Heatmap)
"""Gives any part of the distances, in up to 64 by 64 cells."""

_dashboard = _Service("dashboard")

OVERVIEW = _dashboard.verb("overview", Who.ANYONE, overview.AskOverview, overview.Overview)
"""Gives the cluster's counts, leaders, alerts and recent history."""
ALERTS = _dashboard.verb("alerts", Who.ANYONE, overview.ListAlerts, overview.Alerts)
"""Lists the active and the recently cleared alerts."""
LINK = _dashboard.verb("link", Who.ANYONE, overview.AskLink, overview.LoginLink)
"""Gives a one-time link that logs the caller in to the dashboard."""

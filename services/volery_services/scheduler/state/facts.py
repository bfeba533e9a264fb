"""The facts that the log stores. Each records a decision, so replaying it needs no policy.

Stored logs outlive releases: never change a `type` or the stored name of a field, and give a new
field a default. Add a new fact to a union at the end, and mypy lists the matches that lack it.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from volery.messages.committee import Confirmer
from volery.messages.directory import Limits, Team
from volery.messages.profile import StoredProfile
from volery.messages.protocol import (
    Condition,
    RankEnd,
    RankProgress,
    RankReady,
    RankStart,
    Rendezvous,
    Storing,
)
from volery.messages.status import JobEnd, JobState
from volery.messages.stored_job import StoredJob
from volery.messages.timing import Grace, Timing
from volery.wire import Message
from volery_services.scheduler.state.attempt import FailureCause, RetryState
from volery_services.scheduler.state.belongings import Schedule, Secret
from volery_services.scheduler.state.committees import StoredCommittee
from volery_services.scheduler.state.directory import DirectoryEntry, TeamReservation
from volery_services.scheduler.state.nodes import Hold, HoldCause, Liveness
from volery_services.scheduler.state.tasks import Ending, Origin


class Elected(Message):
    """A new leader has taken over. Once this is stored, writes by earlier leaders are refused."""

    type: Literal["elected"] = "elected"
    lineage: str
    usage_half_life_s: float
    first_admin: str | None = None


class Restored(Message):
    """The log has lost its latest batches, by a restore or damage, while the nodes ran on."""

    type: Literal["restored"] = "restored"
    lineage: str
    last_job: int
    last_user_number: int = 0
    last_epoch: int
    unaccounted: dict[str, float]


class Enrolled(Message):
    """A user or a node was added, changed or revoked."""

    type: Literal["enrolled"] = "enrolled"
    entry: DirectoryEntry


class DefaultsSet(Message):
    type: Literal["defaults_set"] = "defaults_set"
    limits: Limits


class TeamSet(Message):
    """The team is added or changed, or removed if it is None."""

    type: Literal["team_set"] = "team_set"
    name: str
    team: Team | None


class NodesReserved(Message):
    """An admin has reserved these nodes for a team, or ended that if `reservation` is None."""

    type: Literal["nodes_reserved"] = "nodes_reserved"
    nodes: list[str]
    reservation: TeamReservation | None


class CommitteeChosen(Message):
    type: Literal["committee_chosen"] = "committee_chosen"
    committee: StoredCommittee


class FeedsTrimmed(Message):
    type: Literal["feeds_trimmed"] = "feeds_trimmed"
    changes: dict[str, int]
    """For each feed, the number of the last row to drop. `audit` is alike."""
    audit: dict[str, int]


class JobsChanged(Message):
    """These jobs entered these states, for these reasons and with these exit codes."""

    type: Literal["jobs_changed"] = "jobs_changed"
    changes: list[tuple[int, JobState, str, int | None]]


class UserFact(Message):
    user: str


class Dequeued(UserFact):
    """Each job of this batch from the intake has been submitted or refused."""

    type: Literal["dequeued"] = "dequeued"
    writer: str
    number: int


class JobRefused(UserFact):
    """A job that was enqueued, or due by a schedule, was not submitted."""

    type: Literal["refused"] = "refused"
    name: str
    key: str | None
    tags: dict[str, str]
    error: str
    reason: str
    seq: int | None = None


class Audited(UserFact):
    """The user changed something. A submit needs no such fact."""

    type: Literal["audited"] = "audited"
    action: str
    target: str
    details: str = ""


class SecretSet(UserFact):
    """The user's secret has this value, or is removed if that is None."""

    type: Literal["secret_set"] = "secret_set"
    name: str
    secret: Secret | None


class ScheduleSet(UserFact):
    """The user's schedule is added or replaced, or removed if it is None."""

    type: Literal["schedule_set"] = "schedule_set"
    name: str
    schedule: Schedule | None


class ScheduleAdvanced(UserFact):
    """The schedule has had a tick, or was paused or resumed."""

    type: Literal["schedule_advanced"] = "schedule_advanced"
    name: str
    next_at: float | None
    last_job: int | None
    last_tick: str


class ChangesCleared(UserFact):
    """The name now belongs to a new user, who must not read the earlier one's feed."""

    type: Literal["changes_cleared"] = "changes_cleared"


class JobFact(Message):
    job: int


class JobSubmitted(JobFact):
    type: Literal["submitted"] = "submitted"
    token: str
    user: str
    spec: StoredJob


class ParentEnded(JobFact):
    """One of the job's dependencies is met."""

    type: Literal["parent_ended"] = "parent_ended"
    parent: int


class Began(JobFact):
    """The time that the job's `begin` names has come."""

    type: Literal["began"] = "began"


class InputsDropped(JobFact):
    type: Literal["inputs_dropped"] = "inputs_dropped"


class Abandoned(JobFact):
    """None of the job's tasks will be placed again."""

    type: Literal["abandoned"] = "abandoned"
    ending: Ending


class GatesUpdated(JobFact):
    """Recheck this blocked task, or all if None, against the same tasks of the job's parents."""

    type: Literal["gates_updated"] = "gates_updated"
    task: int | None = None


class TasksCancelled(JobFact):
    """These tasks are cancelled. Those that are running get the ending once they have stopped."""

    type: Literal["tasks_cancelled"] = "tasks_cancelled"
    tasks: str
    ending: Ending


class LossExplained(JobFact):
    """A lost node has come back, and says that the task's last finished attempt ran out of memory.

    The outcome replaces that attempt's. Without a retry state, the waiting task has ended.
    """

    type: Literal["loss_explained"] = "loss_explained"
    task: int
    outcome: Ending
    retry: RetryState | None = None


class Reopened(JobFact):
    """The job is retried: tasks that failed or were cancelled for these origins run again."""

    type: Literal["reopened"] = "reopened"
    origins: list[Origin]
    key: str | None = None
    previous_end: JobEnd | None = None


class Scaled(JobFact):
    type: Literal["scaled"] = "scaled"
    replicas: int


class HoldSet(JobFact):
    """This user holds the job back, or it is released if `by` is None."""

    type: Literal["hold_set"] = "hold_set"
    by: str | None


class Updated(JobFact):
    """The job has a new spec. With a `failure`, a service goes back to that of before an update."""

    type: Literal["updated"] = "updated"
    spec: StoredJob
    key: str | None = None
    failure: str = ""


class ImagePinned(JobFact):
    """All tasks of the job that name this image run the one with this digest."""

    type: Literal["image_pinned"] = "image_pinned"
    image: str
    digest: str


class RolledOut(JobFact):
    """All of a service's replicas run its update, and are healthy."""

    type: Literal["rolled_out"] = "rolled_out"


class Prefetched(JobFact):
    """Tasks join the node's prefetch queue. Each takes over the slot of a task that ends there."""

    type: Literal["sent_ahead"] = "sent_ahead"
    node: str
    tokens: dict[int, str]
    """The token of each task's new attempt."""
    grace: Grace


class JobForgotten(JobFact):
    type: Literal["job_forgotten"] = "job_forgotten"


class TaskFact(JobFact):
    """The base of the facts about a task's current attempt."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    task: int


class Placed(TaskFact):
    type: Literal["placed"] = "placed"
    token: str
    nodes: list[str]
    """The node of each rank, in rank order."""
    grace: Grace
    diameter_us: float | None = None
    measured_at: float | None = None


class TaskReturned(TaskFact):
    """The node returned a prefetched task without starting it, so it counts as no attempt."""

    type: Literal["given_back"] = "given_back"
    node: str


class RankPrepared(TaskFact):
    type: Literal["rank_prepared"] = "rank_prepared"
    rank: int
    ready: RankReady


class RendezvousSet(TaskFact):
    type: Literal["mustered"] = "mustered"
    rendezvous: Rendezvous = Field(alias="muster")


class CheckpointCommitted(TaskFact):
    type: Literal["checkpoint_committed"] = "checkpoint_committed"
    rank: int
    number: int
    ref: str
    has_results: bool = False


class RankStarted(TaskFact):
    type: Literal["rank_started"] = "rank_started"
    rank: int
    start: RankStart


class HealthChanged(TaskFact):
    type: Literal["health_changed"] = "health_changed"
    rank: int
    healthy: bool


class RankProgressed(TaskFact):
    type: Literal["rank_progressed"] = "rank_progressed"
    rank: int
    progress: RankProgress | None


class Stopping(TaskFact):
    type: Literal["stopping"] = "stopping"
    cause: FailureCause = Field(alias="blame")


class RankExited(TaskFact):
    """The rank has exited and freed its resources, but is still storing its files. May repeat."""

    type: Literal["rank_exited"] = "rank_exited"
    rank: int
    storing: Storing


class RankEnded(TaskFact):
    type: Literal["rank_ended"] = "rank_ended"
    rank: int
    end: RankEnd


class AttemptEnded(TaskFact):
    """All ranks have ended. With a retry state the task is requeued; without one it has ended."""

    type: Literal["attempt_over"] = "attempt_over"
    outcome: Ending
    retry: RetryState | None = Field(default=None, alias="setback")


class NodeFact(Message):
    node: str


class NodeJoined(NodeFact):
    type: Literal["node_joined"] = "node_joined"
    identity: str
    epoch: int
    profile: StoredProfile
    timing: Timing
    confirmer: Confirmer | None = None


class LivenessChanged(NodeFact):
    type: Literal["node_judged"] = "node_judged"
    liveness: Liveness


class NodeReported(NodeFact):
    type: Literal["node_reported"] = "node_reported"
    condition: Condition


class NodeHeld(NodeFact):
    """The node is taken out of service, or resumed if `hold` is None."""

    type: Literal["node_held"] = "node_held"
    hold: Hold | None
    cause: HoldCause | None = None


class NodeSuspected(NodeFact):
    """A task that failed on this node has completed since. Enough of these quarantine the node."""

    type: Literal["node_struck"] = "node_struck"


class NodeAccounted(NodeFact):
    """After a restore, the node is known to run nothing that the log has not seen."""

    type: Literal["node_accounted"] = "node_accounted"


class NodeForgotten(NodeFact):
    type: Literal["node_forgotten"] = "node_forgotten"


AnyJobFact = (
    ParentEnded
    | Abandoned
    | GatesUpdated
    | TasksCancelled
    | LossExplained
    | Reopened
    | Scaled
    | JobForgotten
    | Began
    | InputsDropped
    | HoldSet
    | Updated
    | RolledOut
    | ImagePinned
)
AnyRankFact = RankPrepared | RankStarted | HealthChanged | RankProgressed | RankExited | RankEnded
AnyAttemptFact = (
    AnyRankFact | TaskReturned | RendezvousSet | CheckpointCommitted | Stopping | AttemptEnded
)
AnyNodeFact = LivenessChanged | NodeReported | NodeHeld | NodeSuspected | NodeAccounted
AnyDirectoryFact = Enrolled | DefaultsSet | TeamSet | NodesReserved
AnyClusterFact = AnyDirectoryFact | Elected | Restored | CommitteeChosen | FeedsTrimmed
AnyUserFact = (
    Dequeued | JobRefused | Audited | SecretSet | ScheduleSet | ScheduleAdvanced | ChangesCleared
)
AnyFactOfAJob = JobSubmitted | Prefetched | Placed | AnyJobFact | AnyAttemptFact
Fact = Annotated[
    AnyFactOfAJob
    | AnyNodeFact
    | AnyClusterFact
    | AnyUserFact
    | JobsChanged
    | NodeJoined
    | NodeForgotten,
    Field(discriminator="type"),
]


class Batch(Message):
    """Facts that are stored together or not at all."""

    position: int
    at: float
    facts: list[Fact]

"""What the log is made of. A fact records a decision, so that replaying it needs no policy.

Stored logs outlive releases: never rename a fact or a field, and give a new field a default.
"""

from typing import Annotated, Literal

from pydantic import Field

from volery.messages.directory import Limits
from volery.messages.profile import StoredProfile
from volery.messages.protocol import Condition, RankEnd, RankReady, RankStart, Rendezvous, Storing
from volery.messages.stored_job import StoredJob
from volery.messages.timing import Grace, Timing
from volery.wire import Message
from volery_services.scheduler.state.directory import Entry
from volery_services.scheduler.state.jobs import Blame, Setback
from volery_services.scheduler.state.nodes import Hold, Liveness
from volery_services.scheduler.state.tasks import Ending, Origin


class Elected(Message):
    """A leader's first fact. Storing it fences off every earlier leader."""

    type: Literal["elected"] = "elected"
    lineage: str
    usage_half_life_s: float
    first_admin: str | None = None


class Restored(Message):
    """The log has been set back, by a restore or by damage, and the world has not."""

    type: Literal["restored"] = "restored"
    lineage: str
    last_job: int
    last_user_number: int = 0
    last_epoch: int
    unaccounted: dict[str, float]


class Enrolled(Message):
    """A user or a node was added, changed or revoked."""

    type: Literal["enrolled"] = "enrolled"
    entry: Entry


class DefaultsSet(Message):
    type: Literal["defaults_set"] = "defaults_set"
    limits: Limits


DirectoryFact = Enrolled | DefaultsSet


class JobFact(Message):
    job: int


class Submitted(JobFact):
    type: Literal["submitted"] = "submitted"
    token: str
    user: str
    spec: StoredJob


class ParentEnded(JobFact):
    """One of the job's dependencies is met."""

    type: Literal["parent_ended"] = "parent_ended"
    parent: int


class Abandoned(JobFact):
    """None of the job's tasks will be placed again."""

    type: Literal["abandoned"] = "abandoned"
    ending: Ending


class GatesUpdated(JobFact):
    """This blocked task, or each of them, takes note of its namesakes in the job's parents."""

    type: Literal["gates_updated"] = "gates_updated"
    task: int | None = None


class TasksCancelled(JobFact):
    """Those that run get the ending once they are over."""

    type: Literal["tasks_cancelled"] = "tasks_cancelled"
    tasks: str
    ending: Ending


class Reopened(JobFact):
    """The job's unsuccessful endings of these origins are taken back."""

    type: Literal["reopened"] = "reopened"
    origins: list[Origin]
    key: str | None = None


class Scaled(JobFact):
    type: Literal["scaled"] = "scaled"
    replicas: int


class SentAhead(JobFact):
    """Tasks join the node's line. Each end of a seated one there seats the first in that line."""

    type: Literal["sent_ahead"] = "sent_ahead"
    node: str
    tokens: dict[int, str]
    """By task."""
    grace: Grace


class JobForgotten(JobFact):
    type: Literal["job_forgotten"] = "job_forgotten"


class TaskFact(JobFact):
    """About the task's present attempt."""

    task: int


class Placed(TaskFact):
    type: Literal["placed"] = "placed"
    token: str
    nodes: list[str]
    """One for each rank."""
    grace: Grace
    diameter_us: float | None = None
    measured_at: float | None = None


class GivenBack(TaskFact):
    """It was sent ahead and never began, so it counts as no attempt."""

    type: Literal["given_back"] = "given_back"
    node: str


class RankPrepared(TaskFact):
    type: Literal["rank_prepared"] = "rank_prepared"
    rank: int
    ready: RankReady


class Mustered(TaskFact):
    type: Literal["mustered"] = "mustered"
    muster: Rendezvous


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


class Stopping(TaskFact):
    type: Literal["stopping"] = "stopping"
    blame: Blame


class RankExited(TaskFact):
    """The rank's resources are free, and its files are still to be stored. It may be repeated."""

    type: Literal["rank_exited"] = "rank_exited"
    rank: int
    storing: Storing


class RankEnded(TaskFact):
    type: Literal["rank_ended"] = "rank_ended"
    rank: int
    end: RankEnd


class AttemptOver(TaskFact):
    """With a setback the task waits again. Otherwise the outcome is the task's ending."""

    type: Literal["attempt_over"] = "attempt_over"
    outcome: Ending
    setback: Setback | None = None


class NodeFact(Message):
    node: str


class NodeJoined(NodeFact):
    type: Literal["node_joined"] = "node_joined"
    identity: str
    epoch: int
    profile: StoredProfile
    timing: Timing


class NodeJudged(NodeFact):
    type: Literal["node_judged"] = "node_judged"
    liveness: Liveness


class NodeReported(NodeFact):
    type: Literal["node_reported"] = "node_reported"
    condition: Condition


class NodeHeld(NodeFact):
    """A hold of None resumes the node."""

    type: Literal["node_held"] = "node_held"
    hold: Hold | None


class NodeStruck(NodeFact):
    type: Literal["node_struck"] = "node_struck"


class NodeAccounted(NodeFact):
    """After a restore, the node is known to run nothing that the log has not seen."""

    type: Literal["node_accounted"] = "node_accounted"


class NodeForgotten(NodeFact):
    type: Literal["node_forgotten"] = "node_forgotten"


Fact = Annotated[
    Elected
    | Restored
    | Enrolled
    | DefaultsSet
    | Submitted
    | ParentEnded
    | Abandoned
    | GatesUpdated
    | TasksCancelled
    | Reopened
    | Scaled
    | JobForgotten
    | SentAhead
    | Placed
    | GivenBack
    | RankPrepared
    | Mustered
    | CheckpointCommitted
    | RankStarted
    | HealthChanged
    | Stopping
    | RankExited
    | RankEnded
    | AttemptOver
    | NodeJoined
    | NodeJudged
    | NodeReported
    | NodeHeld
    | NodeStruck
    | NodeAccounted
    | NodeForgotten,
    Field(discriminator="type"),
]


class Batch(Message):
    """Facts that are stored together or not at all."""

    position: int
    at: float
    facts: list[Fact]

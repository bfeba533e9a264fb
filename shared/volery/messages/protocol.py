"""The messages between agents and services.

Any of them may be dropped, delayed, repeated or reordered. So each describes a state instead of
giving an order, and names the epoch that it belongs to. `sent_at` is on the agent's clock, and the
services only echo it.
"""

from enum import StrEnum
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from volery.limits import OUTPUT_CHUNK_BYTES
from volery.messages.committee import Committee, Confirmer, Quiet, Stamp
from volery.messages.profile import Profile
from volery.messages.spec import Digest, Name
from volery.messages.status import JobEnd, StreamName
from volery.messages.stored_job import StoredJob
from volery.messages.timing import Grace, Timing
from volery.wire import Base64Bytes, Message

DETAIL_CHARACTERS = 500
ENTRY_CHARACTERS = 200
CACHED_DIGESTS = 32
NOTES = 4
CASUALTIES = 256

Count = Annotated[int, Field(ge=0, lt=1 << 48)]
Seconds = Annotated[float, Field(ge=0, le=1e15)]
Detail = Annotated[str, Field(max_length=DETAIL_CHARACTERS)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Status = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]


def rank_key(token: str, rank: int) -> str:
    """Return the id of one rank of one attempt, which is unique in the cluster and never reused."""
    return f"{token}.{rank}"


class OneWay(Message):
    """A message that gets no reply. `kind` is the last token of its subject."""

    kind: ClassVar[str]


# From an agent.


class Casualty(Message):
    """A rank that died with the node's last agent, when their container ran out of memory."""

    job: Count
    task: Count
    token: Token
    detail: Detail
    is_culprit: bool

    @property
    def end(self) -> "RankEnd":
        cause = Cause.OUT_OF_MEMORY if self.is_culprit else Cause.EVICTED
        return RankEnd(cause=cause, detail=self.detail, exit_code=137, signal=9)


class Join(OneWay):
    """Asks for a new epoch. An agent sends it when it starts, and after a lease has lapsed."""

    kind = "join"
    identity: Token
    """A random id that survives restarts, and tells apart two agents with the same name."""
    run: Token
    """A random id of this agent process, so that it ignores replies meant for another."""
    last_epoch: Count
    sent_at: float
    profile: Profile
    confirmer: Confirmer | None = None
    """An agent of release 0.1.0 has none, so it neither serves on a committee nor is given one."""
    casualties: Annotated[tuple[Casualty, ...], Field(max_length=CASUALTIES)] = ()
    """Sent until the first welcome, since the scheduler may have given these ranks up as lost."""


class Heartbeat(OneWay):
    kind = "heartbeat"
    epoch: Count
    sent_at: float
    quiet: Quiet | None = None


class Checkup(Message):
    """The scheduler's reply to an empty `checkup` request, which `volery doctor` sends."""

    kind: ClassVar[str] = "checkup"
    now: float
    limited_by: str | None
    """As in the node's profile, or None if its agent is not sending heartbeats."""


class Cause(StrEnum):
    """Why a rank ended."""

    EXIT = "exit"
    """The program ended by itself."""
    UNSTARTABLE = "unstartable"
    """The program could not start through the job's own fault, such as a missing file."""
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    UNHEALTHY = "unhealthy"
    STOPPED = "stopped"
    """The scheduler told the agent to stop it."""
    EVICTED = "evicted"
    """The agent stopped it because the agent is shutting down, or `detail` gives the reason."""
    RETURNED = "returned"
    """The node gave the rank back without starting it."""
    BAD_CHECKPOINT = "bad_checkpoint"
    """The checkpoint that it was to start from is gone or damaged."""
    BAD_IMAGE = "bad_image"
    """Its image is missing, closed to its user, or cannot run here. A retry would not help."""
    UNSTORED = "unstored"
    """It ended, but its results or its output file could not be kept."""
    INPUT_LOST = "input_lost"
    """It tried to read standard input that the client was no longer there to send."""
    NODE_FAULT = "node_fault"
    """The node is alive but could not run it, as when its disk is too small for the inputs."""
    LOST = "lost"


class RankEnd(Message):
    """How a rank ended. It is sent once all its processes are gone and its files are stored."""

    cause: Cause
    detail: Detail = ""
    exit_code: Status | None = None
    """As a shell reports it: after a signal, 128 plus the signal's number."""
    signal: Status | None = None
    was_paused: bool = False
    paused_s: Seconds = 0
    output_bytes: Count = 0
    cpu_s: Seconds = 0
    peak_memory_bytes: Count = 0
    has_results: bool = False
    entry: Annotated[str, Field(max_length=ENTRY_CHARACTERS)] | None = None
    """The start of a failed task's line, if the job's list of lines is in the store."""
    input_bytes: Count = 0
    """How many bytes of standard input the rank read."""
    notes: Annotated[tuple[Detail, ...], Field(max_length=NOTES)] = ()
    """What the user should know even after a success, such as that a process was killed."""


class Storing(Message):
    """The rank's processes are gone, so its resources are free. Its files are not stored yet."""

    end: RankEnd
    """The rank's end as it is known so far."""
    why: Detail
    is_held_up: bool = False
    """True if the store is full or unreachable. False if the upload is only slow."""


class RankReady(Message):
    """A rank of a gang has its inputs, and waits at the rendezvous for the others."""

    port: Port
    """The port on which the rank will listen for its peers."""
    master_port: Port
    """A second free port, for launchers such as torchrun. Only rank 0's is used."""


class RankStart(Message):
    in_scratch: bool = False
    port: Port | None = None


class RankProgress(Message):
    """What delays a rank, for its job's status."""

    activity: Detail = ""
    """What the node is doing for the rank, such as "fetching its files: 1.2M of 20M".

    The scheduler reads only the prefixes in `activities`.
    """
    paused_s: Seconds = 0


class RankReport(Message):
    """The stages that one rank has reached."""

    key: str
    ready: RankReady | None = None
    start: RankStart | None = None
    healthy: bool = False
    progress: RankProgress | None = None
    storing: Storing | None = None
    end: RankEnd | None = None
    took_s: Seconds = 0
    """With `end`: how long the rank occupied its slot, or 0 if that is unknown."""


class Condition(Message):
    """The node's health and activity, as its agent sees them."""

    problem: Detail | None = None
    overloaded: bool = False
    leaving: bool = False
    retiring: bool = False
    """The agent drains before it exits, as one that is scaled away does."""
    clearing: bool = False
    """Ranks that the scheduler no longer wants on the node are still running."""
    cached: Annotated[tuple[Digest, ...], Field(max_length=CACHED_DIGESTS)] = ()
    """The digests of the most recent sent files and images' aliases in the node's cache, sorted."""
    committee: Token | None = None
    """The id of the node's committee, once no lease rests on the word of an earlier one."""


class StatusReport(OneWay):
    """Every change on the node that the scheduler has not yet confirmed."""

    kind = "report"
    epoch: Count
    number: Count
    version: Count
    """The version of `Wanted` that the agent has applied."""
    ranks: list[RankReport] = Field(default_factory=list)
    condition: Condition | None = None
    needs_all: bool = False
    """The agent missed a change or a job descriptor, and asks for the full state again."""
    has_features: bool = False
    """Its profile lists features. A scheduler of release 0.1.0 stores it without, and no pool."""


class Commit(Message):
    """Tells the scheduler that a rank's checkpoint is stored. The reply comes once logged."""

    kind: ClassVar[str] = "commit"
    token: Token
    rank: Count
    number: Annotated[Count, Field(ge=1)]
    """Counts the rank's commits in this attempt. Equal numbers form one checkpoint."""
    ref: Annotated[str, Field(min_length=1, max_length=DETAIL_CHARACTERS)]
    """Tells a node how to find the checkpoint and verify it."""
    has_results: bool = False
    """The checkpoint includes results, which an agent of release 0.1.0 would not restore."""


class Committed(Message):
    whole: int
    """The number of the attempt's latest complete checkpoint, or 0 if there is none."""
    kept: list[str]
    """This rank's checkpoint refs that may still be restored. The others can be deleted."""


class OutputChunk(Message):
    """A piece of a rank's output. An agent sends it to the store, which keeps it unchanged."""

    format: int = 1
    token: Token
    rank: Count
    stream: StreamName
    offset: Count
    data: Annotated[Base64Bytes, Field(max_length=OUTPUT_CHUNK_BYTES)]
    user: Name | None = None
    permit: Token | None = None
    """Proves that the node may write this output. It and `user` come from the assignment."""
    attached: bool = False
    """`volery run` needs all the output. If it lags far behind, the reply is `rate_limited`."""


# To an agent.


class Assignment(Message):
    """One rank that should run on the node. `token` identifies its attempt."""

    job_token: str
    task: int
    attempt: int
    token: str
    rank: int
    grace: Grace
    started: bool = False
    """The log has recorded its start, so an agent that does not know the rank has lost it."""
    stop: bool = False
    ahead: bool = False
    """The task is prefetched: it has no resources yet, and waits for a slot of its job."""
    storing: bool = False
    """The log has recorded its exit, so it holds no resources while its files are stored."""
    abandoned: bool = False
    """It was cancelled or its gang failed, so its results must not wait for store space."""
    user: str | None = None
    checkpoint: str | None = None
    """The ref of the checkpoint to start from."""
    inherits: bool = False
    """A parent job has results that the rank must fetch."""
    departed: int | None = None
    """The first rank of the attempt to have ended, if any has."""
    permit: str | None = Field(default=None, repr=False)
    """Proves to the store that this node may write the rank's output."""
    revision: int = 0
    """The revision of the job that the attempt runs."""
    time_s: float | None = None
    """If an update has changed the job's time limit: the new one, or 0 for none."""

    @property
    def key(self) -> str:
        return rank_key(self.token, self.rank)


class JobDescriptor(OneWay):
    """A job's spec, sent to a node once for all the job's tasks."""

    kind = "brief"
    id: int
    token: str
    user: str
    spec: StoredJob
    account: str | None = None
    """The user's Unix account, if the directory names one: a name, `UID` or `UID:GID`."""
    user_number: int = 0
    """0 for the first admin, 1 for users who are not in the directory, else unique to each."""
    personal: bool = False
    """The job is the first admin's, and no user or node was ever added."""
    parents: list[JobEnd] = Field(default_factory=list)
    revision: int = 0


class Peer(NamedTuple):
    node: str
    host: str
    address: str
    port: int


class HostPair(NamedTuple):
    """Two hosts, and the round trip between them if it is known."""

    a: str
    b: str
    rtt_us: float | None


class Rendezvous(OneWay):
    """Tells the ranks of a gang that all are ready and may start, and where the others are."""

    kind = "muster"
    token: str
    peers: list[Peer]
    """Each rank's location, indexed by rank."""
    master_port: int
    secret: str = Field(repr=False)
    links: list[HostPair]
    """The minimum spanning tree of the hosts, by round-trip time."""


class Gang(Message):
    """What an agent tells a rank about its attempt."""

    rank: int
    peers: list[Peer]
    secret: str = Field(repr=False)
    links: list[HostPair]
    grace_s: float
    """The longest that the cluster will wait for a silent peer."""
    departed: int | None = None
    """The first rank to have ended, if any has."""


class Wanted(OneWay):
    """The node's desired state: the changes since version `base`, or all if that is None."""

    kind = "wanted"
    epoch: int
    version: int
    base: int | None
    assignments: list[Assignment] = Field(default_factory=list)
    removed: list[str] = Field(default_factory=list)
    heard: int = 0
    """The number of the last status report whose changes are in the log."""
    committee: Committee | None = None
    """It is sent with the whole state, and when it changes."""


class Welcome(OneWay):
    """Accepts a `Join` and gives the new epoch. Leases count from the join's `sent_at`."""

    kind = "welcome"
    run: str
    sent_at: float
    timing: Timing
    wanted: Wanted


class Refusal(OneWay):
    """Refuses a `Join`."""

    kind = "refusal"
    run: str
    reason: str
    name_in_use: bool
    """The name or the host belongs to another agent. If false, the refusal is temporary."""


class HeartbeatAck(OneWay):
    """The detector's reply to a heartbeat, which renews the node's leases."""

    kind = "pulse"
    epoch: int
    sent_at: float
    stamp: Stamp | None = None
    """Only a member of a committee gets this, to date its `Quiet` with."""


class Rejoin(OneWay):
    """Tells an agent that `epoch` is stale, so that it must join again."""

    kind = "rejoin"
    epoch: int


ToAgent = JobDescriptor | Rendezvous | Wanted | Welcome | Refusal | HeartbeatAck | Rejoin

"""What agents and services say to each other.

Any of these may be dropped, delayed, repeated or reordered. So each states what is so, rather
than what to do, and names the epoch that it belongs to. `sent_at` is the agent's own clock, which
others only echo.
"""

from enum import StrEnum
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from volery.limits import OUTPUT_CHUNK_BYTES
from volery.messages.profile import Profile
from volery.messages.spec import Digest, Name
from volery.messages.status import StreamName
from volery.messages.stored_job import StoredJob
from volery.messages.timing import Grace, Timing
from volery.wire import Base64Bytes, Message

DETAIL_CHARACTERS = 500
ENTRY_CHARACTERS = 200
CACHED_DIGESTS = 32
NOTES = 4

Count = Annotated[int, Field(ge=0, lt=1 << 48)]
Detail = Annotated[str, Field(max_length=DETAIL_CHARACTERS)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Status = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]


def rank_key(token: str, rank: int) -> str:
    """Names one rank of one attempt, in the whole cluster and for good."""
    return f"{token}.{rank}"


class OneWay(Message):
    """A one-way message. `kind` is the last token of its subject."""

    kind: ClassVar[str]


# From an agent.


class Join(OneWay):
    """Asks for a new epoch: at the start, and whenever a lease has lapsed."""

    kind = "join"
    identity: Token
    """Kept in the agent's folder, so it survives a restart and tells two agents apart."""
    run: Token
    """New for each process, so that none takes an answer meant for another."""
    last_epoch: Count
    sent_at: float
    profile: Profile


class Heartbeat(OneWay):
    kind = "heartbeat"
    epoch: Count
    sent_at: float


class Checkup(Message):
    """The scheduler's answer to an empty request of this kind, for `volery doctor`."""

    kind: ClassVar[str] = "checkup"
    now: float
    limited_by: str | None
    """As in the node's profile, while its agent is heard."""


class Cause(StrEnum):
    EXIT = "exit"
    """The program ended by itself."""
    UNSTARTABLE = "unstartable"
    """The job's own fault, such as a missing program."""
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    UNHEALTHY = "unhealthy"
    STOPPED = "stopped"
    """On the scheduler's word."""
    EVICTED = "evicted"
    """Stopped because the agent is leaving."""
    RETURNED = "returned"
    """The node gave it back without starting it."""
    BAD_CHECKPOINT = "bad_checkpoint"
    """The checkpoint that it was to start from is gone or damaged."""
    UNSTORED = "unstored"
    """It ended, but its results or its output file could not be kept."""
    INPUT_LOST = "input_lost"
    """It read standard input past the point at which the client had gone."""
    LOST = "lost"


class RankEnd(Message):
    """Every process of the rank is gone, and its output and results are stored."""

    cause: Cause
    detail: Detail = ""
    exit_code: Status | None = None
    """As a shell gives it: 128 plus the signal's number after a signal."""
    signal: Status | None = None
    was_paused: bool = False
    output_bytes: Count = 0
    cpu_s: Annotated[float, Field(ge=0, le=1e15)] = 0
    peak_memory_bytes: Count = 0
    has_results: bool = False
    entry: Annotated[str, Field(max_length=ENTRY_CHARACTERS)] | None = None
    """The start of a failed task's line, if the job's lines are in the store."""
    input_bytes: Count = 0
    """How much of its standard input it read."""
    notes: Annotated[tuple[Detail, ...], Field(max_length=NOTES)] = ()
    """What its user must know even if it succeeded, such as that a process was killed."""


class Storing(Message):
    """The rank's processes are gone, so its resources are free. Its files are not stored yet."""

    end: RankEnd
    """As it stands so far."""
    why: Detail
    is_held_up: bool = False
    """True if the store is full or away. Otherwise the files are only large."""


class RankReady(Message):
    """A rank of a gang has all that it needs, and waits for the others."""

    port: Port
    """Where it will listen for its peers."""
    master_port: Port
    """Free for a launcher's own use. Rank 0's counts."""


class RankStart(Message):
    in_scratch: bool = False
    port: Port | None = None


class RankReport(Message):
    key: str
    ready: RankReady | None = None
    start: RankStart | None = None
    healthy: bool = False
    storing: Storing | None = None
    end: RankEnd | None = None
    took_s: Annotated[float, Field(ge=0, le=1e15)] = 0
    """With an end: for how long it kept the node from its next task, if that is known."""


class Condition(Message):
    """How the node is, as its agent sees it."""

    problem: Detail | None = None
    overloaded: bool = False
    leaving: bool = False
    clearing: bool = False
    """Ranks that the scheduler no longer wants have yet to die."""
    cached: Annotated[tuple[Digest, ...], Field(max_length=CACHED_DIGESTS)] = ()
    """The sent files that it holds, sorted. If there are too many, those used last."""


class StatusReport(OneWay):
    """All the news that the scheduler has not yet confirmed. It acknowledges `version`."""

    kind = "report"
    epoch: Count
    number: Count
    version: Count
    ranks: list[RankReport] = Field(default_factory=list)
    condition: Condition | None = None
    needs_all: bool = False
    """A change or a brief was missed: send the whole set again."""


class Commit(Message):
    """A request: a rank's checkpoint is stored. Answered once that is in the log."""

    kind: ClassVar[str] = "commit"
    token: Token
    rank: Count
    number: Annotated[Count, Field(ge=1)]
    """Counts the rank's commits in this attempt. Those with the same number belong together."""
    ref: Annotated[str, Field(min_length=1, max_length=DETAIL_CHARACTERS)]
    """Tells a node how to find and check it."""
    has_results: bool = False
    """The rank's results are saved in it, which an agent of release 0.1.0 would not restore."""


class Committed(Message):
    whole: int
    """The number of the attempt's latest checkpoint that counts, or 0."""
    kept: list[str]
    """Of this task, the refs for this rank that may yet be restored. All others can go."""


class OutputChunk(Message):
    """Sent to the store as a request, and kept there as it is."""

    format: int = 1
    token: Token
    rank: Count
    stream: StreamName
    offset: Count
    data: Annotated[Base64Bytes, Field(max_length=OUTPUT_CHUNK_BYTES)]
    user: Name | None = None
    permit: Token | None = None
    """This and `user` are from the assignment."""
    attached: bool = False
    """`volery run` must get all of it. While that is far behind, the answer is `rate_limited`."""


# To an agent.


class Assignment(Message):
    job_token: str
    task: int
    attempt: int
    token: str
    rank: int
    grace: Grace
    started: bool = False
    """The log has seen it start, so an agent that does not know it has lost it."""
    stop: bool = False
    ahead: bool = False
    """It has no room of its own, and may only take the place of an ended task of its job."""
    storing: bool = False
    """The log has seen it exit, so it has no room any more."""
    abandoned: bool = False
    """It was cancelled or its gang has failed, so its results are not to wait for room."""
    user: str | None = None
    checkpoint: str | None = None
    """The ref of the checkpoint to start from."""
    inherits: bool = False
    """A parent of the job has left results."""
    departed: int | None = None
    """The first of the attempt's ranks to have ended."""
    permit: str | None = Field(default=None, repr=False)
    """Shows the store that this node may write the rank's output."""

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
    """0 for the first admin, 1 for users whom the directory lacks, then one for each name."""
    personal: bool = False
    """The job is the first admin's, and no user or node was ever added."""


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
    """Every rank of the attempt is ready, so they may all start."""

    kind = "muster"
    token: str
    peers: list[Peer]
    """By rank."""
    master_port: int
    secret: str = Field(repr=False)
    links: list[HostPair]
    """The tree of shortest round trips that joins the hosts."""


class Gang(Message):
    """What an agent tells a rank about its attempt."""

    rank: int
    peers: list[Peer]
    secret: str = Field(repr=False)
    links: list[HostPair]
    grace_s: float
    """The longest that the cluster will wait for a silent peer."""
    departed: int | None = None
    """The first rank to have ended so far."""


class Wanted(OneWay):
    """What should run on a node: changes since version `base`, or all of it if that is None."""

    kind = "wanted"
    epoch: int
    version: int
    base: int | None
    assignments: list[Assignment] = Field(default_factory=list)
    removed: list[str] = Field(default_factory=list)
    heard: int = 0
    """The number of the last report whose news is in the log."""


class Welcome(OneWay):
    """A new epoch is in the log. Its leases count from the `sent_at` of the join."""

    kind = "welcome"
    run: str
    sent_at: float
    timing: Timing
    wanted: Wanted


class Refusal(OneWay):
    kind = "refusal"
    run: str
    reason: str
    name_in_use: bool
    """The name or the host is not this agent's to take. Otherwise the refusal passes in time."""


class HeartbeatAck(OneWay):
    """The answer to a heartbeat."""

    kind = "pulse"
    epoch: int
    sent_at: float


class Rejoin(OneWay):
    """The epoch that the agent named is not the node's present one."""

    kind = "rejoin"
    epoch: int


ToAgent = JobDescriptor | Rendezvous | Wanted | Welcome | Refusal | HeartbeatAck | Rejoin


# Between services.


class WatchedNodes(OneWay):
    """The nodes that the detector must watch, with their epochs: all of them, or additions."""

    kind = "roster"
    timing: Timing
    epochs: dict[str, int]
    whole: bool
    last_epoch: int = 0
    """The latest that the log has given to any node."""


class Silence(Message):
    """No heartbeat of this node was answered for `silent_s`, all of it within the epoch."""

    node: str
    epoch: int
    silent_s: float


class Verdicts(OneWay):
    """Every node that is late. One that is not listed is being heard."""

    kind = "verdicts"
    late: list[Silence]

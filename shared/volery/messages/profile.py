"""A node's profile: its resources, labels and isolation, as its agent reports them."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from volery.limits import CPUS, LABELS
from volery.messages.spec import Counters, DataSets, Gpus, Identifier, Labels, Name
from volery.wire import Message

Amount = Annotated[int, Field(ge=0, le=1 << 60)]

DEFAULT_POOL = "default"
PROBLEM_CHARACTERS = 300
IMAGES_ARE_OFF = "the setting `images` is off"


class Sharing(StrEnum):
    """Whose jobs a node takes, and whether those of different users may run at the same time."""

    ISOLATED = "isolated"
    """Any users at once. Each job has its own account, temporary folders and list of processes."""
    SERIAL = "serial"
    """One user at a time. The agent removes their temporary files before the next one's turn."""
    TRUSTED = "trusted"
    """Any users at once, because the node's operator says that they trust each other."""
    ADMIN = "admin"
    """The first admin only."""


class StoredProfile(Message):
    """A profile as the log stores it. It has no limits, so an old log can always be read."""

    host: str
    address: str
    millicpus: int
    memory_bytes: int
    gpus: int = 0
    disk_bytes: int = 0
    bandwidth: int = 0
    """In bits per second."""
    resources: dict[str, int] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    data: tuple[str, ...] = ()
    pool: str = DEFAULT_POOL
    team: str | None = None
    """The team for which the agent reserves its node."""
    lend: bool = False
    """Whether other teams' preemptible jobs may borrow the node from `team`."""
    limited_by: str = "watched"
    """What enforces memory limits: `cgroup v2`, `cgroup v1`, or `watched` (by the agent)."""
    isolation: str = "none"
    """What isolates jobs from the agent and each other: `accounts`, `landlock` or `none`."""
    sharing: str = ""
    """One of `Sharing`. An agent of release 0.1.0 leaves it empty."""
    hides_credential: bool = False
    """Whether jobs are unable to read the agent's credential. It explains sharing `admin`."""
    features: tuple[str, ...] = ()
    """Values of `features.Feature`. An agent of release 0.1.0 lists none."""
    image_problem: str = ""
    """Why the node cannot run images, or else cannot pass GPUs into them."""


class Profile(StoredProfile):
    """A profile as an agent sends it when it joins, with limits on each field."""

    host: Name
    address: Name
    millicpus: Annotated[int, Field(gt=0, le=CPUS * 1000)]
    memory_bytes: Annotated[Amount, Field(gt=0)]
    gpus: Gpus = 0
    disk_bytes: Amount = 0
    bandwidth: Amount = 0
    resources: Counters = Field(default_factory=dict)
    labels: Labels = Field(default_factory=dict)
    data: DataSets = ()
    pool: Identifier = DEFAULT_POOL
    team: Identifier | None = None
    limited_by: Name = "watched"
    isolation: Name = "none"
    sharing: Annotated[str, Field(max_length=32)] = ""
    features: Annotated[tuple[Name, ...], Field(max_length=LABELS)] = ()
    image_problem: Annotated[str, Field(max_length=PROBLEM_CHARACTERS)] = ""

"""The agent's configuration, which the command line fills in from flags and settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from volery import limits
from volery.messages.profile import Profile
from volery_services.agent.isolation.cgroups import Cgroups
from volery_services.agent.isolation.tenancy import IsolationSettings
from volery_services.agent.node.gpus import Gpus
from volery_services.agent.node.interfaces import Interface


@dataclass(frozen=True)
class ImageSettings:
    programs: tuple[str, str, str] | None = None
    """The paths of skopeo, umoci and bubblewrap, or None if the node cannot run images."""
    insecure_registries: tuple[str, ...] = ()
    registry_wait_s: float = 60
    cdi_dirs: tuple[str, ...] = ()
    overlays_scratch: bool = False
    """Whether overlayfs can write to the file system of the scratch folders."""


@dataclass(frozen=True)
class AgentSettings:
    name: str
    folder: Path
    profile: Profile
    cache_bytes: int
    gpus: Gpus = field(default_factory=Gpus)
    interface: Interface | None = None
    """The network interface that has the profile's address."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that tell every task where the node's data sets are."""
    isolation: IsolationSettings = field(default_factory=IsolationSettings)
    images: ImageSettings = field(default_factory=ImageSettings)
    cgroups: Cgroups = field(default_factory=Cgroups)
    processes_per_cpu: int = 0
    probe_port: int = 0
    evict_on_exit: bool = False
    drain_on_exit_s: float = 0
    """How long running ranks may take to finish before a stopping agent evicts them."""
    drain_last_agent: bool = True
    """Whether to drain even if no other agent of this home stays."""
    output_cap: int = limits.OUTPUT_BYTES
    abandon_after_s: float = 60
    """How long a keeper with no agent keeps a paused rank before it kills it."""
    health_command: str | None = None
    health_interval_s: float = 5
    min_free_disk: int = 256 * limits.MIB
    overload_at: float = 2.0
    """The one-minute load average per CPU at which the node counts as overloaded."""

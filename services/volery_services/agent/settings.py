"""How an agent is set up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from volery import limits
from volery.messages.profile import Profile
from volery_services.agent.isolation.cgroups import Cgroups
from volery_services.agent.isolation.tenancy import Terms
from volery_services.agent.node.interfaces import Interface


@dataclass(frozen=True)
class AgentSettings:
    name: str
    folder: Path
    profile: Profile
    cache_bytes: int
    devices: Sequence[str] = ()
    """The GPUs that the profile counts."""
    interface: Interface | None = None
    """The one that has the profile's address."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """For every task: where the node's data sets are."""
    terms: Terms = field(default_factory=Terms)
    cgroups: Cgroups = field(default_factory=Cgroups)
    processes_per_cpu: int = 0
    probe_port: int = 0
    evict_on_exit: bool = False
    drain_on_exit_s: float = 0
    """How long running work may take to finish before that eviction."""
    output_cap: int = limits.OUTPUT_BYTES
    abandon_after_s: float = 60
    """How long a keeper with no agent holds a paused rank before it kills it."""
    health_command: str | None = None
    health_interval_s: float = 5
    min_free_disk: int = 256 * limits.MIB
    overload_at: float = 2.0
    """The one-minute load average, for each CPU, from which the node counts as overloaded."""

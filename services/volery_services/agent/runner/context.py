"""What the ranks on one node have in common."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from volery.messages.protocol import Assignment, Cause, RankEnd
from volery.runtime import clock
from volery.transport.bus import Bus
from volery_services.agent.core.agent import Agent
from volery_services.agent.files.stager import Porter
from volery_services.agent.isolation.tenancy import Premises
from volery_services.agent.pool.keeper_handle import Slot
from volery_services.agent.pool.keeper_pool import Pool
from volery_services.agent.runner.lease_watchdog import Backstop
from volery_services.agent.runner.lookups import Admissions
from volery_services.agent.runner.shipping import Shipper
from volery_services.agent.settings import AgentSettings

_CHUNKS_IN_FLIGHT = 2


@dataclass
class Site:
    bus: Bus
    core: Agent
    settings: AgentSettings
    pool: Pool
    porter: Porter
    premises: Premises
    admissions: Admissions
    wake: Callable[[], None]
    """Has the core flushed, after it was told something."""
    group: asyncio.TaskGroup = field(default_factory=asyncio.TaskGroup)
    backstop: Backstop = field(default_factory=Backstop)
    uploads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CHUNKS_IN_FLIGHT))
    trouble: tuple[str, float] | None = None
    """Why the node last failed to start a rank, and when."""

    def shipper_for(self, assignment: Assignment, slot: Slot, place: int | None = None) -> Shipper:
        assert slot.order
        name = self.settings.name
        return Shipper(self.bus, name, assignment, slot.folder, slot.order, self.uploads, place)

    def give_back(self, cause: str | None) -> RankEnd:
        """Leave service for a while, and return the end of the rank that could not start."""
        cause, now = cause or "unknown error", clock.now()
        self.trouble = (f"it cannot start tasks: {cause}", now)
        self.core.on_checkup(self.trouble[0], overloaded=False, now=now)
        return RankEnd(cause=Cause.RETURNED, detail=cause)

"""Pauses a rank whose keeper hangs past the end of its lease."""

import asyncio
import math
from dataclasses import dataclass

import structlog

from volery.runtime import clock
from volery_services.agent.keeper import files
from volery_services.agent.pool import strays
from volery_services.agent.pool.keeper_handle import Slot

log = structlog.get_logger()

_PASS_S = 0.2
_KEEPERS_TURN_S = 0.2


@dataclass(slots=True)
class _Lease:
    slot: Slot
    until: float
    hear_by: float = math.inf
    is_paused: bool = False
    is_revoked: bool = False


class Backstop:
    """The agent's copy of the leases that its keepers hold, by rank."""

    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}

    def grant(self, key: str, slot: Slot, until: float) -> None:
        earlier = self._leases.get(key)
        self._leases[key] = _Lease(slot, max(until, earlier.until) if earlier else until)

    def inherit(self, key: str, slot: Slot, until_at_most: float) -> None:
        """An earlier agent's lease may have lapsed long ago, so the keeper must speak at once."""
        self._leases[key] = _Lease(slot, until_at_most, hear_by=clock.now())

    def renew(self, key: str, until: float) -> None:
        if (lease := self._leases.get(key)) and clock.now() < lease.until:
            lease.until = max(lease.until, until)

    def hear(self, key: str, is_paused: bool) -> None:
        if lease := self._leases.get(key):
            if is_paused and lease.hear_by < math.inf:
                lease.until = min(lease.until, clock.now())
            lease.hear_by, lease.is_paused = math.inf, is_paused

    def hand_on(self, key: str, to: str) -> None:
        if lease := self._leases.pop(key, None):
            self._leases[to] = lease

    def drop(self, key: str) -> None:
        self._leases.pop(key, None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PASS_S)
            if overdue := self._overdue():
                slots = [self._leases[key].slot for key in overdue]
                found = await asyncio.to_thread(strays.processes_of, slots)
                for key in found.keys() & self._overdue():  # Some may have resumed meanwhile.
                    self._revoke(key)
                    strays.suspend(found[key])

    def _overdue(self) -> set[str]:
        """Paused ranks too: a SIGCONT may have undone the pause, and the keeper hung since."""
        due = clock.now() - _KEEPERS_TURN_S
        return {key for key, lease in self._leases.items() if min(lease.until, lease.hear_by) < due}

    def _revoke(self, key: str) -> None:
        """Once it wakes, the keeper must count the rank as paused, or it would not continue it."""
        if not ((lease := self._leases[key]).is_revoked or lease.is_paused):
            lease.is_revoked = True
            lease.slot.send(files.REVOKE, 0)
            log.warning("paused a rank, as its keeper does not answer", rank=key)

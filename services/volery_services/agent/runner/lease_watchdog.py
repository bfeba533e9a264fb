"""Pauses a rank whose lease has expired, if its keeper hangs and so cannot pause it."""

import asyncio
import contextlib
import math
from dataclasses import dataclass

import psutil
import structlog

from volery.runtime import clock
from volery_services.agent.keeper import protocol
from volery_services.agent.pool import strays
from volery_services.agent.pool.keeper_handle import KeeperHandle

log = structlog.get_logger()

_PASS_S = 0.2
_KEEPER_REACTION_S = 0.2


@dataclass(slots=True)
class _Lease:
    until: float
    status_due_at: float = math.inf
    is_paused: bool = False
    is_revoked: bool = False


class LeaseWatchdog:
    """Keeps the agent's copy of each keeper's lease."""

    def __init__(self) -> None:
        self._leases: dict[KeeperHandle, _Lease] = {}

    def grant(self, keeper: KeeperHandle, until: float) -> None:
        earlier = self._leases.get(keeper)
        self._leases[keeper] = _Lease(max(until, earlier.until) if earlier else until)

    def inherit(self, keeper: KeeperHandle, until_at_most: float) -> None:
        """Watch an adopted keeper. It must answer at once, as its lease may have expired."""
        self._leases[keeper] = _Lease(until_at_most, status_due_at=clock.now())

    def on_sent(self, keeper: KeeperHandle, verb: str, argument: float | str) -> None:
        """Note what the keeper has been told to do."""
        lease = self._leases.get(keeper)
        if verb == protocol.RESUME:
            self.grant(keeper, float(argument))
        elif verb == protocol.RENEW and lease and clock.now() < lease.until:
            lease.until = max(lease.until, float(argument))

    def on_status(self, keeper: KeeperHandle, is_paused: bool) -> None:
        if lease := self._leases.get(keeper):
            if is_paused and lease.status_due_at < math.inf:
                lease.until = min(lease.until, clock.now())
            lease.status_due_at, lease.is_paused = math.inf, is_paused

    def drop(self, keeper: KeeperHandle) -> None:
        self._leases.pop(keeper, None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PASS_S)
            if overdue := self._overdue():
                found = await asyncio.to_thread(strays.processes_of, overdue)
                for keeper in found.keys() & self._overdue():  # Some may have resumed meanwhile.
                    self._revoke(keeper)
                    for process in found[keeper]:
                        with contextlib.suppress(psutil.Error):
                            process.suspend()

    def _overdue(self) -> set[KeeperHandle]:
        """Return the keepers with expired leases. A paused rank counts: it may get a SIGCONT."""
        due = clock.now() - _KEEPER_REACTION_S
        leases = self._leases.items()
        return {keeper for keeper, lease in leases if min(lease.until, lease.status_due_at) < due}

    def _revoke(self, keeper: KeeperHandle) -> None:
        """Make the keeper count the rank as paused when it wakes, so that it can resume it."""
        if not ((lease := self._leases[keeper]).is_revoked or lease.is_paused):
            lease.is_revoked = True
            keeper.send(protocol.REVOKE, 0)
            rank = keeper.spec and keeper.spec.id
            log.warning("paused a rank, as its keeper does not answer", rank=rank)

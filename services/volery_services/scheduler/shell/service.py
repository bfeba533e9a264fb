"""The scheduler service: it follows the log as a standby, and leads when it is elected."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path

import structlog

from volery.errors import VoleryError
from volery.runtime import service_health
from volery.runtime.leadership import Leadership
from volery.runtime.permits import Permits
from volery.topology.fetch import follow
from volery.topology.snapshot import Topology
from volery.transport.bus import Bus
from volery_services.scheduler.core import HighWaterMark
from volery_services.scheduler.shell.high_water_mark import HighWaterMarkFile, LogRequired
from volery_services.scheduler.shell.log import Deposed, Log
from volery_services.scheduler.shell.term import Term
from volery_services.scheduler.state.rules import Rules

log = structlog.get_logger()

_FOLLOW_S = 0.1
_REPLICAS_TO_TRY = 8
_HANDOVER_S = 0.5


async def run(bus: Bus, home: Path, rules: Rules, snapshot_bytes: int) -> None:
    own = bus.credential
    rules = dataclasses.replace(
        rules, first_admin=own.admin, permits=Permits(own.password), secrets_key=own.key_for_secrets
    )
    journal = Log(bus, snapshot_bytes)
    await journal.open()
    with contextlib.closing(HighWaterMarkFile(home)) as mark_file:
        instance = _Instance(bus, journal, mark_file, rules)
        with service_health.ready_unless(
            lambda: instance.unready_reason() or "it is reading the log"
        ):
            await instance.catch_up()  # Load first, so that a slow load delays no takeover.
        async with (
            Leadership.campaign(bus, "scheduler") as leadership,
            asyncio.TaskGroup() as group,
        ):
            group.create_task(follow(bus, instance.use_topology))
            with service_health.ready_unless(instance.unready_reason):
                await instance.serve(leadership)


class _Instance:
    def __init__(self, bus: Bus, journal: Log, mark_file: HighWaterMarkFile, rules: Rules) -> None:
        self._bus = bus
        self._journal = journal
        self._mark_file = mark_file
        self._rules = rules
        self._topology = Topology.empty()
        self._term: Term | None = None
        self._replicas_tried = 0
        self._trouble: str | None = None

    def unready_reason(self) -> str | None:
        """Return why this scheduler is not ready to serve, or None if it is."""
        if self._term:
            return self._journal.trouble and f"it cannot write the log: {self._journal.trouble}"
        return self._trouble and f"it has not caught up with the log: {self._trouble}"

    def use_topology(self, topology: Topology) -> None:
        self._topology = topology
        if self._term:
            self._term.use_topology(topology)

    async def serve(self, leadership: Leadership) -> None:
        while True:
            seen = await self.catch_up()
            # Check after reading, or we might fence off a successor whose writes we have read.
            if leadership.leads():
                await self._lead(leadership, seen)
            else:
                await asyncio.sleep(_FOLLOW_S)

    async def catch_up(self) -> HighWaterMark:
        """Read the log to its end, and return the high-water mark from before that read."""
        while True:
            service_health.mark_alive("scheduling")
            try:
                seen, self._trouble = await self._read_log(), None
                return seen
            except VoleryError as error:
                if error.code != "unavailable":
                    raise
                if isinstance(error, LogRequired) and self._trouble != error.message:
                    log.error("waiting for a log", cause=error.message)
                self._trouble = error.message
                await asyncio.sleep(_FOLLOW_S)

    async def _read_log(self) -> HighWaterMark:
        seen = self._mark_file.read()
        try:
            await self._journal.catch_up()
            self._mark_file.check(seen, head := self._journal.state.head)
        except VoleryError as error:
            if error.code == "damaged":
                await self._switch_replica(error.message)
            raise
        if head.lineage == seen.lineage and head.position < seen.position:
            await self._switch_replica(f"it ends at batch {head.position} of {seen.position}")
            return seen
        self._replicas_tried = 0
        if head.lineage and (head.lineage != seen.lineage or head.position > seen.position):
            self._mark_file.note(head)
        return seen

    async def _switch_replica(self, cause: str) -> None:
        """Switch to another server's copy of the log and raise `unavailable`, if tries remain.

        The servers may have elected one whose copy is damaged, while the others' copies are intact.
        """
        if self._replicas_tried < _REPLICAS_TO_TRY and await self._journal.try_another_replica():
            self._replicas_tried += 1
            log.warning("a server's copy of the log is incomplete; trying another", cause=cause)
            await asyncio.sleep(_HANDOVER_S)
            raise VoleryError("unavailable", cause)

    async def _lead(self, leadership: Leadership, seen: HighWaterMark) -> None:
        self._term = Term(self._bus, leadership, self._journal, self._rules, seen)
        self._term.use_topology(self._topology)
        try:
            await self._term.run(self._mark_file.note)
        except Deposed:
            log.warning("the log has another writer; reading it again")
        self._term, self._trouble = None, "it is reading it again"
        self._journal.forget()  # The term may have decided more than it stored.

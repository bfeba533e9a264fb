"""Reads enqueued jobs from the intake into the leader's backlog, and purges those that it took."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.intake import STORED_TOPIC
from volery.runtime import clock, intake, service_health
from volery.transport.bus import Bus
from volery_services.scheduler.api.backlog import Backlog

_POLL_S = 1.0
_PURGE_S = 0.5
_RETRY_S = 0.2


class IntakeReader:
    def __init__(self, bus: Bus, backlog: Backlog[Any], on_read: Callable[[], None]) -> None:
        self.logged_before = 1
        """The log records that all batches below this sequence were taken."""
        self.due = asyncio.Event()
        """Set this to have the stream read now."""
        self._bus = bus
        self._stream = intake.stream_on(bus)
        self._backlog = backlog
        self._on_read = on_read
        self._purge_at = 0.0
        self._connection = bus.connections

    async def run(self) -> NoReturn:
        async def on_stored(_: Msg) -> None:
            self.due.set()

        # Otherwise these calls to the bus would count as progress of the scheduling loop.
        service_health.mark_alive("intake")
        async with self._bus.subscribed(subjects.internal(STORED_TOPIC), on_stored):
            await self._stream.open()
            while True:
                self.due.clear()
                try:
                    await self._catch_up()
                except VoleryError as error:
                    if error.code != "unavailable":
                        raise
                    await asyncio.sleep(_RETRY_S)
                    await self._stream.open()
                    self._rewind()
                    continue
                with contextlib.suppress(TimeoutError):  # Poll too, as a notice can be lost.
                    async with asyncio.timeout(_POLL_S):
                        await self.due.wait()

    async def _catch_up(self) -> None:
        backlog = self._backlog
        parked, bounds = backlog.parked, await self._stream.bounds()
        if bounds.stop < backlog.next_sequence or self._has_reconnected:
            self._rewind()
        unread = range(max(bounds.start, backlog.next_sequence), bounds.stop)
        async for stored in intake.read(self._stream, unread):
            backlog.add(stored)
            self._on_read()
        if parked:
            backlog.unpark(parked)
            self._on_read()
        before = min(self.logged_before, backlog.taken_before)
        if before > bounds.start and clock.now() >= self._purge_at and not self._has_reconnected:
            self._purge_at = clock.now() + _PURGE_S
            await self._stream.purge_before(before)

    @property
    def _has_reconnected(self) -> bool:
        return self._connection != self._bus.connections

    def _rewind(self) -> None:
        """Start over, as the stream may have lost its end, and have new batches in its place."""
        self._backlog.rewind()
        self.logged_before, self._connection = 1, self._bus.connections

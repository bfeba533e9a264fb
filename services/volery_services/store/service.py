"""The store's shell. It keeps nothing in memory, so a moment with two leaders does no harm.

Instances do not share a queue group: nats-server 2.9 never drops a frozen member that has mail.
"""

import asyncio

from volery import api, limits, subjects
from volery.bus import Bus
from volery.errors import VoleryError
from volery.protocol import Locate, Located, OutputChunk, Source
from volery.runtime import clock
from volery.runtime.leadership import Leadership
from volery.runtime.requests import answering
from volery.status import LogChunk
from volery_services.store.output import Output
from volery_services.store.reading import Reading

_LOCATE_S = 1.0
_PAGE_BYTES = 320 * limits.KIB
_PAGE_S = 0.5
_CHUNK_OVERHEAD = 100
_FIRST_POLL_S, _LONGEST_POLL_S = 0.01, 0.2


async def run(bus: Bus, max_bytes: int, max_age_s: float) -> None:
    output = Output(bus, max_bytes, max_age_s)
    await output.open()

    async def put(_subject: str, chunk: OutputChunk) -> api.Done:
        await output.put(chunk)
        return api.Done()

    async def logs(subject: str, request: api.ReadLogs) -> api.LogPage:
        return await _Pager(bus, output, subjects.user_of(subject), request).read()

    async with Leadership.campaign(bus, "store") as leadership:
        while True:
            await leadership.until(holds=True)
            async with (
                answering(bus, subjects.from_any_node("output"), OutputChunk, put),
                answering(bus, subjects.api("*", "logs"), api.ReadLogs, logs),
            ):
                await leadership.until(holds=False)


class _Pager:
    """Fills one reply to `logs`: task after task, and when following, attempt after attempt."""

    def __init__(self, bus: Bus, output: Output, user: str, request: api.ReadLogs) -> None:
        self._bus = bus
        self._output = output
        self._user = user
        self._request = request
        self._chunks: list[LogChunk] = []
        self._room = _PAGE_BYTES
        self._is_confirmed = False
        self._began_at = clock.now()

    async def read(self) -> api.LogPage:
        request, pause_s = self._request, _FIRST_POLL_S
        cursor: api.LogCursor | None = request.cursor or api.LogCursor(task=request.task or 0)
        while cursor and not self._is_full():
            # Located before it is read: an attempt that is over by then has all its output stored.
            source = await self._locate(cursor)
            cursor, must_wait = (
                await self._read(Reading(source, cursor)) if source else (None, False)
            )
            if must_wait:
                if self._chunks or clock.now() - self._began_at >= request.wait_s:
                    break
                await asyncio.sleep(pause_s)
                pause_s = min(1.5 * pause_s, _LONGEST_POLL_S)
        return api.LogPage(chunks=self._chunks, cursor=cursor)

    async def _read(self, reading: Reading) -> tuple[api.LogCursor | None, bool]:
        """Where to go on from, and whether there is nothing there yet."""
        source, request = reading.source, self._request
        while source.token and (
            found := await self._output.next(source.token, request.rank, reading.sequence)
        ):
            self._add(reading.take(*found))
            if self._is_full():
                return reading.cursor, False
        if source.over and (request.rank is None or source.ranks == 1):
            if (missing := reading.finish()) and not self._is_confirmed:
                await self._output.confirm_leader()
                self._is_confirmed = True
                return await self._read(reading)
            self._add(missing)
        if request.follow and not source.over:
            return reading.cursor, True
        if request.follow and not source.last:
            return api.LogCursor(task=source.task, attempt=source.attempt + 1), False
        return api.LogCursor(task=source.task + 1) if request.task is None else None, False

    async def _locate(self, cursor: api.LogCursor) -> Source | None:
        request = self._request
        question = Locate(
            user=self._user,
            job=request.id,
            task=cursor.task,
            only_this_task=request.task is not None,
            attempt=request.attempt,
            resume_at=cursor.attempt,
            follow=request.follow,
        )
        located = await self._bus.request(subjects.internal("locate"), question, Located, _LOCATE_S)
        if located.source and (request.rank or 0) >= located.source.ranks:
            raise VoleryError("not_found", f"job {request.id} has no rank {request.rank}")
        return located.source

    def _add(self, chunks: list[LogChunk]) -> None:
        self._chunks += chunks
        self._room -= sum(len(chunk.data) + _CHUNK_OVERHEAD for chunk in chunks)

    def _is_full(self) -> bool:
        patience_s = self._request.wait_s if self._request.follow and not self._chunks else 0
        return self._room <= 0 or clock.now() - self._began_at > _PAGE_S + patience_s

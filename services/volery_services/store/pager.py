"""Fills one reply to `logs`: task after task, and when following, attempt after attempt."""

import asyncio
import math

from volery import limits
from volery.messages import api
from volery.messages.status import LogChunk
from volery.messages.store_queries import Locate, Located, OutputSource
from volery.runtime import clock
from volery.transport.bus import Bus
from volery_services.store.asking import ask_scheduler, gather
from volery_services.store.output import Output
from volery_services.store.reading import Reading

_PAGE_BYTES = 320 * limits.KIB
_PAGE_S = 0.5
_CHUNK_OVERHEAD = 100
_SHORT_BYTES = 16 * limits.KIB
_READ_AT_ONCE = 64
_FIRST_POLL_S, _LONGEST_POLL_S = 0.01, 0.2


class Pager:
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
            cursor, must_wait = await self._read_all(await self._locate(cursor), cursor)
            if must_wait:
                if self._chunks or clock.now() - self._began_at >= request.wait_s:
                    break
                await asyncio.sleep(pause_s)
                pause_s = min(1.5 * pause_s, _LONGEST_POLL_S)
        return api.LogPage(chunks=self._chunks, cursor=cursor)

    async def _read_all(
        self, sources: list[OutputSource], start: api.LogCursor
    ) -> tuple[api.LogCursor | None, bool]:
        """Where to go on from, and whether there is nothing there yet."""
        onward: tuple[api.LogCursor | None, bool] = None, False
        while sources and not (onward[0] and self._is_full()):
            readings = [Reading(source, start) for source in _short_run(sources, self._room)]
            sources = sources[len(readings) :]
            outcomes = await gather(map(self._read, readings))
            for reading, (chunks, is_done) in zip(readings, outcomes, strict=True):
                self._chunks += chunks
                self._room -= _size_of(chunks)
                if not is_done:
                    return reading.cursor, False
                onward = self._after(reading)
                if self._room <= 0:
                    return onward
        return onward

    async def _read(self, reading: Reading) -> tuple[list[LogChunk], bool]:
        """What fits in the page, and whether that is all that is stored."""
        source, rank = reading.source, 0 if reading.source.ranks == 1 else self._request.rank
        chunks: list[LogChunk] = []
        room = self._room
        self._note_progress(source, reading.sequence)
        while source.token and not reading.is_whole:
            if found := await self._output.next(source.user, source.token, rank, reading.sequence):
                chunks += (taken := reading.take(*found))
                room -= _size_of(taken)
                if not reading.is_whole and (room <= 0 or self._is_late()):
                    return chunks, False
            elif not (missing := await self._missing_from(reading)):
                if not chunks:  # A trim may have taken what it had yet to read.
                    self._note_progress(source, math.inf)
                break
            elif self._is_confirmed:
                return chunks + missing, True
            else:
                await self._output.confirm_leader(source.user)
                self._is_confirmed = True
        return chunks, True

    def _note_progress(self, source: OutputSource, before: float) -> None:
        if self._request.follow and source.token and not source.over:
            self._output.readers.on_read(source.token, before, clock.now())

    async def _missing_from(self, reading: Reading) -> list[LogChunk]:
        source = reading.source
        if not source.over or not source.token:
            return []
        if source.counts_other_ranks and await self._output.next(
            source.user, source.token, None, 1
        ):
            return []
        return reading.finish(self._request.rank or 0)

    def _after(self, reading: Reading) -> tuple[api.LogCursor | None, bool]:
        source, request = reading.source, self._request
        if request.follow and not source.over:
            return reading.cursor, True
        if request.follow and not source.last:
            return api.LogCursor(task=source.task, attempt=source.attempt + 1), False
        return api.LogCursor(task=source.task + 1) if request.task is None else None, False

    async def _locate(self, cursor: api.LogCursor) -> list[OutputSource]:
        request = self._request
        question = Locate(
            user=self._user,
            job=request.id,
            task=cursor.task,
            only_this_task=request.task is not None,
            attempt=request.attempt,
            resume_at=cursor.attempt,
            rank=request.rank,
            follow=request.follow,
        )
        return (await ask_scheduler(self._bus, question, Located)).sources

    def _is_late(self) -> bool:
        patience_s = self._request.wait_s if self._request.follow and not self._chunks else 0
        return clock.now() - self._began_at > _PAGE_S + patience_s

    def _is_full(self) -> bool:
        return self._room <= 0 or self._is_late()


def _short_run(sources: list[OutputSource], room: int) -> list[OutputSource]:
    """The first source, and with it as many short ones as can be read side by side."""
    for count, source in enumerate(sources[:_READ_AT_ONCE]):
        room -= source.output_bytes
        if room < 0 or not source.over or not 0 < source.output_bytes <= _SHORT_BYTES:
            return sources[: max(count, 1)]
    return sources[:_READ_AT_ONCE]


def _size_of(chunks: list[LogChunk]) -> int:
    return sum(len(chunk.data) + _CHUNK_OVERHEAD for chunk in chunks)

"""Sends a rank's spooled output to the store."""

import asyncio
import contextlib
from pathlib import Path

import structlog

from volery import api, limits, subjects
from volery.bus import Bus
from volery.errors import VoleryError
from volery.protocol import Assignment, OutputChunk
from volery.status import StreamName
from volery_services.agent.keeper import files

log = structlog.get_logger()

_CHUNK_BYTES = 256 * limits.KIB
_FOLLOW_S = 0.2
_ANSWER_S = 2.0
_RETRY_S = 0.25
_GIVE_UP_S = 600


class Shipper:
    def __init__(
        self,
        bus: Bus,
        node: str,
        assignment: Assignment,
        folder: Path,
        turn: asyncio.Semaphore,
        place: int | None = None,
    ) -> None:
        """`turn` bounds the node's chunks in flight, so that heartbeats never queue for long.

        `place` is that of a task that has passed in a sprint.
        """
        self._place = place
        self._bus = bus
        self._subject = subjects.from_node(node, "output")
        self._assignment = assignment
        self._folder = folder
        self._turn = turn
        self._shipped: dict[StreamName, int] = {"stdout": 0, "stderr": 0}

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_S)
            await self._catch_up()

    async def finish(self) -> None:
        """Ship the rest. If the store stays away, give up: readers are shown what is missing."""
        try:
            async with asyncio.timeout(_GIVE_UP_S):
                await self._catch_up()
        except TimeoutError:
            log.error("gave up storing a task's output", rank=self._assignment.key)

    async def _catch_up(self) -> None:
        while True:
            try:
                if not any([await self._ship_chunk(stream) for stream in self._shipped]):
                    return
            except (VoleryError, OSError) as error:
                if isinstance(error, VoleryError) and error.code == "denied":
                    return  # The attempt has been superseded.
                await asyncio.sleep(_RETRY_S)

    async def _ship_chunk(self, stream: StreamName) -> bool:
        name = stream if self._place is None else files.of_passed(stream, self._place)
        offset, path, size = self._shipped[stream], self._folder / name, 0
        with contextlib.suppress(FileNotFoundError):
            size = path.stat().st_size
        if size <= offset:
            return False
        async with self._turn:
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read(_CHUNK_BYTES)
            whose = self._assignment
            chunk = OutputChunk(
                token=whose.token,
                rank=whose.rank,
                permit=whose.permit,
                stream=stream,
                offset=offset,
                data=data,
            )
            await self._bus.request(self._subject, chunk, api.Done, _ANSWER_S)
        self._shipped[stream] += len(data)
        return True

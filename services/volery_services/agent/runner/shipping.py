"""Sends a rank's spooled output to the store, and retries until the store has accepted it."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.messages import api, subjects
from volery.messages.protocol import Assignment, OutputChunk
from volery.messages.status import StreamName
from volery_services.agent.keeper import protocol
from volery_services.agent.pool.keeper_handle import KeeperHandle
from volery_services.agent.runner.context import NodeContext

LAST_OUTPUT_S = 600.0
"""How long to keep trying to send the output of a rank that the scheduler has discarded."""

_SMALLEST_CHUNK_BYTES = 8 * limits.KIB
_FOLLOW_S = 0.2
_FIRST_ANSWER_S, _LONGEST_ANSWER_S = 2.0, 15.0
_RETRY_S, _HELD_BACK_S = 0.25, 0.05


class OutputShipper:
    def __init__(
        self, node: NodeContext, task: Assignment, keeper: KeeperHandle, batch_index: int | None
    ) -> None:
        """Give `batch_index` for a task that finished within a batch, as it has its own files."""
        assert keeper.spec
        self._node, self._task, self._folder = node, task, keeper.folder
        self._batch_index = batch_index
        self._is_whole = keeper.spec.whole_output
        self._head, self._tail = protocol.head_and_tail(keeper.spec.output_cap)
        self._shipping = asyncio.Lock()
        self._shipped: dict[StreamName, int] = {"stdout": 0, "stderr": 0}
        self._chunk_bytes, self._answer_s = limits.OUTPUT_CHUNK_BYTES, _FIRST_ANSWER_S

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_S)
            await self._catch_up(has_ended=False)

    async def flush(self) -> None:
        """Send an attached rank's output so far, as a resumed attempt will not print it again.

        The second round sends what was still in the pipe while the spool was full.
        """
        if not self._is_whole:
            return
        for _ in range(2):
            ends = {stream: self._spooled_bytes(stream) for stream in self._shipped}
            await self._catch_up(has_ended=False, until=ends)

    async def finish(self, on_trouble: Callable[[], None] = lambda: None) -> None:
        """Send the remaining output. Call `on_trouble` whenever the store fails to take some."""
        await self._catch_up(has_ended=True, on_trouble=on_trouble)

    async def _catch_up(
        self,
        *,
        has_ended: bool,
        on_trouble: Callable[[], None] = lambda: None,
        until: dict[StreamName, int] | None = None,
    ) -> None:
        while not until or any(self._shipped[stream] < end for stream, end in until.items()):
            try:
                async with self._shipping:
                    if not any([await self._ship_chunk(it, has_ended) for it in self._shipped]):
                        return
            except (VoleryError, OSError) as error:
                code = error.code if isinstance(error, VoleryError) else None
                if code == "denied":
                    return  # The attempt has been superseded.
                if code == "rate_limited":
                    await asyncio.sleep(_HELD_BACK_S)
                    continue
                # On a slow link, a large chunk would never arrive in time.
                self._chunk_bytes = max(self._chunk_bytes // 2, _SMALLEST_CHUNK_BYTES)
                self._answer_s = min(1.25 * self._answer_s, _LONGEST_ANSWER_S)
                on_trouble()
                await asyncio.sleep(_RETRY_S)

    async def _ship_chunk(self, stream: StreamName, has_ended: bool) -> bool:
        if not (found := self._next_bytes(stream, has_ended)):
            return False
        path, start, offset = found
        async with self._node.uploads:
            with path.open("rb") as file:
                data = os.pread(file.fileno(), self._chunk_bytes, offset - start)
            chunk = OutputChunk(
                token=self._task.token,
                rank=self._task.rank,
                user=self._task.user,
                permit=self._task.permit,
                stream=stream,
                offset=offset,
                data=data,
                attached=self._is_whole,
            )
            subject = subjects.from_node(self._node.settings.name, "output")
            await self._node.bus.request(subject, chunk, api.Done, self._answer_s)
        self._shipped[stream] = offset + len(data)
        self._chunk_bytes = min(self._chunk_bytes * 9 // 8, limits.OUTPUT_CHUNK_BYTES)
        self._answer_s = max(0.9 * self._answer_s, _FIRST_ANSWER_S)
        return True

    def _next_bytes(self, stream: StreamName, has_ended: bool) -> tuple[Path, int, int] | None:
        """Return the next file to send from, its starting offset, and the offset to send.

        Capped output beyond the head waits for the rank's end, since only then is the tail known.
        """
        parts = self._parts(stream)
        is_capped = not self._is_whole
        for start, path in parts:
            offset = max(self._shipped[stream], start)
            if is_capped and start >= self._head:
                if not has_ended:
                    return None
                last_start, last = parts[-1]
                offset = max(offset, last_start + last.stat().st_size - self._tail)
            if offset < start + path.stat().st_size:
                return path, start, offset
            if self._is_whole and start < parts[-1][0]:
                path.unlink()
        return None

    def _spooled_bytes(self, stream: StreamName) -> int:
        with contextlib.suppress(OSError, IndexError):
            start, path = self._parts(stream)[-1]
            return start + path.stat().st_size
        return 0

    def _parts(self, stream: StreamName) -> list[tuple[int, Path]]:
        if self._batch_index is not None:
            path = self._folder / protocol.batch_output(stream, self._batch_index)
            return [(0, path)] if path.exists() else []
        names = os.listdir(self._folder) if self._folder.exists() else ()
        starts = (protocol.offset_of(stream, name) for name in names)
        known = sorted(start for start in starts if start is not None)
        return [(start, self._folder / protocol.spool_part(stream, start)) for start in known]

"""Sends a rank's spooled output to the store, and retries until the store has accepted it.

Output takes the node's connection for files, and is paced with them, so heartbeats never wait.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.messages import verbs
from volery.messages.protocol import Assignment, OutputChunk
from volery.messages.status import StreamName
from volery.runtime import clock
from volery.units import Size
from volery.wire import encode
from volery_services.agent.keeper import protocol
from volery_services.agent.pool.keeper_handle import KeeperHandle
from volery_services.agent.runner.context import NodeContext

LAST_OUTPUT_S = 600.0
"""How long to keep trying to send the output of a rank that the scheduler has discarded."""

_FOLLOW_S = 0.2
_CHUNK_TIMEOUT_S = 10.0
"""After this long without progress, a chunk makes way for those of other ranks."""
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 1.0
_REPORT_S = 2.0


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
        self._link: StoreLink | None = None
        self._sending: asyncio.Task[VoleryError | OSError | None] | None = None
        self._is_held_back = False

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_S)
            with self._node.spools.watching(self._folder) as next_write:
                await self._catch_up(has_ended=False)
                await next_write()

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
        """Send the remaining output. Call `on_trouble` now and then while the store is away."""
        loop, has_reported = asyncio.get_running_loop(), False
        timer: asyncio.TimerHandle

        def report() -> None:
            nonlocal timer, has_reported
            timer, has_reported = loop.call_later(_REPORT_S, report), True
            if not self._link or self._link.is_away(verbs.WRITE_OUTPUT):
                on_trouble()
                self._show("")
            elif left := sum(map(self._unsent_bytes, self._shipped)):
                self._show(f"sending its output, {Size(left)} left")

        timer = loop.call_later(_REPORT_S, report)
        try:
            await self._catch_up(has_ended=True)
        finally:
            timer.cancel()
            if self._sending:
                self._sending.cancel()
                self._sending = None
            if has_reported:
                self._show("")

    def _show(self, activity: str) -> None:
        self._node.core.on_activity(self._task.key, activity, clock.now())
        self._node.wakeup.set()

    async def _catch_up(
        self, *, has_ended: bool, until: dict[StreamName, int] | None = None
    ) -> None:
        pause_s = _FIRST_RETRY_S
        while not until or any(self._shipped[stream] < end for stream, end in until.items()):
            try:
                async with self._shipping:
                    if not any([await self._ship_chunk(it, has_ended) for it in self._shipped]):
                        return
                pause_s = _FIRST_RETRY_S
            except (VoleryError, OSError) as error:
                if isinstance(error, VoleryError) and error.code == "denied":
                    return  # The attempt has been superseded.
                await asyncio.sleep(pause_s)
                pause_s = min(1.25 * pause_s, _LONGEST_RETRY_S)

    async def _ship_chunk(self, stream: StreamName, has_ended: bool) -> bool:
        """Send the stream's next chunk, or finish sending an earlier one. False means neither."""
        # The rank's exit cancels `follow`. Its chunk goes on, so that `finish` need not resend it.
        if not self._sending:
            if not (found := self._next_bytes(stream, has_ended)):
                return False
            self._sending = asyncio.create_task(self._send(stream, *found))
        error, self._sending = await asyncio.shield(self._sending), None
        if error:
            raise error
        return True

    async def _send(
        self, stream: StreamName, path: Path, start: int, offset: int
    ) -> VoleryError | OSError | None:
        """Send a chunk. Return any error instead of raising it, as nobody may be waiting."""
        task = self._task
        link = self._link = self._link or await self._node.stager.link(task, _CHUNK_TIMEOUT_S)
        head = OutputChunk(
            token=task.token,
            rank=task.rank,
            user=task.user,
            permit=task.permit,
            stream=stream,
            offset=offset,
            data=b"",
            attached=self._is_whole,
        )
        try:
            async with self._node.uploads:
                # While the job's reader is behind, an empty chunk finds out when it has caught up.
                size = 0 if self._is_held_back else link.channel.up.message_bytes
                with path.open("rb") as file:
                    size = min(size, limits.OUTPUT_CHUNK_BYTES)
                    data = os.pread(file.fileno(), size, offset - start)
                request = b"\n".join((encode(head), data))
                await link.ask(verbs.WRITE_OUTPUT, request, retries_rate_limits=False)
        except (VoleryError, OSError) as error:
            self._is_held_back = isinstance(error, VoleryError) and error.code == "rate_limited"
            return error
        self._shipped[stream], self._is_held_back = offset + len(data), False
        return None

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

    def _unsent_bytes(self, stream: StreamName) -> int:
        shipped, end = self._shipped[stream], self._spooled_bytes(stream)
        skipped = 0 if self._is_whole else max(end - self._tail - max(shipped, self._head), 0)
        return max(end - shipped - skipped, 0)

    def _parts(self, stream: StreamName) -> list[tuple[int, Path]]:
        if self._batch_index is not None:
            path = self._folder / protocol.batch_output(stream, self._batch_index)
            return [(0, path)] if path.exists() else []
        names = os.listdir(self._folder) if self._folder.exists() else ()
        starts = (protocol.offset_of(stream, name) for name in names)
        known = sorted(start for start in starts if start is not None)
        return [(start, self._folder / protocol.spool_part(stream, start)) for start in known]

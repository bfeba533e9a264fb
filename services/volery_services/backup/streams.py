"""Reads and writes whole streams, with a bounded number of requests in flight."""

import asyncio
import dataclasses
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from nats.js.api import StreamConfig

from volery import limits
from volery.errors import VoleryError
from volery.runtime import clock
from volery.runtime.streams import StoredMessage, Stream, gather, list_streams
from volery.transport.bus import Bus
from volery_services.backup.archive import ArchiveEntry

T = TypeVar("T")

BATCH_BYTES = 2 * limits.MIB

_BATCH_MESSAGES = 64
_ANSWER_S = 10.0
_RETRY_FOR_S = 60.0
_RETRY_S = 0.2
_MESSAGE_OVERHEAD = 64
"""An upper bound on the bytes that the server counts beyond a message's subject and payload."""


async def with_retries(call: Callable[[], Awaitable[T]]) -> T:
    """Retry an idempotent call while the bus is unavailable, long enough to outlast a restart."""
    give_up_at = clock.now() + _RETRY_FOR_S
    while True:
        try:
            return await call()
        except VoleryError as error:
            if error.code != "unavailable" or clock.now() > give_up_at:
                raise
        await asyncio.sleep(_RETRY_S)


async def batches(entries: Iterable[ArchiveEntry]) -> AsyncIterator[list[ArchiveEntry]]:
    """Yield the entries in lists that are small enough to write to a stream concurrently."""
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.data)
        if size >= BATCH_BYTES or len(batch) >= _BATCH_MESSAGES:
            yield batch
            batch, size = [], 0
            await asyncio.sleep(0)  # Let the leases renew, even if no batch needs a write.
    if batch:
        yield batch


async def all_streams(bus: Bus) -> dict[str, Stream]:
    names = await with_retries(partial(list_streams, bus, "NAMES", _ANSWER_S))
    return {name: Stream(bus, StreamConfig(name), _ANSWER_S) for name in sorted(names)}


async def scan(stream: Stream, sequences: range | None = None) -> AsyncIterator[StoredMessage]:
    """Yield the messages in order: by default, all that the stream has when the scan begins."""
    rest, width = await with_retries(stream.bounds) if sequences is None else sequences, 1
    while rest:
        window, rest = rest[:width], rest[width:]
        found = await gather(with_retries(partial(stream.get, sequence)) for sequence in window)
        if rest and not any(found):  # Removed messages can leave a gap of millions.
            found = [await with_retries(partial(stream.next, ">", rest.start))]
            if not found[0] or found[0].sequence not in rest:
                return
            rest = range(found[0].sequence + 1, rest.stop)
        messages = list(filter(None, found))
        largest = max((len(stored.data) for stored in messages), default=0)
        width = min(2 * width, _BATCH_MESSAGES, BATCH_BYTES // (largest + 1) + 1)
        for stored in messages:
            yield stored


class RestoreTarget:
    """A stream that a restore appends to.

    Its limits are raised as needed, since the server would otherwise refuse or drop messages.
    """

    def __init__(self, bus: Bus, saved: StreamConfig) -> None:
        self.stream = Stream(bus, saved, _ANSWER_S)
        self.was_empty = True
        self._free_bytes = self._free_messages = 0.0

    async def open(self) -> None:
        await with_retries(self.stream.create)
        self.was_empty = not (await with_retries(self.stream.bounds_and_count))[1]

    async def append(self, messages: Sequence[tuple[str, bytes]]) -> list[int]:
        """Store the messages in order, and return their sequences. A failure may store some."""
        size = sum(len(subject) + len(data) + _MESSAGE_OVERHEAD for subject, data in messages)
        if size > self._free_bytes or len(messages) > self._free_messages:
            await with_retries(partial(self._make_room, size, len(messages)))
        self._free_bytes -= size
        self._free_messages -= len(messages)
        sequences = await gather(self.stream.append(*message) for message in messages)
        if sequences != sorted(sequences):
            raise VoleryError("unavailable", f"stream {self.stream.name} reordered messages")
        return sequences

    async def _make_room(self, size: int, count: int) -> None:
        info = await self.stream.describe()
        config, state = dataclasses.replace(info.config), info.state
        self._free_bytes = self._free_messages = math.inf
        if (most := config.max_bytes or 0) > 0:
            config.max_bytes = _raised(most, state.bytes + size)
            self._free_bytes = config.max_bytes - state.bytes
        if (most := config.max_msgs or 0) > 0:
            config.max_msgs = _raised(most, state.messages + count)
            self._free_messages = config.max_msgs - state.messages
        if config != info.config:
            await self.stream.reconfigure(config)


def _raised(limit: int, needed: int) -> int:
    """Return a limit that fits `needed`, with headroom so that not every batch raises it."""
    return limit if needed <= limit else needed + needed // 16

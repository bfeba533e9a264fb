"""The fenced log on JetStream.

It holds records: batches of facts, and now and then a snapshot, after which all that came before
is purged. A record too big for one message goes in parts, and counts only once all are there. Each
write names the sequence that it expects to follow, so a deposed leader's write is refused.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Literal

from nats.js.api import StreamConfig
from pydantic import ValidationError

from volery import limits
from volery.errors import VoleryError
from volery.runtime.streams import Conflict, Stream
from volery.transport.bus import Bus
from volery.wire import Message, encode
from volery_services.scheduler.state import fold, snapshot
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.facts import Batch

Kind = Literal["batch", "snapshot"]

_SUBJECT = "volery.log"
_PART_BYTES = 512 * limits.KIB
_READ_AHEAD = 32
_RETRY_S = 0.1
_STALE_ANSWERS = 250  # A server may take 20 s to learn that it no longer leads.
# In bytes of batches that would take as long to replay.
_COST_OF_A_MESSAGE = 500
_COST_OF_AN_OBJECT = 1_000
_REMEDY = "see `volery restore --help`"


class Deposed(Exception):
    """Another writer has appended. What this one decided since its last write is void."""


class _Frame(Message):
    """The first line of each message."""

    format: int = snapshot.FORMAT
    kind: Kind
    writer: str
    part: int
    parts: int
    replaces: bool = False
    """Set on a restored snapshot, which readers must load whatever they have read before."""


class _Overtaken(Exception):
    """The log no longer holds the place that the reader had come to."""


class Log:
    """The log, and the state that follows from as much of it as has been read or written."""

    def __init__(self, bus: Bus, snapshot_bytes: int = 4 * limits.MIB) -> None:
        self.state = State()
        self.trouble: str | None = None
        """Why the write in flight has failed so far."""
        self._stream = Stream(bus, StreamConfig("VOLERY_LOG", subjects=[_SUBJECT]))
        self._writer = secrets.token_hex(8)
        self._least_backlog = snapshot_bytes
        self.forget()

    async def open(self) -> None:
        await self._stream.open()

    def forget(self) -> None:
        """Drop the state, so that the next `catch_up` reads everything again."""
        self.state = State()
        self._sequence = 0
        self._parts: list[bytes] = []
        self._backlog = self._snapshot_bytes = 0

    async def catch_up(self) -> None:
        """Fold what has been appended. Raises `unavailable` or `damaged`."""
        while True:
            bounds = await self._stream.bounds()
            if self._sequence and self._sequence not in range(bounds.start - 1, bounds.stop):
                self.forget()
            try:
                async for sequence, message in self._read(
                    max(self._sequence + 1, bounds.start), bounds
                ):
                    await self._take(sequence, message)
            except _Overtaken:
                continue
            if bounds.stop > 1 and not self.state.head.position and bounds.start > 1:
                raise _damaged("it has been written to, but holds no whole record")
            return

    async def try_another_replica(self) -> bool:
        """Drop the state and have another server lead the stream, if there is another."""
        if self._stream.is_replicated:
            self.forget()
            await self._stream.change_leader()
        return self._stream.is_replicated

    async def append(self, batch: Batch) -> None:
        payload = encode(batch)
        await self._write("batch", payload)

    @property
    def wants_snapshot(self) -> bool:
        """Once replaying the batches costs more than loading a snapshot, so cost stays linear."""
        objects = len(self.state.jobs) + len(self.state.nodes)
        cost = self._snapshot_bytes + _COST_OF_AN_OBJECT * objects
        return self._backlog > max(self._least_backlog, cost)

    async def compact(self) -> None:
        """Append a snapshot and purge what precedes it. The state must not change meanwhile."""
        first = self._sequence + 1
        await self._write("snapshot", await asyncio.to_thread(snapshot.dump, self.state))
        with contextlib.suppress(VoleryError):  # The next compaction purges it too.
            await self._stream.purge_before(first)

    async def replace(self, state: State) -> None:
        """Start the log again from `state`. Catch up first, and let no scheduler lead.

        The old log holds until the last part of the new snapshot is stored, so an interruption
        leaves one or the other.
        """
        first, self.state = self._sequence + 1, state
        await self._write("snapshot", await asyncio.to_thread(snapshot.dump, state), replaces=True)
        with contextlib.suppress(VoleryError):  # The next compaction purges it too.
            await self._stream.purge_before(first)

    async def discard(self) -> None:
        """Empty a log that is damaged, since no reader would get past the damage."""
        await self._stream.delete()
        await self._stream.open()
        self.forget()

    async def _read(self, first: int, bounds: range) -> AsyncIterator[tuple[int, bytes]]:
        for start in range(first, bounds.stop, _READ_AHEAD):
            window = range(start, min(start + _READ_AHEAD, bounds.stop))
            found = await asyncio.gather(*map(self._stream.get, window))
            for sequence, stored in zip(window, found, strict=True):
                yield sequence, stored.data if stored else await self._ask_again(sequence)

    async def _ask_again(self, sequence: int) -> bytes:
        """A deposed server that lacks the message may have answered ahead of its successor."""
        for _ in range(_STALE_ANSWERS if self._stream.is_replicated else 1):
            if sequence not in await self._stream.bounds():
                raise _Overtaken
            if stored := await self._stream.get(sequence):
                return stored.data
            await asyncio.sleep(_RETRY_S)
        raise _damaged(f"message {sequence} is missing")

    async def _take(self, sequence: int, message: bytes) -> None:
        line, _, part = message.partition(b"\n")
        try:
            frame = _Frame.model_validate_json(line)
            snapshot.check_format(frame.format)
            # A writer that died midway leaves parts behind, which the next record's first drops.
            self._parts = [*self._parts, part] if frame.part else [part]
            if len(self._parts) == frame.parts == frame.part + 1:
                await self._fold(frame, b"".join(self._parts))
                self._parts = []
        except (ValidationError, KeyError):
            raise _damaged(f"message {sequence} makes no sense to this version") from None
        self._sequence = sequence

    async def _fold(self, frame: _Frame, payload: bytes) -> None:
        self._account_for(frame.kind, payload)
        if frame.kind == "snapshot":
            if frame.replaces or not self.state.head.position:
                self.state = await asyncio.to_thread(snapshot.load, payload)
            return
        batch = Batch.model_validate_json(payload, extra="ignore")
        if batch.position != self.state.head.position + 1:
            raise _damaged(f"batch {batch.position} follows batch {self.state.head.position}")
        fold.replay(self.state, batch)

    async def _write(self, kind: Kind, payload: bytes, *, replaces: bool = False) -> None:
        starts = range(0, len(payload), _PART_BYTES)
        for part, start in enumerate(starts):
            frame = _Frame(
                kind=kind, writer=self._writer, part=part, parts=len(starts), replaces=replaces
            )
            await self._put(encode(frame) + b"\n" + payload[start : start + _PART_BYTES])
        self._account_for(kind, payload)

    async def _put(self, message: bytes) -> None:
        """Resend until it is known whether the message is stored. There is no safe giving up."""
        while True:
            try:
                self._sequence = await self._put_once(message)
            except VoleryError as error:
                self.trouble = error.message
                await asyncio.sleep(_RETRY_S)
            else:
                self.trouble = None
                return

    async def _put_once(self, message: bytes) -> int:
        try:
            return await self._stream.append(_SUBJECT, message, after=self._sequence)
        except Conflict:
            successor = await self._stream.get(self._sequence + 1)
        if successor and successor.data == message:
            return successor.sequence  # An earlier try had landed.
        if not successor and (await self._stream.bounds()).stop == self._sequence + 1:
            raise VoleryError("unavailable", "an earlier try is still being replicated")
        self.trouble = None
        raise Deposed

    def _account_for(self, kind: Kind, payload: bytes) -> None:
        if kind == "snapshot":
            self._backlog, self._snapshot_bytes = 0, len(payload)
        else:
            self._backlog += len(payload) + _COST_OF_A_MESSAGE


def _damaged(cause: str) -> VoleryError:
    return VoleryError("damaged", f"the scheduler's log is damaged: {cause}; {_REMEDY}")

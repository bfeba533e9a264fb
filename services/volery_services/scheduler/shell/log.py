"""The fenced log on JetStream.

It holds records: batches of facts, and now and then a snapshot, after which all that came before
is purged. A record too big for one message goes in parts, and counts only once all are there. Each
write names the sequence that it expects to follow, so a deposed leader's write is refused.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any, Literal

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
# Each cost is given as the bytes of batches that would take as long to replay.
_COST_OF_A_MESSAGE = 500
_COST_OF_AN_OBJECT = 1_000
_REMEDY = "see `volery restore --help`"


class Deposed(Exception):
    """Another writer has appended to the log, so this one's unstored decisions are void."""


class _Frame(Message):
    """The header in the first line of each message."""

    format: int = snapshot.FORMAT
    kind: Kind
    writer: str
    part: int
    parts: int
    replaces: bool = False
    """Set on a restored snapshot, which readers must load whatever they have read before."""


class _Purged(Exception):
    """The messages that the reader was about to read have been purged."""


class Log:
    """Reads and writes the log, and holds the state as of the last record read or written."""

    # The simulation overrides these, in order to run this class in simulated time.
    _new_stream = Stream
    _sleep = staticmethod(asyncio.sleep)
    _gather = staticmethod(asyncio.gather)
    _to_thread: Any = staticmethod(asyncio.to_thread)

    def __init__(self, bus: Bus, snapshot_bytes: int = 4 * limits.MIB) -> None:
        self.trouble: str | None = None
        """Why the current write has not succeeded yet, or None."""
        self._stream = self._new_stream(bus, StreamConfig("VOLERY_LOG", subjects=[_SUBJECT]))
        self._writer = secrets.token_hex(8)
        self._least_backlog = snapshot_bytes
        self.forget()

    async def open(self) -> None:
        await self._stream.open()

    def forget(self) -> None:
        """Drop the state, so that the next `catch_up` reads everything again."""
        self.state = State()
        self._sequence = 0
        self._contributions: list[bytes] = []
        self._backlog = self._snapshot_bytes = 0

    async def catch_up(self) -> None:
        """Read new records and apply them to the state. Raise `unavailable` or `damaged`."""
        while True:
            bounds = await self._stream.bounds()
            if self._sequence and self._sequence not in range(bounds.start - 1, bounds.stop):
                self.forget()
            try:
                async for sequence, message in self._read(bounds):
                    await self._take(sequence, message)
            except _Purged:
                continue
            if bounds.stop > 1 and bounds.start > 1 and not self.state.head.position:
                raise _damaged("it has been written to, but holds no whole record")
            return

    async def try_another_replica(self) -> bool:
        """Drop the state and make another server lead the stream. Return False if there is none."""
        if self._stream.is_replicated:
            self.forget()
            await self._stream.change_leader()
        return self._stream.is_replicated

    async def append(self, batch: Batch) -> None:
        await self._write("batch", encode(batch))

    @property
    def wants_snapshot(self) -> bool:
        """Whether replaying the batches since the last snapshot costs more than loading one."""
        objects = len(self.state.jobs) + len(self.state.nodes)
        cost = self._snapshot_bytes + _COST_OF_AN_OBJECT * objects
        return self._backlog > max(self._least_backlog, cost)

    async def compact(self, *, replaces: bool = False) -> None:
        """Append a snapshot and purge what precedes it. The state must not change meanwhile."""
        first = self._sequence + 1
        payload = await self._to_thread(snapshot.dump, self.state)
        await self._write("snapshot", payload, replaces=replaces)
        with contextlib.suppress(VoleryError):  # The next compaction purges it too.
            await self._stream.purge_before(first)

    async def replace(self, state: State) -> None:
        """Start the log again from `state`. Catch up first, and let no scheduler lead.

        The old log holds until the last part of the new snapshot is stored, so an interruption
        leaves one or the other.
        """
        self.state = state
        await self.compact(replaces=True)

    async def discard(self) -> None:
        """Empty a log that is damaged, since no reader would get past the damage."""
        await self._stream.delete()
        await self._stream.open()
        self.forget()

    async def _read(self, bounds: range) -> AsyncIterator[tuple[int, bytes]]:
        for start in range(max(self._sequence + 1, bounds.start), bounds.stop, _READ_AHEAD):
            window = range(start, min(start + _READ_AHEAD, bounds.stop))
            found = await self._gather(*map(self._stream.get, window))
            for sequence, stored in zip(window, found, strict=True):
                yield sequence, stored.data if stored else await self._ask_again(sequence)

    async def _ask_again(self, sequence: int) -> bytes:
        """Read a missing message again, since a stale server may have answered the first time."""
        for _ in range(_STALE_ANSWERS if self._stream.is_replicated else 1):
            if sequence not in await self._stream.bounds():
                raise _Purged
            if stored := await self._stream.get(sequence):
                return stored.data
            await self._sleep(_RETRY_S)
        raise _damaged(f"message {sequence} is missing")

    async def _take(self, sequence: int, message: bytes) -> None:
        line, _, part = message.partition(b"\n")
        try:
            frame = _Frame.model_validate_json(line)
            snapshot.check_format(frame.format)
            # Part 0 starts a new record, and drops any parts left by a writer that died midway.
            self._contributions = [*self._contributions, part] if frame.part else [part]
            if len(self._contributions) == frame.parts == frame.part + 1:
                await self._fold(frame, b"".join(self._contributions))
                self._contributions = []
        except (ValidationError, KeyError):
            raise _damaged(f"message {sequence} cannot be read by this version") from None
        self._sequence = sequence

    async def _fold(self, frame: _Frame, payload: bytes) -> None:
        self._account_for(frame.kind, payload)
        if frame.kind == "snapshot":
            if frame.replaces or not self.state.head.position:
                self.state = await self._to_thread(snapshot.load, payload)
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
        """Append the message, retrying until it is stored or `Deposed`. Giving up is never safe."""
        while True:
            try:
                self._sequence = await self._put_once(message)
            except VoleryError as error:
                self.trouble = error.message
                await self._sleep(_RETRY_S)
            else:
                self.trouble = None
                return

    async def _put_once(self, message: bytes) -> int:
        try:
            return await self._stream.append(_SUBJECT, message, after=self._sequence)
        except Conflict:
            successor = await self._stream.get(self._sequence + 1)
        if successor and successor.data == message:
            return successor.sequence  # An earlier try was stored after all.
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

"""Sends requests to the store in pieces that suit the link, so that bulk data delays nothing.

Each direction has a window, which `pacing` sizes. A request that fails goes on from the last byte
that arrived, and times out only if no piece gets through. On a fast link a message is one piece.
"""

import asyncio
import contextlib
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from volery import limits
from volery.errors import VoleryError
from volery.transport import pieces
from volery.transport.bus import Bus, check_size
from volery.transport.pacing import GOAL_S, Pacer
from volery.transport.pieces import ReplyPiece, RequestPiece
from volery.transport.retries import Outage, RetryPolicy
from volery.wire import error_in

_FIRST_TRY_S, _MAX_TRY_S = 1.0, 3.0
_FIRST_TIMEOUT_S, _MAX_TIMEOUT_S = 2.0, 15.0
_OVERHEAD_BYTES = 200
"""About what a piece's subjects and headers add to it."""
_SHORT_BYTES = limits.KIB
"""A request may bring back this much of its reply unpaced, and one this short is simply resent."""
_STREAM_BYTES = 32 * limits.KIB
_MAX_RESTARTS = 3


@dataclass(frozen=True)
class Call:
    """One request to the store, and how to send it."""

    subject: str
    request: bytes
    retry_for_s: float
    """How long to keep trying while no byte of it gets through."""
    wait_s: float = 0
    """How long the store may hold the request open on purpose."""
    reply_bytes: int = 0
    """The size of the reply, if the request is short and always gets the same one."""
    is_chunk: bool = False
    """Chunks go one after another, so that little is half done. Other calls go in between."""
    retries_rate_limits: bool = True
    on_moved: Callable[[int], None] = lambda _: None
    """Called with the bytes that have arrived: of the reply if its size is given, else ours."""


class Channel:
    """Carries all of one connection's calls to the store."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.up, self.down = Window(), Window()
        self.outages: defaultdict[str, Outage] = defaultdict(Outage)
        """By subject, since the store may serve one verb and not another."""

    async def exchange(self, call: Call) -> bytes:
        """Return the undecoded reply, or raise the error that the store has answered."""
        check_size(call.request)
        return await _Exchange(self, call).run()

    async def exchange_whole(self, call: Call) -> bytes:
        """As `exchange`, but in one message and unpaced, for a service that takes no pieces."""
        bus, try_s = self.bus, _FIRST_TRY_S
        retries = RetryPolicy(bus, call.retry_for_s)
        while True:
            try:
                timeout_s = call.wait_s + try_s
                reply = await bus.exchange(call.subject, call.request, timeout_s, is_patient=True)
                _raise_if_error(reply)
            except VoleryError as error:
                await retries.pause_after(error)
            else:
                bus.note_answer()
                return reply
            try_s = min(try_s + 0.1, _MAX_TRY_S)


def _raise_if_error(reply: bytes) -> None:
    if error := error_in(reply):
        raise error


class Window:
    """Makes the pieces of one direction wait for room, in the order in which they come."""

    def __init__(self) -> None:
        self.pacer = Pacer()
        self.chunk_turn = asyncio.Lock()
        self._queue = asyncio.Lock()
        self._has_changed = asyncio.Event()

    @property
    def message_bytes(self) -> int:
        """How much of a stream to put in one request, so that it fills the link but ends soon."""
        return max(self.pacer.window(time.monotonic()), _STREAM_BYTES)

    async def take(self, wanted: int) -> "_Room":
        """Wait for room for a piece of up to `wanted` bytes."""
        wanted = min(wanted, pieces.MAX_PIECE_BYTES) + _OVERHEAD_BYTES
        async with self._queue:
            while not (size := self.pacer.allowance(wanted, time.monotonic())):
                self._has_changed.clear()
                await self._has_changed.wait()
            return _Room(self.pacer, size, self._has_changed)


class _Room:
    """The part of a window that one piece holds until it is answered."""

    def __init__(self, pacer: Pacer, size: int, on_release: asyncio.Event) -> None:
        pacer.in_flight += size
        self.pacer = pacer
        self.data_bytes = size - _OVERHEAD_BYTES
        self.in_flight = pacer.in_flight
        self._size = size
        self._on_release = on_release

    def release(self, *_: object) -> None:
        self.pacer.in_flight -= self._size
        self._size = 0
        self._on_release.set()


class _Exchange:
    """Sends one call's request and fetches its reply. Both only ever grow at their ends."""

    def __init__(self, channel: Channel, call: Call) -> None:
        self._channel = channel
        self._call = call
        self._outage = channel.outages[call.subject]
        self._timeout_s = _FIRST_TIMEOUT_S
        self._retries = RetryPolicy(channel.bus, call.retry_for_s)
        self._restarts = 0
        self._is_failing = False
        self._begin()

    def _begin(self) -> None:
        self._id = os.urandom(pieces.ID_BYTES)
        self._sent = self._fetched = 0
        self._reply: list[bytes | memoryview] = []
        self._reply_size = self._call.reply_bytes or -1
        self._is_in_doubt = False

    @property
    def _is_done(self) -> bool:
        return 0 <= self._reply_size <= self._fetched

    async def run(self) -> bytes:
        while not self._is_done:
            await self._outage.turn(self._retries.left_s)
            try:
                await self._move()
            except VoleryError as error:
                if error.code == "rate_limited" and not self._call.retries_rate_limits:
                    raise
                self._is_failing = True
                is_long = len(self._call.request) > _SHORT_BYTES
                self._is_in_doubt = is_long and error.code == "unavailable"
                await self._retries.pause_after(error)
        return b"".join(self._reply)

    async def _move(self) -> None:
        """Send the rest of the request, or fetch the rest of the reply, until a piece fails."""
        call, channel = self._call, self._channel
        if is_fetching := self._reply_size >= 0:
            window, offset, end = channel.down, self._fetched, self._reply_size
        else:  # After a failure, an empty piece finds out what has arrived.
            window, offset = channel.up, self._sent
            end = offset if self._is_in_doubt else len(call.request)
        self._is_in_doubt = False
        flying: deque[tuple[int, asyncio.Task[ReplyPiece]]] = deque()
        try:
            async with window.chunk_turn if call.is_chunk else contextlib.nullcontext():
                while True:
                    room = await window.take(end - offset)
                    piece = self._piece(offset, room.data_bytes, is_fetching)
                    flying.append((offset, task := asyncio.create_task(self._send(piece, room))))
                    task.add_done_callback(room.release)
                    if (offset := offset + room.data_bytes) >= end:
                        break
                    while flying and flying[0][1].done():
                        self._accept(flying[0][0], flying.popleft()[1].result(), is_fetching)
            while flying and not self._is_done:
                self._accept(flying[0][0], await flying.popleft()[1], is_fetching)
        except VoleryError:  # The other pieces are on the link, and must keep their room.
            await asyncio.gather(*(task for _, task in flying), return_exceptions=True)
            raise
        finally:
            for _, task in flying:
                if not task.cancel() and not task.cancelled():
                    task.exception()

    def _piece(self, offset: int, size: int, is_fetching: bool) -> RequestPiece:
        request = self._call.request
        if not is_fetching:
            data = memoryview(request)[offset : offset + size]
            return RequestPiece(self._id, len(request), offset, 0, _SHORT_BYTES, data)
        # With the request in each piece, a store that has just taken over can carry on.
        again = request if self._call.reply_bytes else b""
        return RequestPiece(self._id, len(request), 0, offset, size, again)

    async def _send(self, piece: RequestPiece, room: _Room) -> ReplyPiece:
        call, bus, began_at = self._call, self._channel.bus, time.monotonic()
        timeout_s = self._timeout_s + call.wait_s
        if not self._is_failing:  # The wait for room, behind other calls, is no sign of trouble.
            self._retries.on_progress()
        if call.wait_s and room.pacer is self._channel.up.pacer:  # It waits in the store.
            asyncio.get_running_loop().call_later(GOAL_S, room.release)
        try:
            frame = await bus.exchange(call.subject, piece.encode(), timeout_s, is_patient=True)
        except VoleryError as silence:
            room.pacer.restart()
            self._timeout_s = min(1.5 * (timeout_s - call.wait_s), _MAX_TIMEOUT_S)
            self._outage.on_unavailable(silence)
            raise
        self._check(frame)
        answer, now = ReplyPiece.decode(frame), time.monotonic()
        room.pacer.on_delivered(room.in_flight, now - began_at - answer.held_s, now)
        return answer

    def _check(self, reply: bytes) -> None:
        """Raise the reply's error if it is one, and note whether the store is serving."""
        try:
            _raise_if_error(reply)
        except VoleryError as error:
            if error.code == "unavailable":
                self._outage.on_unavailable(error)
            else:
                self._outage.on_answer()
            raise
        self._outage.on_answer()
        self._channel.bus.note_answer()

    def _accept(self, offset: int, answer: ReplyPiece, is_fetching: bool) -> None:
        """Take in the answer to the piece that began at `offset`. Answers come here in order."""
        before = self._sent + self._fetched
        if answer.received < self._sent or (is_fetching and answer.size < 0):
            self._start_again()
        self._sent = answer.received
        if answer.size >= 0 and self._fetched == (offset if is_fetching else 0):
            self._reply.append(answer.data)
            self._fetched, self._reply_size = self._fetched + len(answer.data), answer.size
        if self._sent + self._fetched > before:
            self._is_failing = False
            self._retries.on_progress()
            self._call.on_moved(self._fetched if self._call.reply_bytes else self._sent)

    def _start_again(self) -> None:
        """Begin anew with a store that has forgotten the call, as after a failover."""
        self._restarts += 1
        if self._restarts <= _MAX_RESTARTS:
            self._retries.on_progress()
        else:
            self._retries.give_up()
        self._begin()
        raise VoleryError("unavailable", "the store keeps losing what is sent to it")

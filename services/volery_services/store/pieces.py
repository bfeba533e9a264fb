"""Joins requests that arrive in pieces, and hands their replies out in pieces.

It keeps them only in memory. A client whose message is forgotten sends that one message again.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from volery import limits
from volery.errors import VoleryError
from volery.runtime import clock
from volery.runtime.fairness import FairCapacity, sender_of
from volery.transport import pieces
from volery.transport.pieces import ReplyPiece, RequestPiece
from volery.wire import Message, encode

Answer = Callable[[str, bytes], Awaitable[Message | bytes | None]]
_Key = tuple[str, bytes]

_ABANDONED_S = 60.0
_ENTRY_BYTES = limits.KIB
_FINISHED_BYTES = 4 * limits.MIB
_RETRIED = ("unavailable", "rate_limited")


@dataclass(slots=True)
class _Exchange:
    size: int
    used_at: float = 0
    request: bytearray = field(default_factory=bytearray)
    received: int = 0
    reply: bytes | None = None
    served: int = 0
    reserved: int = 0
    answering: asyncio.Lock = field(default_factory=asyncio.Lock)


class PieceServer:
    def __init__(self, max_bytes: int = limits.PIECES_BYTES) -> None:
        self._room = FairCapacity(max_bytes, "messages on their way in pieces")
        self._open: OrderedDict[_Key, _Exchange] = OrderedDict()
        self._finished: OrderedDict[_Key, _Exchange] = OrderedDict()
        """The latest exchanges that are over, in case a last answer does not arrive."""
        self._finished_bytes = 0

    def around(self, answer: Answer) -> Answer:
        """Return a handler that takes both pieces and whole requests, and passes on whole ones."""
        return partial(self._answer, answer)

    async def _answer(self, answer: Answer, subject: str, payload: bytes) -> Message | bytes | None:
        if not payload.startswith(pieces.MARK):
            return await answer(subject, payload)
        piece, began_at = RequestPiece.decode(payload), clock.now()
        key = subject, piece.id
        if not (exchange := self._receive(key, piece, began_at)):
            return ReplyPiece(0, 0).encode()
        if exchange.received < exchange.size:
            return ReplyPiece(0, exchange.received).encode()
        if (reply := await self._reply_to(key, exchange, piece, answer)) is None:
            return None
        data = memoryview(reply)[piece.reply_offset :][: piece.reply_limit]
        exchange.served += len(data)
        if exchange.served >= len(reply):
            self._finish(key)
        return ReplyPiece(clock.now() - began_at, exchange.size, len(reply), data).encode()

    def _receive(self, key: _Key, piece: RequestPiece, now: float) -> _Exchange | None:
        """Add the piece to its request, unless it leaves a gap. Return None for an unknown one."""
        while self._open and now - next(iter(self._open.values())).used_at > _ABANDONED_S:
            self._drop(next(iter(self._open)))
        if exchange := self._finished.get(key):
            return exchange
        if not (exchange := self._open.get(key)):
            if piece.offset or (piece.size and not piece.data):
                return None
            self._open[key] = exchange = _Exchange(piece.size)
            if len(piece.data) < piece.size:
                self._reserve(key, exchange, piece.size)
        elif piece.size != exchange.size:
            raise VoleryError("invalid", "the pieces of a request differ in its size")
        self._open.move_to_end(key)
        exchange.used_at = now
        if 0 <= (known := exchange.received - piece.offset) < len(piece.data):
            exchange.request += piece.data[known:]
            exchange.received = len(exchange.request)
        return exchange

    async def _reply_to(
        self, key: _Key, exchange: _Exchange, piece: RequestPiece, answer: Answer
    ) -> bytes | None:
        """Return the reply. Only the first piece to get here calls the handler, unless it fails."""
        async with exchange.answering:
            if exchange.reply is not None:
                return exchange.reply
            is_kept = False
            try:
                if (found := await answer(key[0], bytes(exchange.request))) is None:
                    return None
                reply = found if isinstance(found, bytes) else encode(found)
                if len(reply) > limits.MESSAGE_BYTES:
                    raise VoleryError("too_large", "the reply is over the bus's limit of 1 MiB")
                if piece.reply_offset or piece.reply_limit < len(reply):
                    self._reserve(key, exchange, len(reply))
                exchange.reply, exchange.request, is_kept = reply, bytearray(), True
            except VoleryError as error:
                is_kept = bool(exchange.reserved) and error.code in _RETRIED
                raise
            finally:
                if not is_kept:
                    self._drop(key)
            return reply

    def _reserve(self, key: _Key, exchange: _Exchange, size: int) -> None:
        """Count the bytes that the exchange holds between pieces, or drop it and raise."""
        if self._open.get(key) is not exchange:
            return
        try:
            self._room.take(sender_of(key[0]), size + _ENTRY_BYTES)
        except VoleryError as error:
            self._drop(key)
            raise VoleryError("rate_limited", error.message) from None
        exchange.reserved += size + _ENTRY_BYTES

    def _drop(self, key: _Key) -> _Exchange | None:
        if (exchange := self._open.pop(key, None)) and exchange.reserved:
            self._room.leave(sender_of(key[0]), exchange.reserved)
        return exchange

    def _finish(self, key: _Key) -> None:
        if (exchange := self._drop(key)) and exchange.reserved:
            exchange.reserved = len(exchange.reply or b"") + _ENTRY_BYTES
            self._finished[key] = exchange
            self._finished_bytes += exchange.reserved
        while self._finished_bytes > _FINISHED_BYTES:
            self._finished_bytes -= self._finished.popitem(last=False)[1].reserved

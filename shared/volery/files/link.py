"""Sends a user's or a node's requests to the store, with retries and flow control."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Self

from volery.errors import VoleryError
from volery.files.blobs import Progress, unwatched
from volery.messages import subjects
from volery.messages.verbs import Q, Verb
from volery.transport.bus import Bus
from volery.transport.connection import Connection, RetryPolicy
from volery.wire import M, Message, Request, build, decode_reply

_FIRST_TIMEOUT_S, _MAX_TIMEOUT_S = 2.0, 15.0
_MAX_WINDOW = 8
_FAST_CHUNK_S = 0.4


class ChunkWindow:
    """Limits a connection's chunks in flight, and shrinks on a slow link so that pings survive."""

    def __init__(self) -> None:
        self.last_chunk_s = 0.0
        """The seconds that the latest chunk took."""
        self.large_upload_lock = asyncio.Lock()
        self._width = 1
        self._in_flight = 0
        self._waiting = 0
        self._queue = asyncio.Lock()
        self._slot_freed = asyncio.Event()

    @property
    def per_transfer(self) -> int:
        """How many chunks one transfer may have pending: only one if many others are waiting."""
        return 1 if self._waiting >= _MAX_WINDOW else self._width

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold one of the window's slots for a chunk, and then resize the window by its speed."""
        self._waiting += 1
        try:
            async with self._queue:
                while self._in_flight >= self._width:
                    self._slot_freed.clear()
                    await self._slot_freed.wait()
        finally:
            self._waiting -= 1
        self._in_flight += 1
        began_at = time.monotonic()
        try:
            yield
        finally:
            self._in_flight -= 1
            self.last_chunk_s = time.monotonic() - began_at
            width = self._width + 1 if self.last_chunk_s < _FAST_CHUNK_S else self._width // 2
            self._width = min(max(width, 1), _MAX_WINDOW)
            self._slot_freed.set()


@dataclasses.dataclass(frozen=True)
class StoreLink:
    """A client of the store. Requests are idempotent, so each is retried for `retry_for_s`."""

    bus: Bus
    subject_of: Callable[[str], str]
    retry_for_s: float
    window: ChunkWindow = dataclasses.field(default_factory=ChunkWindow)
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `ForRank`, which are added to each request that is made for a rank."""
    progress: Progress = unwatched
    """Called as each blob is sent or fetched through this link."""

    @classmethod
    def of_user(cls, bus: Bus, retry_for_s: float) -> Self:
        return cls(bus, partial(subjects.api, bus.credential.user), retry_for_s)

    @classmethod
    async def over(cls, connection: Connection) -> Self:
        return cls.of_user(await connection.open(), connection.retry_for_s)

    @classmethod
    def of_node(cls, bus: Bus, retry_for_s: float, node: str) -> Self:
        return cls(bus, partial(subjects.from_node, node), retry_for_s)

    def for_rank(self, token: str, rank: int) -> Self:
        return dataclasses.replace(self, identity={"token": token, "rank": rank})

    def request(self, model: type[Request], /, **fields: object) -> bytes:
        request = build(model, **self.identity, **fields)
        return request.model_dump_json(exclude_defaults=True).encode()

    async def ask(self, verb: Verb[Q, M], request: Q | bytes) -> M:
        return decode_reply(verb.reply, await self.exchange(verb, request))

    async def exchange(self, verb: Verb[Q, Any], request: Q | bytes) -> bytes:
        """Send a request and return the undecoded reply. Raise if the reply is an error."""
        retry = RetryPolicy(self.bus, self.retry_for_s)
        timeout_s = min(_FIRST_TIMEOUT_S + self.window.last_chunk_s, _MAX_TIMEOUT_S)
        while True:
            try:
                reply = await self.bus.exchange(self.subject_of(verb.name), request, timeout_s)
                if reply.startswith(b'{"error":'):
                    decode_reply(Message, reply)
            except VoleryError as error:
                await retry.pause_after(error)
            else:
                self.bus.note_answer()
                return reply
            timeout_s = min(1.5 * timeout_s, _MAX_TIMEOUT_S)

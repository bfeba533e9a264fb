"""A user's or a node's way to the store."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Self

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.verbs import Q, Verb
from volery.transport.bus import Bus
from volery.transport.connection import Connection
from volery.transport.retry import RetryPolicy
from volery.wire import M, Message, Request, build, decode_reply

_FIRST_TRY_S, _LONGEST_TRY_S = 2.0, 15.0
_WIDEST_WINDOW = 8
_BRISK_S = 0.4


class Window:
    """Bounds a connection's chunks in flight. It narrows on a slow link, or pings would fail."""

    def __init__(self) -> None:
        self.last_s = 0.0
        """How long the latest chunk took."""
        self.long_upload = asyncio.Lock()
        self._width = 1
        self._flying = 0
        self._waiting = 0
        self._queue = asyncio.Lock()
        self._landed = asyncio.Event()

    @property
    def share(self) -> int:
        """How far one transfer may run ahead. With many at once, each holds one chunk."""
        return 1 if self._waiting >= _WIDEST_WINDOW else self._width

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            async with self._queue:
                while self._flying >= self._width:
                    self._landed.clear()
                    await self._landed.wait()
        finally:
            self._waiting -= 1
        self._flying += 1
        began_at = time.monotonic()
        try:
            yield
        finally:
            self._flying -= 1
            self.last_s = time.monotonic() - began_at
            width = self._width + 1 if self.last_s < _BRISK_S else self._width // 2
            self._width = min(max(width, 1), _WIDEST_WINDOW)
            self._landed.set()


@dataclasses.dataclass(frozen=True)
class StoreLink:
    """Every request to the store may be repeated, so each is, until `patience_s` is over."""

    bus: Bus
    subject_of: Callable[[str], str]
    patience_s: float
    window: Window = dataclasses.field(default_factory=Window)
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `ForRank`."""

    @classmethod
    def of_user(cls, bus: Bus, patience_s: float) -> Self:
        return cls(bus, partial(subjects.api, bus.credential.user), patience_s)

    @classmethod
    async def over(cls, connection: Connection) -> Self:
        return cls.of_user(await connection.open(), connection.patience_s)

    @classmethod
    def of_node(cls, bus: Bus, patience_s: float, node: str) -> Self:
        return cls(bus, partial(subjects.from_node, node), patience_s)

    def for_rank(self, token: str, rank: int) -> Self:
        return dataclasses.replace(self, identity={"token": token, "rank": rank})

    def request(self, model: type[Request], /, **fields: object) -> bytes:
        request = build(model, **self.identity, **fields)
        return request.model_dump_json(exclude_defaults=True).encode()

    async def ask(self, verb: Verb[Q, M], request: Q | bytes) -> M:
        return decode_reply(verb.reply, await self.exchange(verb, request))

    async def exchange(self, verb: Verb[Q, Any], request: Q | bytes) -> bytes:
        """The answer as it came, unless it is an error."""
        resending = RetryPolicy(self.bus, self.patience_s)
        try_s = min(_FIRST_TRY_S + self.window.last_s, _LONGEST_TRY_S)
        while True:
            try:
                answer = await self.bus.exchange(self.subject_of(verb.name), request, try_s)
                if answer.startswith(b'{"error":'):
                    decode_reply(Message, answer)
            except VoleryError as error:
                await resending.pause_after(error)
            else:
                self.bus.note_answer()
                return answer
            try_s = min(1.5 * try_s, _LONGEST_TRY_S)

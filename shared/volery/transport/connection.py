"""A user's connection to the bus. It is made on first use, and resends through a failover."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.verbs import Q, Verb
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery.transport.retry import RetryPolicy
from volery.wire import M

_FIRST_TRY_S, _LONGEST_TRY_S = 1.0, 3.0


class Connection:
    def __init__(self, credential: Credential, patience_s: float) -> None:
        self._credential = credential
        self.patience_s = patience_s
        self._bus: Bus | None = None
        self._connecting = asyncio.Lock()

    async def open(self) -> Bus:
        async with self._connecting:
            self._bus = self._bus or await Bus.connect(self._credential, "client")
        return self._bus

    async def close(self) -> None:
        if bus := self._bus:
            self._bus = None
            await bus.close()

    async def ask(
        self,
        verb: Verb[Q, M],
        request: Q | bytes,
        wait_s: float = 0,
        patience_s: float | None = None,
    ) -> M:
        """Send a request until it is answered. The service may take `wait_s` to answer."""
        bus = self._bus or await self.open()
        subject = subjects.api(self._credential.user, verb.name)
        resending = RetryPolicy(bus, patience_s or self.patience_s)
        try_s = _FIRST_TRY_S
        while True:
            try:
                answer = await bus.request(subject, request, verb.reply, wait_s + try_s)
            except VoleryError as error:
                await resending.pause_after(error)
            else:
                bus.note_answer()
                return answer
            try_s = min(try_s + 0.1, _LONGEST_TRY_S)

    async def pages(self, verb: Verb[Q, M], request: Q) -> AsyncIterator[M]:
        """Yield each page of a verb whose request and reply have a `cursor`."""
        while True:
            page: Any = await self.ask(verb, request)
            yield page
            if page.cursor is None:
                return
            request = request.model_copy(update={"cursor": page.cursor})

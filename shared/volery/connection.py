"""A user's connection to the bus. It is made on first use, and resends through a failover."""

import asyncio
from typing import TYPE_CHECKING

from volery import subjects
from volery.bus import Bus
from volery.errors import VoleryError
from volery.home import Credential
from volery.resending import Resending
from volery.wire import M, Message

if TYPE_CHECKING:
    from volery.files.link import StoreLink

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

    async def store(self) -> "StoreLink":
        from volery.files.link import StoreLink

        return StoreLink.of_user(await self.open(), self.patience_s)

    async def ask(
        self,
        verb: str,
        request: Message | bytes,
        reply: type[M],
        wait_s: float = 0,
        patience_s: float | None = None,
    ) -> M:
        """`wait_s` is how long the service may hold the request before it answers."""
        bus = self._bus or await self.open()
        subject = subjects.api(self._credential.user, verb)
        resending = Resending(bus, patience_s or self.patience_s)
        try_s = _FIRST_TRY_S
        while True:
            try:
                answer = await bus.request(subject, request, reply, wait_s + try_s)
            except VoleryError as error:
                await resending.pause_after(error)
            else:
                bus.note_answer()
                return answer
            try_s = min(try_s + 0.1, _LONGEST_TRY_S)

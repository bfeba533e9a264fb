"""A user's connection to the bus, which sends each request until it is answered."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from volery.messages import subjects
from volery.messages.verbs import Q, Verb
from volery.transport.bus import Bus
from volery.transport.channel import Call, Channel
from volery.transport.home import Credential
from volery.wire import M, decode_reply, encode


class Connection:
    """Connects on first use, and retries unanswered requests for `retry_for_s`."""

    def __init__(self, credential: Credential, retry_for_s: float) -> None:
        self.credential = credential
        self.retry_for_s = retry_for_s
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()

    async def open(self) -> Bus:
        return (await self.channel()).bus

    async def channel(self) -> Channel:
        """Return the channel that paces all of this connection's requests to the store."""
        async with self._connecting:
            self._channel = self._channel or Channel(await Bus.connect(self.credential, "client"))
        return self._channel

    async def close(self) -> None:
        if channel := self._channel:
            self._channel = None
            await channel.bus.close()

    async def ask(
        self,
        verb: Verb[Q, M],
        request: Q | bytes,
        wait_s: float = 0,
        retry_for_s: float | None = None,
    ) -> M:
        """Send a request until it is answered. The service may hold it open for `wait_s`."""
        channel = self._channel or await self.channel()
        subject = subjects.api(self.credential.user, verb.name)
        payload = request if isinstance(request, bytes) else encode(request)
        call = Call(subject, payload, retry_for_s or self.retry_for_s, wait_s)
        send = channel.exchange if verb.takes_pieces else channel.exchange_whole
        return decode_reply(verb.reply, await send(call))

    async def pages(
        self, verb: Verb[Q, M], request: Q, retry_for_s: float | None = None
    ) -> AsyncIterator[M]:
        """Yield each page of a verb whose request and reply have a `cursor`."""
        while True:
            page: Any = await self.ask(verb, request, 0, retry_for_s)
            yield page
            if page.cursor is None:
                return
            request = request.model_copy(update={"cursor": page.cursor})

"""A user's connection to the bus, and the policy by which failed requests are sent again."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from typing import Any

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.verbs import Q, Verb
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery.wire import M

_FIRST_TRY_S, _MAX_TRY_S = 1.0, 3.0
_AFTER_SILENCE_S = 0.2
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.05, 2.0
_MAX_RATE_LIMITED_S = 900.0


class RetryPolicy:
    """Decides whether and when one request is sent again.

    Silence is retried for `retry_for_s`. A rate limit shows that the service is alive, so it
    restarts that time, and is retried with backoff for up to 15 minutes.
    """

    def __init__(self, bus: Bus, retry_for_s: float) -> None:
        self._bus = bus
        self._retry_for_s = retry_for_s
        self._began_at = self._heard_at = time.monotonic()
        self._backoff_s = _FIRST_BACKOFF_S

    async def pause_after(self, error: VoleryError) -> None:
        """Sleep until the next try is due, or raise the error if it must not be retried."""
        now = time.monotonic()
        if error.code == "unavailable" and now < self._heard_at + self._retry_for_s:
            self._bus.note_silence()
            await asyncio.sleep(_AFTER_SILENCE_S)
        elif error.code == "rate_limited" and now < self._began_at + _MAX_RATE_LIMITED_S:
            self._bus.note_answer()
            await asyncio.sleep(random.uniform(0.5, 1.5) * self._backoff_s)
            self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)
            self._heard_at = time.monotonic()
        else:
            raise error


class Connection:
    """Connects on first use, and retries unanswered requests for `retry_for_s`."""

    def __init__(self, credential: Credential, retry_for_s: float) -> None:
        self.credential = credential
        self.retry_for_s = retry_for_s
        self._bus: Bus | None = None
        self._connecting = asyncio.Lock()

    async def open(self) -> Bus:
        async with self._connecting:
            self._bus = self._bus or await Bus.connect(self.credential, "client")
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
        retry_for_s: float | None = None,
    ) -> M:
        """Send a request until it is answered. The service may hold it open for `wait_s`."""
        bus = self._bus or await self.open()
        subject = subjects.api(self.credential.user, verb.name)
        retries = RetryPolicy(bus, retry_for_s or self.retry_for_s)
        try_s = _FIRST_TRY_S
        while True:
            try:
                answer = await bus.request(subject, request, verb.reply, wait_s + try_s)
            except VoleryError as error:
                await retries.pause_after(error)
            else:
                bus.note_answer()
                return answer
            try_s = min(try_s + 0.1, _MAX_TRY_S)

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

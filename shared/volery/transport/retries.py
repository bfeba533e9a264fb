"""Decides when a failed request is sent again."""

import asyncio
import contextlib
import random
import time

from volery.errors import VoleryError
from volery.transport.bus import Bus

_AFTER_SILENCE_S = 0.2
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.05, 2.0
_MAX_RATE_LIMITED_S = 900.0
_PAUSE_PER_OUTAGE = 0.1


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

    @property
    def left_s(self) -> float:
        """How much longer silence is retried."""
        return self._heard_at + self._retry_for_s - time.monotonic()

    def on_progress(self) -> None:
        """Start counting anew, since a part of the request has got through."""
        self._began_at = self._heard_at = time.monotonic()
        self._backoff_s = _FIRST_BACKOFF_S

    def give_up(self) -> None:
        self._retry_for_s = 0

    async def pause_after(self, error: VoleryError) -> None:
        """Sleep until the next try is due, or raise the error if it must not be retried."""
        now = time.monotonic()
        if error.code == "unavailable" and self.left_s > 0:
            self._bus.note_silence()
            await asyncio.sleep(_AFTER_SILENCE_S)
        elif error.code == "rate_limited" and now < self._began_at + _MAX_RATE_LIMITED_S:
            self._bus.note_answer()
            await asyncio.sleep(random.uniform(0.5, 1.5) * self._backoff_s)
            self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)
            self._heard_at = time.monotonic()
        else:
            raise error


class Outage:
    """Lets one request at a time try a service that is away, and all of them once it answers.

    So an outage costs a try every few seconds, however many requests wait for its end.
    """

    def __init__(self) -> None:
        self.error: VoleryError | None = None
        """Why the latest request failed, or None if it was answered."""
        self._began_at = self._tried_at = 0.0
        self._queue = asyncio.Lock()
        self._is_over = asyncio.Event()

    def on_answer(self) -> None:
        self.error = None
        self._is_over.set()

    def on_unavailable(self, error: VoleryError) -> None:
        if not self.error:
            self._began_at = self._tried_at = time.monotonic()
            self._is_over.clear()
        self.error = error

    async def turn(self, within_s: float) -> None:
        """Wait until a request may be sent. After `within_s`, raise the latest request's error."""
        if not (error := self.error):
            return
        try:
            async with asyncio.timeout(within_s), self._queue:
                pause_s = _PAUSE_PER_OUTAGE * (self._tried_at - self._began_at)
                due_at = self._tried_at + min(max(pause_s, _AFTER_SILENCE_S), _MAX_BACKOFF_S)
                if self.error and (left_s := due_at - time.monotonic()) > 0:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(left_s):
                            await self._is_over.wait()
                self._tried_at = time.monotonic()
        except TimeoutError:
            if self.error:
                raise VoleryError(error.code, error.message) from None

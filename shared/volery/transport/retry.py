"""When a request that was not served is sent again, and when it is given up."""

import asyncio
import random
import time

from volery.errors import VoleryError
from volery.transport.bus import Bus

_AFTER_SILENCE_S = 0.2
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 2.0
_LONGEST_HELD_BACK_S = 900.0


class RetryPolicy:
    """For one request. A service that holds its sender back is alive, so that costs no patience."""

    def __init__(self, bus: Bus, patience_s: float) -> None:
        self._bus = bus
        self._patience_s = patience_s
        self._began_at = self._heard_at = time.monotonic()
        self._backoff_s = _FIRST_BACKOFF_S

    async def pause_after(self, error: VoleryError) -> None:
        """Return when it is time for the next try, or raise the error."""
        now = time.monotonic()
        if error.code == "unavailable" and now < self._heard_at + self._patience_s:
            self._bus.note_silence()
            await asyncio.sleep(_AFTER_SILENCE_S)
        elif error.code == "rate_limited" and now < self._began_at + _LONGEST_HELD_BACK_S:
            self._bus.note_answer()
            await asyncio.sleep(random.uniform(0.5, 1.5) * self._backoff_s)
            self._backoff_s = min(2 * self._backoff_s, _LONGEST_BACKOFF_S)
            self._heard_at = time.monotonic()
        else:
            raise error

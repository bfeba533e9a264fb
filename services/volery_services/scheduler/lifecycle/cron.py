"""Finds the times that a cron expression names in a time zone.

As in Debian's cron, a fixed time that a change of the clocks skips is due right after it, and one
that comes twice is due the first time. With `*` for the hour or minute, ticks go by the clock.
"""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from volery.errors import VoleryError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def next_tick(cron: str, timezone: str, after: float) -> float:
    for tick in _ticks(cron, timezone, after, reverse=False):
        if tick.timestamp() > after:  # In an hour that comes twice, the first may be long past.
            return tick.timestamp()
    raise VoleryError("invalid", "cron: it names no time that will come")


def latest_tick(cron: str, timezone: str, due_at: float, now: float) -> float:
    """Return the last tick up to `now`, given that there was one at `due_at`."""
    ticks = (tick.timestamp() for tick in _ticks(cron, timezone, int(now) + 1, reverse=True))
    return max(next((at for at in ticks if at <= now), due_at), due_at)


def _ticks(cron: str, timezone: str, start: float, *, reverse: bool) -> CronSim:
    try:
        zone = ZoneInfo(timezone)
    except (KeyError, ValueError, OSError):
        raise VoleryError("invalid", "timezone: expected a name such as Europe/Paris") from None
    try:
        expression = _NICKNAMES.get(cron.strip(), cron)
        return CronSim(expression, datetime.fromtimestamp(start, zone), reverse)
    except (CronSimError, ValueError) as error:
        expected = "expected minute, hour, day, month and weekday, as in '30 2 * * 1-5'"
        raise VoleryError("invalid", f"cron: {str(error).lower()}; {expected}") from None

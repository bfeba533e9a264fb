"""Finds the times that a cron expression names in a time zone.

As in Debian's cron, a fixed time that a change of the clocks skips is due right after it, and one
that comes twice is due the first time. With `*` for the hour or minute, ticks go by the clock.
"""

import functools
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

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
    latest = max(next((at for at in ticks if at <= now), due_at), due_at)
    # Going backwards from the second pass of a repeated hour misses the rest of the first.
    while (following := next_tick(cron, timezone, latest)) <= now:
        latest = following
    return latest


def _ticks(cron: str, timezone: str, start: float, *, reverse: bool) -> CronSim:
    if not (name := _zone_names().get(timezone.casefold())):
        raise VoleryError("invalid", "timezone: expected a name such as Europe/Paris")
    try:
        expression = _NICKNAMES.get(cron.strip(), cron)
        return CronSim(expression, datetime.fromtimestamp(start, ZoneInfo(name)), reverse)
    except (CronSimError, ValueError) as error:
        expected = "expected minute, hour, day, month and weekday, as in '30 2 * * 1-5'"
        raise VoleryError("invalid", f"cron: {str(error).lower()}; {expected}") from None


@functools.cache
def _zone_names() -> dict[str, str]:
    """Return the names by their lower case, except for the one that differs between machines."""
    return {name.casefold(): name for name in available_timezones() - {"localtime"}}

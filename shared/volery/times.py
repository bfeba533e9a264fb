"""Parses points in time: when a job may begin, and from when to read the feed or the audit."""

import contextlib
from datetime import UTC, date, datetime, time, timedelta

from volery.units import parse_duration

_UNIX_SECONDS = range(1_000_000_000, 10_000_000_000)
"""A number outside this range is more likely a delay, or a time in milliseconds."""
_EXPECTED = (
    "expected a delay such as +10m, a time such as 2030-01-31T16:00:00Z, "
    "or Unix seconds (not milliseconds)"
)
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}


def canonical_begin(value: object) -> str:
    """Return a delay as `+600s`, or a time in ISO 8601 and UTC.

    A delay stays one, so that a job which is sent again under its key is the same job.
    """
    if isinstance(when := _parse(value), timedelta):
        return f"+{when.total_seconds():.0f}s"
    if when.tzinfo is None:
        raise ValueError("give the time's offset, such as Z or +01:00")
    if int(when.timestamp()) not in _UNIX_SECONDS:
        raise ValueError("the year is out of range")
    return when.astimezone(UTC).isoformat()


def begin_time(begin: str, submitted_at: float) -> float:
    """Return the Unix time that a result of `canonical_begin` stands for."""
    if begin.startswith("+"):
        return submitted_at + float(begin.removesuffix("s"))
    return datetime.fromisoformat(begin).timestamp()


def localised(value: object, now: datetime, *, is_past: bool = False) -> object:
    """Give this machine's offset to a time that has none, and return anything else as it is.

    `now` has no offset either. A time of day is its next occurrence, or with `is_past` its last.
    """
    when = value
    text = value.strip() if isinstance(value, str) else ""
    day, _, clock = text.lower().partition(" ")
    if day in _DAYS:
        with contextlib.suppress(ValueError):
            at = time.fromisoformat(clock.zfill(5)) if clock else time()
            when = datetime.combine(now.date() + timedelta(_DAYS[day]), at)
    elif ":" in text[1:3]:
        with contextlib.suppress(ValueError):
            when = datetime.combine(now.date(), time.fromisoformat(text.zfill(5)))
            if (when.timestamp() > now.timestamp()) == is_past:
                when += timedelta(-1 if is_past else 1)
    elif isinstance(value, str | date):
        with contextlib.suppress(ValueError):
            when = _parse(value)
    if not isinstance(when, datetime):
        return value
    return when.astimezone() if 1970 < when.year < 9999 else when


def parse_since(value: object, now: datetime) -> float:
    """Return the Unix time for a duration before `now`, such as `2h`, or for a time."""
    try:
        when = _parse(localised(value, now, is_past=True))
    except ValueError:
        raise ValueError("expected a duration such as 2h, a date, or a time") from None
    if isinstance(when, timedelta):
        return now.timestamp() - when.total_seconds()
    return max(when.replace(tzinfo=when.tzinfo or UTC).timestamp(), 0)


def format_utc(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _parse(value: object) -> datetime | timedelta:
    if isinstance(value, datetime):
        return value
    if isinstance(value, timedelta):
        return parse_duration(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float | date) or value == "":
        raise ValueError(_EXPECTED)
    text = str(value).strip().removeprefix("now")
    if text.replace(".", "", 1).isdecimal():
        if not _UNIX_SECONDS.start <= float(text) < _UNIX_SECONDS.stop:
            raise ValueError(_EXPECTED)
        return datetime.fromtimestamp(float(text), UTC)
    try:
        if text.startswith("+") or ("-" not in text and ":" not in text):
            return parse_duration(text.removeprefix("+") if text else 0)
        return datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(_EXPECTED) from None

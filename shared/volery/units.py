"""Parses and formats sizes, rates and durations."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from volery import limits

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-zµμ]*)\s*", re.ASCII)
_RATE = re.compile(r"(\S+?)\s*([kmgt]?)(bit|b)?(?:ps|/s)?", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,9})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)

_MOST_CHARACTERS = 100
"""The patterns above take quadratic time on some texts."""

_BYTES_IN = {"b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS_IN = {
    spelling: Decimal(seconds)
    for seconds, spellings in {
        "0.000001": "us µs μs",
        "0.001": "ms",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
    }.items()
    for spelling in spellings.split()
}


class Size(int):
    """A number of bytes. The type tells it from a bare number, which users give in MiB."""

    def __str__(self) -> str:
        for unit in ("TiB", "GiB", "MiB", "KiB"):
            if self >= (scale := _BYTES_IN[unit.lower()]):
                return f"{round(self / scale, 1):g} {unit}"
        return f"{int(self)} B"


class Rate(int):
    """A number of bits per second."""

    def __str__(self) -> str:
        power = min((len(f"{int(self)}") - 1) // 3, 4)
        return f"{round(self / 1000**power, 1):g} {' kMGT'[power].strip()}bit/s"


def parse_size(value: object) -> Size:
    """Read `512M`, `2.5G` or `16gb`. As in Slurm, units are binary and a bare number is MiB."""
    if isinstance(value, Size):
        return value
    match = _QUANTITY.fullmatch(_text_of(value))
    if not match or (match[2] or "m") not in _BYTES_IN:
        raise ValueError("expected a size such as 512M or 2.5G")
    size = Size(Decimal(match[1]) * _BYTES_IN[match[2] or "m"])
    if size > limits.AMOUNT:
        raise ValueError("the size is larger than any machine's")
    return size


def parse_rate(value: object) -> Rate:
    """Read `10G`, `500Mbit` or `125MB/s`. Units are decimal, and a bare number is Mbit/s."""
    if isinstance(value, Rate):
        return value
    match = _RATE.fullmatch(_text_of(value))
    if not match or not (number := _QUANTITY.fullmatch(match[1])) or number[2]:
        raise ValueError("expected a rate such as 500Mbit, 10Gbit or 125MB/s")
    power = " kmgt".index(match[2] or (" " if match[3] else "m"))
    is_in_bytes = match[3] == "b" and "B" in str(value)
    rate = Rate(Decimal(match[1]) * 1000**power * (8 if is_in_bytes else 1))
    if rate > limits.AMOUNT:
        raise ValueError("the rate is higher than any network's")
    return rate


def parse_duration(value: object, bare_unit: str | None = "s") -> timedelta:
    """Read `90m`, `1h30m`, `500us`, or one of Slurm's forms, such as `1-12:00:00`."""
    if isinstance(value, timedelta):
        seconds = Decimal(value.total_seconds())
    elif (clock := _CLOCK.fullmatch(text := _text_of(value))) and not text.isdigit():
        seconds = _clock_seconds(*clock.groups())
    else:
        seconds = _sum_of_quantities(text, bare_unit)
    if not 0 <= seconds <= limits.DURATION_S:
        raise ValueError("the duration must be between zero and ten years")
    return timedelta(seconds=float(seconds))


def format_seconds(seconds: float) -> str:
    """Format a duration for people: `850 us`, `4.2 s`, `3 h 05 min`."""
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} us"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 60:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours:02} h"
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"


def _text_of(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("expected a number, or text with a unit")
    text = (f"{value:f}" if isinstance(value, float) else str(value)).strip().lower()
    if len(text) > _MOST_CHARACTERS:
        raise ValueError("expected a number with a unit, and this is too long for one")
    if text.startswith("-"):
        raise ValueError("must not be negative")
    return text


def _clock_seconds(days: str | None, *fields: str | None) -> Decimal:
    given = [int(field) for field in fields if field is not None]
    scales = (3600, 60, 1) if days or len(given) == 3 else (60, 1)
    seconds = sum(field * scale for field, scale in zip(given, scales, strict=False))
    return Decimal(int(days or 0) * 86400 + seconds)


def _sum_of_quantities(text: str, bare_unit: str | None) -> Decimal:
    parts = _QUANTITY.findall(text)
    if len(parts) == 1 and not parts[0][1]:
        parts = [(parts[0][0], bare_unit)]
    if not parts or _QUANTITY.sub("", text) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError("expected a duration with its unit, such as 500us, 5ms, 30s or 1h30m")
    return sum((Decimal(number) * _SECONDS_IN[unit] for number, unit in parts), Decimal())


_SIZE_AS_TEXT = PlainSerializer(lambda size: f"{int(size)}B", str, when_used="json")
_DURATION_AS_TEXT = PlainSerializer(
    lambda span: f"{span.total_seconds():f}".rstrip("0").rstrip(".") + "s", str, when_used="json"
)
_RATE_AS_TEXT = PlainSerializer(lambda rate: f"{int(rate)}bit", str, when_used="json")
_AS_TYPED = WithJsonSchema({"type": ["string", "number"], "minimum": 0})


def _stored_amount(kind: type[int], unit: str) -> PlainValidator:
    return PlainValidator(lambda it: kind(it.removesuffix(unit) if isinstance(it, str) else it))


def _stored_duration(value: timedelta | str) -> timedelta:
    return timedelta(seconds=float(value.removesuffix("s"))) if isinstance(value, str) else value


def _duration_parser(bare_unit: str | None) -> PlainValidator:
    return PlainValidator(lambda value: parse_duration(value, bare_unit))


# Stored values are read back as the serializers above wrote them, with no limits applied.
StoredSize = Annotated[Size, _stored_amount(Size, "B"), _SIZE_AS_TEXT, _AS_TYPED]
StoredRate = Annotated[Rate, _stored_amount(Rate, "bit"), _RATE_AS_TEXT, _AS_TYPED]
StoredDuration = Annotated[timedelta, PlainValidator(_stored_duration), _DURATION_AS_TEXT]

Bytes = Annotated[Size, PlainValidator(parse_size), _SIZE_AS_TEXT, _AS_TYPED]
Bandwidth = Annotated[Rate, PlainValidator(parse_rate), _RATE_AS_TEXT, _AS_TYPED]
Duration = Annotated[timedelta, _duration_parser("s"), _DURATION_AS_TEXT, _AS_TYPED]
"""A duration in which a bare number means seconds."""
TimeLimit = Annotated[timedelta, _duration_parser("m"), _DURATION_AS_TEXT, _AS_TYPED]
"""A duration in which a bare number means minutes, as in Slurm's `--time`."""
Rtt = Annotated[timedelta, _duration_parser(None), _DURATION_AS_TEXT, _AS_TYPED]
"""A round-trip time, which must name its unit."""

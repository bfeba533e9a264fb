import time
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.times import canonical_begin, localised, parse_since

NOW = datetime(2030, 3, 30, 12)
"""Noon in Paris, on the day before the clocks go forward."""


@pytest.fixture(autouse=True)
def _in_paris(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((text, "+600s") for text in ("+10m", "10m", "now+10minutes", "+600", "+10:00")),
        (timedelta(minutes=10), "+600s"),
        ("now", "+0s"),
        ("16:00", "2030-03-30T15:00:00+00:00"),
        ("9:00", "2030-03-31T07:00:00+00:00"),
        ("tomorrow", "2030-03-30T23:00:00+00:00"),
        ("Tomorrow 9:00", "2030-03-31T07:00:00+00:00"),
        (date(2030, 7, 1), "2030-06-30T22:00:00+00:00"),
        ("2030-07-01 08:00", "2030-07-01T06:00:00+00:00"),
        ("2030-07-01T08:00:00.000Z", "2030-07-01T08:00:00+00:00"),
        (datetime(2030, 7, 1, 8), "2030-07-01T06:00:00+00:00"),
        (1909123200, "2030-07-01T08:00:00+00:00"),
    ],
)
def test_a_begin_on_the_submitters_machine(given, expected):
    assert canonical_begin(localised(given, NOW)) == expected == canonical_begin(expected)


@pytest.mark.parametrize(
    "given",
    [
        60,
        1909123200000,
        "16:00",
        "2030-07-01T08:00",
        "-5m",
        "soon",
        "",
        True,
        [],
        "9999-01-01T00:00Z",
    ],
)
def test_on_the_bus_a_begin_that_could_mean_two_times_is_refused(given):
    with pytest.raises(ValueError, match=r"expected a delay|offset|out of range"):
        canonical_begin(given)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("2h", "30T09:00"), ("08:00", "30T07:00"), ("16:00", "29T15:00"), ("yesterday", "28T23:00")],
)
def test_since_looks_back(given, expected):
    assert f"{datetime.fromtimestamp(parse_since(given, NOW), UTC):%dT%H:%M}" == expected


@given(st.text("0123456789:+-.TZnowdm ", max_size=24) | st.floats() | st.datetimes().map(str))
def test_any_input_gives_a_time_or_a_value_error(value):
    for parse in (lambda: canonical_begin(localised(value, NOW)), lambda: parse_since(value, NOW)):
        try:
            assert parse() is not None
        except ValueError:
            continue

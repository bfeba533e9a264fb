from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery import JobSpec, VoleryError
from volery.indices import Indices
from volery.messages import subjects
from volery.units import parse_duration, parse_rate, parse_size
from volery.wire import build, decode, encode

MIB = 1 << 20


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512", 512 * MIB),
        (512, 512 * MIB),
        ("16gb", 16384 * MIB),
        (" 2.5 G", 2560 * MIB),
        ("1KiB", 1024),
        ("7b", 7),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("texts", "bits"),
    [
        (["10G", "10 Gbit", "10gbps", "10Gb/s", "10000", 10_000, "1.25GB/s", "1250MBps"], 10**10),
        (["64kbit/s", "8 kB", "64000bit", "0.064"], 64_000),
    ],
)
def test_rates(texts, bits):
    assert {parse_rate(text) for text in texts} == {bits}


@pytest.mark.parametrize("text", ["", "fast", "-1G", "1Gi", "1e9", "10 G bit", "9" * 20 + "T"])
def test_bad_rates(text):
    with pytest.raises(ValueError, match=r"rate|negative"):
        parse_rate(text)


@pytest.mark.parametrize("array", ["0-9%", "0-9%0", "%4", "0-9%4%2", "0-9%-1", "0-9%٤"])
def test_a_bad_throttle_names_the_array(array):
    with pytest.raises(VoleryError, match=r"^array: "):
        build(JobSpec, command=["true"], array=array)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 1800),
        (1.5, 90),
        ("90m", 5400),
        ("1h 30min", 5400),
        ("5:00", 300),
        ("1:00:00", 3600),
        ("2-00", 172_800),
        ("1-12:30", 131_400),
        ("1-12:00:00", 129_600),
        ("500µs", 0.0005),
    ],
)
def test_time_limits(text, seconds):
    assert JobSpec(command=["true"], time=text).time == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("cpus", -1, "greater than 0"),
        ("cpus", 0.0001, "multiple of 0.001"),
        ("cpus", True, "valid number"),
        ("cpus", float("nan"), "finite"),
        ("memory", -5, "negative"),
        ("memory", "2,5G", "expected a size"),
        ("time", "soon", "expected a duration"),
        ("time", "1h30", "expected a duration"),
        ("time", 0, "longer than zero"),
        ("within", 5, "with its unit"),
        ("array", "5-1", "is empty"),
        ("array", "0-99999999999", "over the limit"),
        ("command", "echo hi", "list"),
        ("command", [], "needs a program"),
        ("command", ["a\0b"], "NUL"),
        ("env", {"A=B": "c"}, "pattern"),
        ("cwd", "here", "absolute"),
        ("replicas", 2, "needs service"),
        ("warn_signal", "KILL", "can be caught"),
        ("cpu", 1, "unknown field"),
    ],
)
def test_a_bad_field_is_named_with_its_cause(field, value, cause):
    with pytest.raises(VoleryError, match=f"^{field}.*{cause}"):
        build(JobSpec, **{"command": ["true"], field: value})


@given(st.text("0123456789.:-dhmsgb ", max_size=30))
def test_any_text_is_read_or_refused_and_what_is_read_survives_the_wire(text):
    for field in ("memory", "bandwidth", "time", "grace", "array"):
        try:
            spec = build(JobSpec, command=["true"], **{field: text})
        except VoleryError as error:
            assert error.message.startswith(field)  # noqa: PT017
        else:
            assert decode(JobSpec, encode(spec)) == spec


@given(st.timedeltas(timedelta(0), timedelta(days=3650)))
def test_a_duration_is_stored_to_the_microsecond(span):
    spec = JobSpec(command=["true"], grace=span)
    assert parse_duration(spec.model_dump(mode="json")["grace"]) == span


ranges = st.tuples(st.integers(0, 60), st.integers(0, 20), st.integers(1, 5))


@given(st.lists(ranges, min_size=1, max_size=5))
def test_indices_behave_as_the_sorted_set_that_they_name(parts):
    indices = Indices.parse(", ".join(f"{a}-{a + span}:{step}" for a, span, step in parts))
    expected = sorted({i for a, span, step in parts for i in range(a, a + span + 1, step)})

    assert list(indices) == list(Indices.parse(str(indices))) == expected
    for index in range(85):
        assert (index in indices) == (index in expected)
        assert indices.position(index) == sum(other < index for other in expected)


@given(st.text(min_size=1))
def test_any_node_name_is_one_token_that_reads_back(name):
    subject = subjects.from_node(name, "report")

    assert subject.count(".") == 3
    assert not set(subject) & set(" *>\t\r\n")
    assert subjects.node_of(subject) == name


@pytest.mark.parametrize("parse", [parse_size, parse_rate, parse_duration])
def test_a_long_text_is_refused_before_any_pattern_reads_it(parse):
    with pytest.raises(ValueError, match="too long"):
        parse("1" + " " * 200 + "!")


def test_json_may_start_with_a_byte_order_mark():
    assert decode(JobSpec, '{"command": ["true"]}'.encode("utf-8-sig")).command == ("true",)

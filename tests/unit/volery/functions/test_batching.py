"""Tests how calls are put into batches, and how their outcomes are stored."""

import io

from hypothesis import given
from hypothesis import strategies as st

from volery.functions.batching import JOB_BYTES, Backlog, cut, even_batch_size
from volery.functions.calls import CallPickler
from volery.functions.formats import CallOutcome, read_outcomes

OUTCOMES = st.builds(CallOutcome, st.integers(0, 2), st.floats(0, 9), st.binary(max_size=20))


def backlog_of(count, seconds=None, size=1):
    backlog = Backlog()
    if seconds is not None:
        backlog.learn("f", seconds)
    for call in range(count):
        backlog.add(call, "f", size)
    return backlog


def batch_sizes(backlog, slots):
    return [len(batch) for batch in iter(lambda: backlog.take(slots), [])]


@given(st.lists(st.integers(0, 2 * JOB_BYTES)), st.integers(1, 5))
def test_cuts_keep_every_item_in_order_and_within_both_bounds(sizes, most):
    runs = [sizes[run] for run in cut(sizes, most)]

    assert [size for run in runs for size in run] == sizes
    assert all(len(run) == 1 or (1 < len(run) <= most and sum(run) <= JOB_BYTES) for run in runs)


def test_a_map_has_a_few_batches_for_each_slot():
    assert even_batch_size(calls=10, slots=2) == 1
    assert even_batch_size(calls=40_000, slots=100) == 100


def test_calls_of_unknown_or_long_duration_get_a_batch_each():
    assert batch_sizes(backlog_of(5), slots=2) == [1] * 5
    assert batch_sizes(backlog_of(5, seconds=60), slots=2) == [1] * 5


def test_short_calls_share_a_task_but_leave_no_slot_idle():
    assert batch_sizes(backlog_of(1_000, seconds=1e-6), slots=4) == [250] * 4
    assert batch_sizes(backlog_of(10, seconds=0.25), slots=1) == [4, 4, 2]
    assert batch_sizes(backlog_of(5, seconds=0, size=JOB_BYTES // 2), slots=1) == [2, 2, 1]


def test_one_slow_call_outweighs_the_quick_ones_before_it():
    backlog = backlog_of(3, seconds=1e-6)
    backlog.learn("f", 30)
    backlog.learn("f", 1e-6)

    assert batch_sizes(backlog, slots=1) == [1, 1, 1]


@given(st.lists(OUTCOMES, max_size=4), OUTCOMES, st.integers(1, 17))
def test_a_record_that_was_cut_short_is_left_out(whole, last, missing):
    file = io.BytesIO()
    for outcome in whole:
        outcome.write_to(file)
    end = file.tell()
    last.write_to(file)
    file.truncate(file.tell() - missing)
    file.seek(0)

    assert (list(read_outcomes(file)), file.tell()) == (whole, end)


def test_a_function_pickled_by_value_needs_its_module_only_if_it_imports():
    def imports():
        from . import sibling

        return sibling

    def modules_for(function):
        (pickling := CallPickler()).function(function)
        return pickling.modules

    assert __name__ not in modules_for(lambda n: n * n)
    assert __name__ in modules_for(lambda: imports())

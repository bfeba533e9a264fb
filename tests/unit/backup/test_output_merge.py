"""Saved output joins a stream in order, whatever it holds and wherever a restore is interrupted."""

import contextlib
import itertools

from hypothesis import given
from hypothesis import strategies as st

from volery_services.backup.output_merge import OutputMerge


def writes(stream, saved):
    """Restore into a dict of messages by sequence, and yield after each write."""
    sequences = itertools.count(max(stream, default=0) + 1)
    with contextlib.closing(OutputMerge()) as merge:
        for sequence, message in stream.items():
            merge.note_present(sequence, *message)
        for message in saved:
            if merge.must_append(*message):
                stream[next(sequences)] = message
                yield
        for sequence in merge.to_copy():
            stream[next(sequences)] = stream[sequence]
            yield
        for sequence in merge.to_remove():
            del stream[sequence]
            yield


def on(subject, messages):
    return [message for message in messages if message[0] == subject]


@given(st.data())
def test_each_subject_ends_with_its_saved_messages_and_then_its_later_ones(data):
    subjects = data.draw(st.lists(st.sampled_from("ab"), max_size=12))
    printed = [(subject, b"%d" % number) for number, subject in enumerate(subjects)]
    place = st.integers(0, len(printed))
    saved, present = printed[: data.draw(place)], printed[data.draw(place) : data.draw(place)]
    stream = dict(enumerate(present, start=1))

    for allowed in data.draw(st.lists(st.integers(0, 20), max_size=3)):
        list(itertools.islice(writes(stream, saved), allowed))
        assert {*present} <= {*stream.values()}
    list(writes(stream, saved))

    for subject in "ab":
        # A reader drops a repeat, which only an interruption can leave.
        found = list(dict.fromkeys(on(subject, stream.values())))
        assert found == on(subject, dict.fromkeys([*saved, *present]))
    assert not list(writes(stream, saved))


def test_a_stream_that_has_carried_on_is_not_written_to():
    printed = [("a", b"1"), ("b", b"1"), ("a", b"1"), ("a", b"2"), ("c", b"1")]

    assert not list(writes(dict(enumerate(printed, start=5)), printed[:3]))

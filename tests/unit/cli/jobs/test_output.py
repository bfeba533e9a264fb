from hypothesis import given
from hypothesis import strategies as st

from volery import LogChunk
from volery_services.cli.jobs.output import LineLabeller

PIECES = st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", max_size=6).map(str.encode)))


def chunk(rank, data):
    return LogChunk(task=7, attempt=1, rank=rank, stream="stdout", data=data)


@given(PIECES)
def test_each_ranks_lines_stay_whole_however_the_chunks_interleave(pieces):
    labeller = LineLabeller()
    shown = [data for piece in pieces for _, data in labeller.take(chunk(*piece))]
    lines = b"".join(shown + [data for _, data in labeller.finish()]).splitlines()

    for rank in range(3):
        label, written = b"[7.%d] " % rank, b"".join(data for r, data in pieces if r == rank)
        own = [line.removeprefix(label) for line in lines if line.startswith(label)]
        assert own == written.splitlines()


def test_a_line_is_shown_once_it_ends_or_grows_too_long_to_hold():
    labeller = LineLabeller()

    assert list(labeller.take(chunk(0, b"one\ntw"))) == [("stdout", b"[7.0] one\n")]
    assert list(labeller.take(chunk(0, b"o" * 70_000))) == [
        ("stdout", b"[7.0] tw%b\n" % (b"o" * 70_000))
    ]

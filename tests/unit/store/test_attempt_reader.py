from hypothesis import given
from hypothesis import strategies as st

from volery.messages.api import LogCursor
from volery.messages.protocol import OutputChunk
from volery.messages.store_queries import OutputSource
from volery_services.store.attempt_reader import AttemptReader

TOKEN = "0" * 16


def read(data, spans):
    """Read the chunks at these spans, each through a cursor of its own as if on a new page."""
    source = OutputSource(
        task=0, attempt=1, token=TOKEN, ranks=1, over=True, last=True, output_bytes=len(data)
    )
    cursor, chunks = LogCursor(task=0), []
    for sequence, (start, stop) in enumerate(spans):
        reader = AttemptReader(source, cursor)
        chunk = OutputChunk(
            token=TOKEN, rank=0, stream="stdout", offset=start, data=data[start:stop]
        )
        chunks += reader.take(sequence, chunk)
        cursor = reader.cursor
    chunks += AttemptReader(source, cursor).finish(0)
    return [b"".join(c.data for c in chunks if c.stream == name) for name in ("stdout", "stderr")]


@given(st.binary(min_size=1), st.randoms(use_true_random=False))
def test_resent_and_overlapping_chunks_give_each_byte_once(data, random):
    spans, stored = [], 0
    while stored < len(data):
        start = random.randint(0, stored)
        spans.append((start, random.randint(start + 1, len(data))))
        stored = max(stored, spans[-1][1])
        spans.append((stored, stored := min(stored + 1, len(data))))

    assert read(data, spans) == [data, b""]


def test_what_is_missing_at_either_end_is_marked():
    stdout, stderr = read(b"0123456789", [(3, 8)])

    assert stdout == b"34567"
    assert [line.split()[1] for line in stderr.splitlines()] == [b"3", b"2"]

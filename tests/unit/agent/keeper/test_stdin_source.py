"""The client's end of the standard input that a keeper feeds to a rank."""

import os

from volery import limits
from volery_services.cli.jobs.stdin import StreamInput


def test_past_what_is_kept_for_a_rerun_the_input_is_lost_and_not_cut_short(monkeypatch):
    monkeypatch.setattr(limits, "INPUT_REPLAY_BYTES", 2)
    read_end, write_end = os.pipe()
    source = StreamInput(read_end)
    for offset, data in ((0, b"ab"), (2, b"cd")):
        os.write(write_end, data)
        assert source.chunk_at(offset).data == data
    os.close(write_end)

    assert source.chunk_at(4).state == "ended"
    assert (source.chunk_at(0).data, source.chunk_at(2).state) == (b"ab", "lost")
    source.close(), os.close(read_end)

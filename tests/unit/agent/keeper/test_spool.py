"""What a keeper's spool keeps of a stream."""

import errno
import os

from hypothesis import given
from hypothesis import strategies as st

from volery_services.agent.keeper import protocol
from volery_services.agent.keeper.spool import Spool


def write(spool, data):
    for start in range(0, len(data), 50_000):
        os.write(spool.write_end, data[start : start + 50_000])
        spool.pump()


def kept(folder):
    return {protocol.offset_of("out", path.name): path.read_bytes() for path in folder.iterdir()}


@given(st.integers(0, 1_500_000), st.integers(0, 600_000), st.randoms(use_true_random=True))
def test_it_has_the_beginning_and_the_end_in_a_bounded_room(tmp_path_factory, size, cap, dice):
    folder, data = tmp_path_factory.mktemp("spool"), dice.randbytes(size)
    write(spool := Spool(f"{folder}/out", cap), data)
    spool.close()

    (head, tail), parts = protocol.head_and_tail(cap), kept(folder)
    assert all(data[start : start + len(part)] == part for start, part in parts.items())
    assert parts.get(0, b"")[:head] == data[:head]
    assert b"".join(parts[start] for start in sorted(parts)).endswith(data[max(size - tail, 0) :])
    assert sum(map(len, parts.values())) <= cap + 2 * 65_536
    assert spool.size == size


def test_it_goes_on_after_a_full_disk_and_leaves_no_empty_files(tmp_path, monkeypatch):
    spool, real_write = Spool(f"{tmp_path}/out", 1000), os.write

    def on_a_full_disk(descriptor, data):
        if descriptor != spool.write_end:
            raise OSError(errno.ENOSPC, "full")
        return real_write(descriptor, data)

    write(spool, b"before")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", on_a_full_disk)
        for _ in range(3):
            write(spool, b"lost")
    write(spool, b"after")
    spool.close()

    assert kept(tmp_path) == {0: b"before", 18: b"after"}

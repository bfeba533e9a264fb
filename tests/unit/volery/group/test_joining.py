"""Tests who can join a group. The unknown callers are the test's own, and dial only its ranks."""

import concurrent.futures
import contextlib
import socket

import psutil
import pytest

from tests.support.waiting import eventually
from tests.unit.volery.group.gangs import Threads, connect, describe, errors_of
from volery import VoleryError


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool


def count_ranks(gang, timeout_s=60):
    with connect(gang, timeout_s) as group:
        return group.allreduce(1)


def call(peer):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection((peer.address, peer.port))


def test_unknown_callers_neither_join_nor_delay_the_ranks(pool):
    with describe(3) as gangs, contextlib.ExitStack() as stack:
        first, listener = pool.submit(count_ranks, gangs[0]), gangs[0].peers[0]
        strangers = [stack.enter_context(eventually(lambda: call(listener))) for _ in range(100)]
        strangers[-1].sendall(b"GET / HTTP/1.1\r\n")
        strangers[-2].close()
        strangers[-3].sendall(bytes(53))
        with strangers[-3].makefile("rb") as answer:
            assert len(answer.read()) == 16, "a challenge, and then a disconnect"

        assert [*pool.map(count_ranks, gangs[1:]), first.result()] == [3, 3, 3]


def test_a_rank_of_another_attempt_cannot_join(pool):
    with describe(2) as gangs:
        first = pool.submit(count_ranks, gangs[0])
        with pytest.raises(VoleryError, match="rank 0 on n0 did not connect"):
            count_ranks(gangs[1].model_copy(update={"secret": "stale"}), timeout_s=0.5)

        assert (count_ranks(gangs[1]), first.result()) == (2, 2)


def test_a_rank_that_never_joins_is_named_to_all(pool):
    with describe(3) as gangs:
        calls = [pool.submit(count_ranks, gangs[0], 2), pool.submit(count_ranks, gangs[1])]

        for error in errors_of(calls):
            assert (error.code, "rank 2 on n2 did not connect" in error.message) == (
                "timeout",
                True,
            )


def test_a_port_that_is_taken_is_named():
    with describe(2) as gangs:
        *_, address, port = gangs[0].peers[0]
        with socket.create_server((address, port)), pytest.raises(VoleryError) as raised:
            connect(gangs[0])

    assert raised.value.message.startswith(f"cannot listen on {address}, port {port}: Address")


def test_the_same_ranks_can_join_again_and_leave_nothing_open(pool):
    me = psutil.Process()
    with describe(3) as gangs:
        before = me.num_fds(), me.children()

        counts = pool.map(lambda gang: [count_ranks(gang) for _ in range(3)], gangs)

        assert list(counts) == [[3, 3, 3]] * 3
        assert me.num_fds() <= before[0]
        assert set(me.children()) <= set(before[1])


@pytest.mark.slow
def test_a_large_group_makes_one_connection_for_each_rank():
    size = 40
    with Threads([f"h{rank % 9}" for rank in range(size)]) as ranks:
        shares = ranks.run(lambda g: g.gather(g.scatter(range(size))[0], root=7))
        sums = ranks.run(lambda g: g.allreduce(g.rank))
        ports = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        admitted = [
            c for c in psutil.Process().net_connections() if c.raddr and c.laddr.port in ports
        ]

    assert (shares[7], sums) == (list(range(size)), [sum(range(size))] * size)
    assert len(admitted) == size - 1

"""Tests ranks that disagree, fail, leave, die or pause. The grace is a minute by default."""

import collections
import os
import signal
import time

import numpy as np
import psutil
import pytest

from tests.support import processes
from tests.support.waiting import eventually
from tests.unit.volery.group.gangs import Threads, errors_of
from volery import VoleryError
from volery.group.watcher import SilenceTracker
from volery.messages.protocol import HostPair

# The backbone is 2-1-0-3-4, and the measured tree 0-1-2-3-4.
LINE = (
    list("abcde"),
    [HostPair(a, b, 10.0 * 9**n) for n, (a, b) in enumerate(["ab", "bc", "cd", "de"])],
)
ONES = np.ones(6)
SHORT_GRACE_S = 1


def assert_all_raised(errors, code, words):
    for error in errors:
        assert isinstance(error, VoleryError), errors
        assert (error.code, words in error.message) == (code, True), errors


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        (lambda g: g.gather(1), lambda g: g.broadcast(1), "operation: broadcast on rank 3, gather"),
        (lambda g: g.barrier(), lambda g: g.scatter([1]), "operation"),
        (lambda g: g.broadcast(1, root=4), lambda g: g.broadcast(1), "root: 0 on rank 3, 4 on"),
        (lambda g: g.reduce(np.ones((2, 3))), lambda g: g.reduce(ONES), "shape: (6,) on rank 3"),
        (lambda g: g.allreduce(0), lambda g: g.allreduce(ONES), "shape"),
        (lambda g: g.allreduce(np.ones(6, "i8")), lambda g: g.allreduce(ONES), "dtype"),
        (lambda g: g.allreduce(1, reduce=max), lambda g: g.allreduce(1), "reduce"),
        (lambda g: g.gather(1, codec="pickle"), lambda g: g.gather(1), "codec"),
        (lambda g: g.gather(1, routing="tree"), lambda g: g.gather(1), "routing"),
        (
            lambda g: g.reduce_scatter(ONES, counts=[6, 0, 0, 0, 0]),
            lambda g: g.reduce_scatter(ONES),
            "counts",
        ),
    ],
)
def test_one_rank_that_disagrees_fails_the_call_on_all(odd, usual, words):
    with Threads(*LINE) as ranks:
        errors = ranks.fail(lambda g: odd(g) if g.rank == 4 else usual(g))

    assert_all_raised(errors, "conflict", f"ranks disagree about the {words}")


def test_a_root_that_takes_no_part_compares_the_others():
    def program(group):
        value = np.ones(3 if group.rank < 3 else 4) if group.rank else None
        group.reduce(value, root_takes_part=False)

    with Threads(*LINE) as ranks:
        assert_all_raised(ranks.fail(program), "conflict", "shape: (3,) on rank 1, (4,) on rank 3")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g: g.scatter(range(9), counts=[2] * 5), "counts add up to 10, but there are 9"),
        (lambda g: g.scatter({"a": 1}), "cannot scatter a dict"),
        (lambda g: g.scatter(collections.deque([1])), "cannot scatter a deque"),
        (lambda g: g.scatter(np.array(1)), "cannot scatter an array with no axis"),
        (lambda g: g.allreduce(1, op=max), "op is not a setting; there are root,"),
        (lambda g: g.allreduce((ONES, 1)), "+ would join the ranks' tuples"),
        (lambda g: g.allreduce(ONES, reduce=max), "use np.maximum"),
        (lambda g: g.broadcast(1, root=5), "root is 5, but the last rank is 4"),
        (lambda g: g.gather(print if g.rank == 3 else 1), "cannot send a builtin_function"),
    ],
)
def test_a_bad_argument_is_explained_to_all(call, words):
    with Threads(*LINE) as ranks:
        assert_all_raised(ranks.fail(call), "invalid", words)


class FaultyCodec:
    def __init__(self, failing):
        self._failing = failing

    def encode(self, value):
        return self._convert("encode", bytes, value)

    def decode(self, data):
        return self._convert("decode", list, data)

    def _convert(self, step, kind, value):
        if step == self._failing:
            raise ConnectionError(f"no {step} today")  # This must not count as a network error.
        return kind(value)


@pytest.mark.parametrize("step", ["encode", "decode"])
def test_a_codec_that_raises_leaves_no_rank_with_a_result(step):
    with Threads(*LINE) as ranks:
        *others, own = ranks.fail(
            lambda g: g.allgather([1], codec=FaultyCodec(g.rank == 4 and step))
        )

    assert type(own) is ConnectionError
    assert_all_raised(
        others, "unavailable", f"rank 4 on n4 failed in allgather: ConnectionError: no {step}"
    )


def test_a_reduce_function_that_raises_closes_the_group():
    with Threads(*LINE) as ranks:
        own, *others = ranks.fail(lambda g: g.reduce(1, reduce=lambda a, b: a + b // g.rank))
        later = ranks.fail(lambda g: g.barrier())

    assert type(own) is ZeroDivisionError
    assert_all_raised(
        others + later, "unavailable", "rank 0 on n0 failed in reduce: ZeroDivisionError"
    )


FORKED = "if not os.fork(): signal.pause()\n"


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("", "has left the group"),
        ("with group: sys.exit(0)", "has left the group"),
        ("with group: raise KeyError('x')", "failed: KeyError: 'x'"),
        ("os.killpg(0, signal.SIGKILL)", "died"),
        (FORKED + "os.kill(os.getpid(), signal.SIGKILL)", "died"),
    ],
)
def test_an_exit_is_reported_through_ranks_that_are_busy(program, words):
    with Threads(*LINE, grace_s=3600, programs={4: "input()\n" + program}) as ranks:
        waiting = ranks.start(lambda g: g.allreduce(1), [0, 1])
        print(file=ranks.processes[4].stdin, flush=True)

        assert_all_raised(errors_of(waiting), "unavailable", f"allreduce: rank 4 on n4 {words}")
        assert_all_raised(
            ranks.fail(lambda g: g.allreduce(1), [2, 3]), "unavailable", f"rank 4 on n4 {words}"
        )


def test_a_death_in_mid_transfer_gives_no_partial_result():
    program = """
class Blocks:
    def join(self, chunks): ...
    def split(self, value):
        yield bytes(20_000_000)
        os.killpg(0, signal.SIGKILL)
group.broadcast(root=4, chunker=Blocks())
"""

    class Blocks:
        split, join = staticmethod(list), staticmethod(b"".join)

    with Threads(*LINE, programs={4: program}) as ranks:
        errors = ranks.fail(lambda g: g.broadcast(root=4, chunker=Blocks()))

    assert_all_raised(errors, "unavailable", "rank 4 on n4 died")


def test_ranks_that_leave_after_their_last_call_do_not_fail_it_for_the_others():
    def program(group):
        with group:
            return group.allreduce(1)

    for _ in range(5):
        with Threads(*LINE) as ranks:
            assert ranks.run(program) == [5] * 5


@pytest.mark.slow
def test_a_rank_that_computes_for_longer_than_the_grace_is_waited_for():
    holding_the_interpreter = f"import ctypes; ctypes.PyDLL(None).sleep({5 * SHORT_GRACE_S})\n"
    programs = {1: holding_the_interpreter + "group.allreduce(1)"}

    with Threads(3, grace_s=SHORT_GRACE_S, programs=programs) as ranks:
        assert ranks.run(lambda g: g.allreduce(1)) == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [os.kill, os.killpg], ids=["the rank alone", "with its watcher"])
def test_a_pause_is_waited_for_through_the_grace_and_no_longer(stop):
    programs = {4: "while True: group.allreduce(1)"}

    with Threads(*LINE, grace_s=2 * SHORT_GRACE_S, programs=programs) as ranks:
        pid = ranks.processes[4].pid
        stop(pid, signal.SIGSTOP)
        calls = ranks.start(lambda g: g.allreduce(1))
        time.sleep(SHORT_GRACE_S)
        stop(pid, signal.SIGCONT)
        assert [call.result() for call in calls] == [5] * 4

        stop(pid, signal.SIGSTOP)
        errors = ranks.fail(lambda g: [g.allreduce(1) for _ in range(2)])

    assert_all_raised(errors, "timeout", "rank 4 on n4 has been silent")


@pytest.mark.slow
def test_ranks_that_were_all_paused_report_no_failure_on_resuming():
    program = "print(flush=True); input(); print(group.allreduce(1), flush=True)"

    with Threads(2, grace_s=SHORT_GRACE_S, programs=dict.fromkeys([0, 1], program)) as ranks:
        both = ranks.processes.values()
        for process in both:
            process.stdout.readline()
        for number, lasting_s in [(signal.SIGSTOP, 3 * SHORT_GRACE_S), (signal.SIGCONT, 0.3)]:
            for process in both:
                os.killpg(process.pid, number)
                time.sleep(0.2)
            time.sleep(lasting_s)
        for process in both:
            print(file=process.stdin, flush=True)

        assert [process.stdout.readline() for process in both] == ["2\n", "2\n"]


def test_silence_is_counted_only_while_the_watcher_runs():
    silences = SilenceTracker(limit_s=10)
    silences.heard("far")

    assert not any(silences.advance(elapsed_s) for elapsed_s in [1] * 9 + [3600] + [1] * 7 + [4, 1])
    assert silences.advance(1) == ["far"]


def test_a_watcher_ends_with_its_rank_and_not_with_a_signal_that_the_rank_survives():
    program = """
for number in (signal.SIGTERM, signal.SIGXCPU, signal.SIGALRM, signal.SIGRTMIN):
    signal.signal(number, signal.SIG_IGN)
    os.killpg(0, number)
group.barrier()
input()
"""
    with Threads(2, programs={1: program}) as ranks:
        (watcher,) = psutil.Process(ranks.processes[1].pid).children()
        ranks.run(lambda g: g.barrier())
        print(file=ranks.processes[1].stdin, flush=True)

        assert_all_raised(ranks.fail(lambda g: g.barrier()), "unavailable", "has left the group")
        eventually(lambda: not processes.is_alive(watcher.pid))


def test_a_call_from_inside_another_is_refused():
    with Threads(1) as ranks:
        (group,) = ranks.groups.values()

        class Reentrant:
            encode = decode = staticmethod(lambda value: group.barrier())

        with pytest.raises(VoleryError, match="another call of the group is under way"):
            group.broadcast(1, codec=Reentrant())

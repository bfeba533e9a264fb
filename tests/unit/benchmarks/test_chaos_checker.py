"""Each of the chaos checker's checks fails on a bad history, and its excuses are narrow."""

import dataclasses
import os
import subprocess

import pytest

from benchmarks.chaos import contents, ledger
from benchmarks.chaos.checker import Kind, check
from benchmarks.chaos.history import Action, Death, Fault, History, Job, Part, RecordedEnd
from benchmarks.chaos.ledger import Ledger
from tests.support import processes
from tests.support.waiting import eventually

KEEPER = 77


def ran(attempt, *times, node="a", rank=0, task=0, done=False):
    return Ledger("j", task, attempt, rank, node, KEEPER, times, done)


def job(attempt=2, **fields):
    return Job("j", 1, **{"ends": {0: RecordedEnd(attempt, 50)}, "output": "j.0.0\n"} | fields)


def kinds(job, *ledgers, faults=(), leftovers=()):
    return [finding.kind for finding in check(History([job], ledgers, faults, leftovers))]


SUCCESSOR = ran(2, 20, 40, node="b", done=True)


def test_a_task_that_moved_cleanly_breaks_nothing():
    assert kinds(job(), ran(1, 10, 19.9), SUCCESSOR) == []


@pytest.mark.parametrize(
    ("told", "ledgers"),
    [
        pytest.param(job(ends={}), [SUCCESSOR], id="never completed"),
        pytest.param(job(), [], id="completed but never ran"),
        pytest.param(job(), [ran(2, 20, 30)], id="completed but cut short"),
        pytest.param(job(), [ran(1, 5, 10, done=True)], id="completed by another attempt"),
        pytest.param(job(ranks=2), [SUCCESSOR], id="a rank is missing"),
        pytest.param(job(tasks=2), [SUCCESSOR], id="a task is missing"),
        pytest.param(job(complaint="no such job"), [SUCCESSOR], id="reported unknown"),
    ],
)
def test_a_lost_job_is_found(told, ledgers):
    assert kinds(told, *ledgers) == [Kind.LOST]


def test_missing_output_is_found():
    assert kinds(job(output=""), SUCCESSOR) == [Kind.NO_OUTPUT]


def written(attempt, step, rank=0, task=0):
    return {contents.file_of(rank): contents.of("j", task, attempt, rank, step, lines=500)}


def with_files(**fields):
    made = {"results": written(2, step=0), "checkpoint": written(2, step=3)}
    return job(lines=500, commits=3, **made | fields)


def resuming(files):
    """The first attempt has had two commits confirmed, and the second starts from these files."""
    first = dataclasses.replace(ran(1, 10, 19), commits=2, resumed_from={})
    return first, dataclasses.replace(SUCCESSOR, commits=3, resumed_from=files)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "first byte wrong": lambda name, data: {name: flipped(data, 0)},
    "middle byte wrong": lambda name, data: {name: flipped(data, len(data) // 2)},
    "last byte wrong": lambda name, data: {name: flipped(data, len(data) - 1)},
    "last byte missing": lambda name, data: {name: data[:-1]},
    "middle byte missing": lambda name, data: {name: data[:999] + data[1000:]},
    "byte added": lambda name, data: {name: data + b"\n"},
    "halves swapped": lambda name, data: {name: data[3000:] + data[:3000]},
    "file empty": lambda name, data: {name: b""},
    "file missing": lambda name, data: {},
    "file added": lambda name, data: {name: data, "other": b""},
}


@pytest.mark.parametrize("step", [2, 3], ids=["confirmed", "stored but not yet confirmed"])
def test_files_that_are_as_they_were_written_break_nothing(step):
    assert kinds(with_files(), *resuming(written(1, step))) == []


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_any_wrong_or_missing_byte_is_found(damage):
    def damaged(files):
        return damage(*next(iter(files.items())))

    sound = resuming(written(1, step=2))

    assert kinds(with_files(results=damaged(written(2, 0))), *sound) == [Kind.BAD_RESULT]
    assert kinds(with_files(checkpoint=damaged(written(2, 3))), *sound) == [Kind.BAD_CHECKPOINT]
    assert kinds(with_files(), *resuming(damaged(written(1, 2)))) == [Kind.BAD_CHECKPOINT]


def test_whole_files_of_another_attempt_or_step_are_found():
    sound = resuming(written(1, step=2))

    assert kinds(with_files(results=written(1, 0)), *sound) == [Kind.BAD_RESULT]
    assert kinds(with_files(checkpoint=written(2, 2)), *sound) == [Kind.BAD_CHECKPOINT]
    for stale_or_never_made in (written(1, 1), written(1, 4), written(2, 1), written(1, 2, task=1)):
        assert kinds(with_files(), *resuming(stale_or_never_made)) == [Kind.BAD_CHECKPOINT]


def test_a_gang_is_owed_only_the_step_that_all_its_ranks_committed():
    def findings(step):
        gang = with_files(ranks=2, output="j.0.0\nj.0.1\n")
        gang.results |= written(2, 0, rank=1)
        gang.checkpoint |= written(2, 3, rank=1)
        other_rank = [
            dataclasses.replace(each, rank=1) for each in resuming(written(1, step, rank=1))
        ]
        other_rank[0] = dataclasses.replace(other_rank[0], commits=3)
        return kinds(gang, *resuming(written(1, step)), *other_rank)

    assert findings(step=2) == []
    assert findings(step=1) == [Kind.BAD_CHECKPOINT] * 2


def test_an_overlap_is_found():
    assert kinds(job(), ran(1, 10, 20.1), SUCCESSOR) == [Kind.OVERLAP]


def test_an_old_attempt_that_starts_after_its_successor_overlaps():
    assert kinds(job(), ran(1, 45, 46), SUCCESSOR) == [Kind.OVERLAP]


def test_any_rank_of_an_old_attempt_overlaps_but_fellow_ranks_do_not():
    gang = job(ranks=2, output="j.0.0\nj.0.1\n")
    successors = SUCCESSOR, ran(2, 22, 40, rank=1, done=True)

    assert kinds(gang, ran(1, 10, 19, rank=1), *successors) == []
    assert kinds(gang, ran(1, 10, 21, rank=1), *successors) == [Kind.OVERLAP]


@pytest.mark.parametrize(
    "rerun",
    [
        pytest.param(ran(3, 45, 46), id="a later attempt"),
        pytest.param(ran(2, 60, 61), id="the same attempt, after its end"),
        pytest.param(ran(2, 21, 22), id="the same attempt, twice at once"),
    ],
)
def test_a_rerun_is_found(rerun):
    assert kinds(job(), SUCCESSOR, rerun) == [Kind.RERUN]


def test_a_process_that_outlives_its_task_is_a_stray():
    assert kinds(job(), ran(2, 20, 40, 50.1, done=True)) == [Kind.STRAY]


def test_a_leftover_is_a_stray():
    assert kinds(job(), SUCCESSOR, leftovers=["bash"]) == [Kind.STRAY]


THAW = Fault(Action.FREEZE, Part.NODE, "a", 12, 25)


@pytest.mark.parametrize(
    ("fault", "at", "found"),
    [
        (THAW, 25.5, Kind.THAWED_HOST),
        (THAW, 26.1, Kind.OVERLAP),
        (THAW, 24.9, Kind.OVERLAP),
        (dataclasses.replace(THAW, target="b"), 25.5, Kind.OVERLAP),
        (dataclasses.replace(THAW, part=Part.AGENT), 25.5, Kind.OVERLAP),
        (dataclasses.replace(THAW, action=Action.KILL), 25.5, Kind.OVERLAP),
    ],
)
def test_only_the_moment_after_its_own_hosts_thaw_is_excused(fault, at, found):
    assert kinds(job(), ran(1, 10, at), SUCCESSOR, faults=[fault]) == [found]


def test_an_excused_moment_does_not_excuse_what_follows():
    found = kinds(job(), ran(1, 10, 25.5, 27), SUCCESSOR, faults=[THAW])

    assert found == [Kind.THAWED_HOST, Kind.OVERLAP]


AGENT_LOST = Fault(Action.KILL, Part.AGENT, "a", 12, 25)
KEEPER_KILLED = Fault(Action.KILL, Part.KEEPER, "a", 13, 14, KEEPER)
KEEPER_FROZEN = dataclasses.replace(KEEPER_KILLED, action=Action.FREEZE, healed_at=21)


@pytest.mark.parametrize(
    ("faults", "at", "found"),
    [
        ([AGENT_LOST, KEEPER_KILLED], 25.5, Kind.UNGUARDED),
        ([AGENT_LOST, KEEPER_KILLED], 26.1, Kind.OVERLAP),
        ([AGENT_LOST, KEEPER_FROZEN], 21.5, Kind.UNGUARDED),
        ([AGENT_LOST, KEEPER_FROZEN], 22.1, Kind.OVERLAP),
        ([AGENT_LOST], 21, Kind.OVERLAP),
        ([KEEPER_KILLED], 21, Kind.OVERLAP),
        ([AGENT_LOST, dataclasses.replace(KEEPER_KILLED, keeper=KEEPER + 1)], 21, Kind.OVERLAP),
        ([AGENT_LOST, dataclasses.replace(KEEPER_KILLED, began_at=25.2)], 25.5, Kind.OVERLAP),
        ([dataclasses.replace(AGENT_LOST, action=Action.CUT), KEEPER_FROZEN], 21, Kind.OVERLAP),
    ],
)
def test_only_the_loss_of_its_own_keeper_and_agent_together_is_excused(faults, at, found):
    assert kinds(job(), ran(1, 10, at), SUCCESSOR, faults=faults) == [found]


def test_a_real_ledger_shows_the_child_that_nobody_killed(tmp_path):
    names = {"VOLERY_TASK_ID": "3", "VOLERY_ATTEMPT": "2", "VOLERY_RANK": "1", "VOLERY_NODE": "a"}
    names["LEDGERS"] = str(tmp_path)  # The child's arguments have nothing to find it by.
    command = ledger.command(tmp_path, "j", seconds=0.2)
    try:
        subprocess.run(command, env=os.environ | names, stdout=subprocess.DEVNULL, check=True)
        [at_exit] = ledger.read_all(tmp_path)
        eventually(lambda: ledger.read_all(tmp_path)[0].times[-1] > at_exit.times[-1])
        assert processes.descendants_mentioning(str(tmp_path))
    finally:
        processes.kill_all(lambda: processes.descendants_mentioning(str(tmp_path)))

    assert at_exit == Ledger("j", 3, 2, 1, "a", os.getpid(), at_exit.times, done=True)


@pytest.mark.parametrize(
    ("fault", "is_false"),
    [
        (Fault(Action.KILL, Part.NODE, "a", 95, 120), False),
        (Fault(Action.CUT, Part.AGENT, "a", 94, 99), False),
        (Fault(Action.CUT, Part.AGENT, "b", 94, 99), True),
        (Fault(Action.CUT, Part.AGENT, "a", 80, 90), True),
        (Fault(Action.FREEZE, Part.AGENT, "a", 99, 110), True),
        (Fault(Action.FREEZE, Part.KEEPER, "a", 94, 110), True),
        (Fault(Action.SLOW, Part.AGENT, "a", 94, 110), True),
        (Fault(Action.OVERLOAD, Part.NODE, "a", 94, 110), True),
        (Fault(Action.FILL, Part.DISK, "a", 94, 110), True),
        (Fault(Action.FREEZE, Part.HEAD, "head", 94, 99), True),
    ],
)
def test_a_death_is_false_unless_that_node_was_silenced_just_before(fault, is_false):
    findings = check(History([], [], [fault], deaths=[Death("a", 100)]))

    assert [finding.kind for finding in findings] == [Kind.FALSE_DEATH] * is_false


def test_only_a_silenced_node_may_take_its_last_commit_with_it():
    ledgers = resuming(written(1, step=1))
    lost, slow = (Fault(it, Part.AGENT, "a", 18, 30) for it in (Action.CUT, Action.SLOW))

    assert kinds(with_files(), *ledgers, faults=[lost]) == []
    assert kinds(with_files(), *ledgers, faults=[slow]) == [Kind.BAD_CHECKPOINT]

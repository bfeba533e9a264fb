"""The keeper's state machine, with tasks that have no processes."""

import pytest

from volery_services.agent.keeper.core import KeeperCore, Task

EXITED = {"cause": "exit", "exit_code": 0}


def running(*ids, lease_until=4, abandon_after_s=60, is_clean=True):
    core = KeeperCore(lambda _index, timers, _now: Task(timers), lambda *_: is_clean)
    core.run(list(ids), {"kill_wait_s": 10}, abandon_after_s, lease_until, now=0)
    return core


def test_a_batch_sends_no_status_until_a_task_takes_long():
    core = running("a", "b", "c")
    core.running.end = EXITED
    assert core.advance_batch(0.01)
    assert core.unsent_status() is None

    assert not core.advance_batch(core.next_deadline)
    status = core.unsent_status()
    assert (status["id"], status["passed"], status["end"]) == ("b", [EXITED], None)

    core.running.end = EXITED
    assert not core.advance_batch(0.07)


@pytest.mark.parametrize(
    ("options", "end", "now"),
    [
        ({"is_clean": False}, EXITED, 0.01),
        ({"lease_until": 0.01}, EXITED, 0.01),
        ({}, {"cause": "out_of_memory"}, 0.01),
        ({}, EXITED, 0.2),
    ],
)
def test_a_batch_stops_after_leftovers_a_lapsed_lease_a_kill_or_its_time(options, end, now):
    core = running("a", "b", **options)
    core.running.end = end

    assert not core.advance_batch(now)
    assert core.unsent_status()["id"] == "a"


def test_a_task_whose_lease_has_lapsed_is_returned_without_being_started():
    core = KeeperCore(start=None, clean_up=None)
    core.run(["a"], {"kill_wait_s": 10}, 60, lease_until=4, now=4)

    assert core.unsent_status()["end"]["cause"] == "returned"


def test_a_status_is_sent_once_to_each_agent():
    core = running("a")
    core.sent_status = status = core.unsent_status()
    assert core.unsent_status() is None

    core.on_connected()
    assert core.unsent_status() == status


@pytest.mark.parametrize(("abandon_after_s", "killed_at"), [(60, 64), (None, 1)])
def test_a_task_without_an_agent_is_killed_in_the_end(abandon_after_s, killed_at):
    core = running("a", abandon_after_s=abandon_after_s)
    core.on_disconnected(1)
    while not core.running.timers.cause:
        core.tick(now := core.next_deadline)

    assert (now, core.running.timers.cause, core.is_needed) == (killed_at, "lost", True)
    core.running.end = {"cause": "lost"}
    assert not core.is_needed

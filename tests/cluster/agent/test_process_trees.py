"""Nothing outlives its task."""

import signal

import psutil
import pytest

from tests.support import processes
from tests.support.ledger import Ledger
from tests.support.waiting import eventually

# Each writes its pid: a background child, one in its own session, and one that ignores TERM.
UNRULY = """
sh -c 'echo $$ >> pids; exec sleep 1000' &
(setsid sh -c 'echo $$ >> pids; exec env -i sleep 1000' &)
sh -c 'trap "" TERM; echo $$ >> pids; while :; do sleep 1; done' &
until [ "$(cat pids 2>/dev/null | wc -l)" = 3 ]; do sleep 0.02; done
touch ready
until [ -e finish ]; do sleep 0.02; done
"""
COUNT_SURVIVORS = "for pid in $(cat pids); do [ ! -e /proc/$pid ] || echo $pid; done; wc -l <pids"


def pids_in(folder):
    eventually((folder / "ready").exists)
    return [int(pid) for pid in (folder / "pids").read_text().split()]


@pytest.mark.parametrize(
    ("how", "state"), [("cancel", "cancelled"), ("time limit", "failed"), ("exit", "completed")]
)
@pytest.mark.slow
def test_every_process_is_gone_before_the_cpu_is_reused(shared, tmp_path, how, state):
    whole_cluster = {"cwd": str(tmp_path), "cpus": 4}
    blocker = shared.client.submit(["sleep", "1000"], **whole_cluster)
    time = "5s" if how == "time limit" else None
    job = shared.client.submit(script=UNRULY, time=time, kill_wait=1, **whole_cluster)
    successor = shared.client.submit(script=COUNT_SURVIVORS, **whole_cluster)
    pids_in(tmp_path)
    if how == "cancel":
        shared.client.cancel(job)
    elif how == "exit":
        (tmp_path / "finish").touch()

    assert shared.output(successor, follow=True) == b"3\n"
    assert shared.client.status(job).state == state
    shared.client.cancel(blocker)


@pytest.mark.slow
def test_a_time_limit_warns_then_terminates_then_kills(shared):
    script = 'trap "echo warned" USR1; trap "echo terminated" TERM; while :; do sleep 1; done'
    limits = {"time": "4s", "warn_signal": "usr1", "warn_before": 1, "kill_wait": 2}
    status = shared.client.wait(shared.client.submit(script=script, **limits))

    assert shared.output(status.id) == b"warned\nterminated\n"
    assert (status.reason, status.exit_code) == ("ran past its time limit of 4 s", 137)


def test_a_child_has_the_whole_wait_even_if_its_parent_dies_at_once(shared, tmp_path):
    child = 'trap "sleep 1; echo saved; exit" TERM; touch ready; while :; do sleep 0.1; done'
    job = shared.client.submit(script=f"sh -c '{child}' & wait", cwd=str(tmp_path), kill_wait=100)
    eventually((tmp_path / "ready").exists)
    shared.client.cancel(job)

    assert shared.output(job, follow=True) == b"saved\n"


def test_a_tree_that_keeps_forking_is_killed_whole(shared, tmp_path):
    chain = 'echo $$ >> pids; trap "" TERM; [ -e stop ] || { setsid sh "$0" & sleep 0.01; }'
    (tmp_path / "chain").write_text(chain)
    script = "for _ in 1 2 3; do sh chain; done; sleep 1000"
    job = shared.client.submit(
        script=script, cwd=str(tmp_path), kill_wait=0, env={"ME": f"{tmp_path}!"}
    )
    try:
        eventually(
            lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").stat().st_size > 500
        )
        shared.client.cancel(job)
        shared.client.wait(job)
        written = (tmp_path / "pids").read_text()

        assert not processes.descendants_mentioning(f"{tmp_path}!")
        assert (tmp_path / "pids").read_text() == written
    finally:
        (tmp_path / "stop").touch()


def test_when_a_keeper_dies_the_agent_kills_that_rank_and_no_other(shared, tmp_path):
    bystander = Ledger(tmp_path / "ledger")
    other = shared.client.submit(bystander.command, nodes=2)
    script = f"echo $PPID > keeper\n{UNRULY}"
    job = shared.client.submit(script=script, cwd=str(tmp_path), requeues=0)
    pids = pids_in(tmp_path)
    keeper = psutil.Process(int((tmp_path / "keeper").read_text()))
    assert keeper in psutil.Process().children(recursive=True)
    keeper.send_signal(signal.SIGKILL)

    assert "keeper died" in shared.client.wait(job).reason
    assert not any(map(processes.is_alive, pids))
    bystander.finish()
    assert [a.state for a in shared.client.wait(other).attempts] == ["completed"]

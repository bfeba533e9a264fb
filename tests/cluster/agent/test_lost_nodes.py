"""Nodes that die, freeze, are cut off, or lose their agent."""

import os
import signal
import sys

import psutil
import pytest

from tests.support import processes
from tests.support.ledger import Ledger
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

# The child cannot exec until somebody opens the pipe, and the parent cannot go on until it has.
HELD_IN_VFORK = """
import os, sys
os.write(1, b"%d" % os.getpid())
opening = (os.POSIX_SPAWN_OPEN, 0, sys.argv[1], os.O_RDONLY, 0)
os.posix_spawnp("true", ["true"], {}, file_actions=[opening])
os.wait()
"""


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def link(cluster, request):
    """Node `a` runs, and reaches the bus through this proxy."""
    cluster.start_control_plane_as_one()
    with Proxy(cluster.port) as proxy:
        settings = getattr(request, "param", {})
        cluster.start_nodes("a", env={"VOLERY_URL": proxy.url, **settings})
        yield proxy


def start_on_a(cluster, ledger, **fields):
    """Run the ledger job on `a`, with `b` standing by."""
    job = cluster.client.submit(ledger.command, **fields)
    first = ledger.wait_for(attempt=1)
    cluster.running_on(job)
    cluster.start_nodes("b")
    cluster.wait_for_committee("a", "b")
    return job, first


def finish(cluster, ledger, job):
    ledger.finish()
    status = cluster.client.wait(job)
    assert status.state == "completed", status.reason
    assert not ledger.has_overlap()
    return [(start.attempt, start.node) for start in ledger.starts()]


@pytest.mark.usefixtures("link")
@pytest.mark.parametrize("task_first", [False, True])
@pytest.mark.slow
def test_a_killed_nodes_job_completes_on_another(cluster, ledger, task_first):
    job, first = start_on_a(cluster, ledger)
    if task_first:
        node = [psutil.Process(first.pid), *reversed(cluster.node_processes("a"))]
        processes.send(node, signal.SIGKILL)
    cluster.kill_node("a")
    ledger.wait_for(attempt=2)

    assert finish(cluster, ledger, job) == [(1, "a"), (2, "b")]
    eventually(lambda: cluster.node("a").state == "failed")


def test_a_cut_off_attempt_stops_before_its_successor_and_is_killed_on_return(
    cluster, link, ledger
):
    job, first = start_on_a(cluster, ledger)
    link.cut()
    ledger.wait_for(attempt=2)
    assert processes.is_stopped(first.pid)
    link.heal()
    eventually(lambda: not processes.is_alive(first.pid))
    eventually(lambda: cluster.node("a").state == "available")

    assert cluster.client.status(job).state in ("scheduled", "running")
    assert finish(cluster, ledger, job) == [(1, "a"), (2, "b")]


@pytest.mark.slow
def test_a_task_that_is_caught_in_a_vfork_is_paused_and_continued(cluster, tmp_path):
    cluster.configure(max_outage=0)
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    os.mkfifo(gate := tmp_path / "gate")
    job = cluster.client.submit([sys.executable, "-c", HELD_IN_VFORK, str(gate)])
    task = psutil.Process(int(eventually(lambda: cluster.output(job))))
    (child,) = eventually(task.children)
    assert not processes.is_stopped(task.pid)
    cluster["control"].signal(signal.SIGSTOP)  # So that the lease lapses and no verdict comes.
    eventually(lambda: processes.is_stopped(child.pid))
    assert processes.is_stopped(task.pid)
    cluster["control"].signal(signal.SIGCONT)
    gate.write_text("")

    assert [attempt.state for attempt in cluster.client.wait(job).attempts] == ["completed"]


@pytest.mark.slow
def test_without_requeue_a_cut_off_job_starts_once_and_names_its_node(cluster, link, ledger):
    job, first = start_on_a(cluster, ledger, requeues=0)
    link.cut()
    status = cluster.client.wait(job)
    link.heal()
    eventually(lambda: not processes.is_alive(first.pid))

    assert status.reason.startswith("node a was lost")
    assert ledger.starts() == [first]


@pytest.mark.slow
def test_a_blip_within_the_grace_neither_pauses_nor_restarts(cluster, link, ledger):
    job, _ = start_on_a(cluster, ledger, grace="10m")
    link.cut()
    eventually(lambda: cluster.node("a").state == "failed")
    ledger.wait_for_more()
    assert "node a is silent" in cluster.client.status(job).reason
    link.heal()

    assert finish(cluster, ledger, job) == [(1, "a")]


@pytest.mark.slow
def test_a_job_that_continues_runs_beside_its_successor_until_its_node_returns(
    cluster, link, ledger
):
    _, first = start_on_a(cluster, ledger, on_disconnect="continue")
    link.cut()
    eventually(ledger.has_overlap)
    link.heal()

    eventually(lambda: not processes.is_alive(first.pid))


@pytest.mark.usefixtures("link")
@pytest.mark.slow
def test_the_lease_holds_when_the_agent_is_frozen_and_its_task_is_not(cluster, ledger):
    job, first = start_on_a(cluster, ledger)
    cluster["a"].signal(signal.SIGSTOP)
    ledger.wait_for(attempt=2)
    cluster["a"].signal(signal.SIGCONT)
    eventually(lambda: not processes.is_alive(first.pid))

    assert finish(cluster, ledger, job) == [(1, "a"), (2, "b")]


@pytest.mark.usefixtures("link")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_agent_that_restarts_soon_adopts_its_attempt(cluster, ledger, number):
    job, _ = start_on_a(cluster, ledger, grace="1m")
    cluster["a"].signal(number)
    cluster["a"].process.wait(60)
    cluster["a"].start()
    cluster["a"].wait_for_log("joined")
    ledger.wait_for_more()

    assert finish(cluster, ledger, job) == [(1, "a")]


@pytest.mark.parametrize(
    ("restarts", "link"),
    [("late", {}), ("never", {"VOLERY_ABANDON_AFTER": "3"})],
    indirect=["link"],
)
@pytest.mark.slow
def test_an_attempt_whose_agent_is_away_too_long_is_ended(cluster, link, ledger, restarts):
    job, first = start_on_a(cluster, ledger)
    cluster["a"].kill()
    ledger.wait_for(attempt=2)
    if restarts == "late":
        cluster["a"].start()
    eventually(lambda: not processes.is_alive(first.pid))

    assert finish(cluster, ledger, job) == [(1, "a"), (2, "b")]


@pytest.mark.usefixtures("link")
def test_a_restarted_agent_reports_what_ended_meanwhile(cluster):
    script = "echo before; until [ -e finish ]; do sleep 0.05; done; echo after; exit 4"
    job = cluster.client.submit(script=script, cwd=str(cluster.folder), grace="1m")
    eventually(lambda: cluster.output(job))
    cluster["a"].kill()
    (cluster.folder / "finish").touch()
    eventually(lambda: not cluster.node_processes("a"))
    cluster["a"].start()

    status = cluster.client.wait(job)
    assert (status.exit_code, len(status.attempts)) == (4, 1)
    assert cluster.output(job) == b"before\nafter\n"


@pytest.mark.usefixtures("link")
@pytest.mark.slow
def test_strays_of_an_agent_and_keeper_that_died_together_go_when_the_agent_returns(
    cluster, ledger
):
    job = cluster.client.submit(ledger.command, grace="1m")
    first = ledger.wait_for(attempt=1)
    keeper = psutil.Process(first.pid).parent()
    cluster["a"].kill()
    keeper.kill()
    ledger.wait_for_more()
    cluster["a"].start()
    ledger.wait_for(attempt=2)

    assert not processes.is_alive(first.pid)
    assert finish(cluster, ledger, job) == [(1, "a"), (2, "a")]


@pytest.mark.usefixtures("link")
@pytest.mark.slow
def test_a_second_agent_with_the_same_name_is_refused(cluster, ledger):
    job = cluster.client.submit(ledger.command, grace="1m")
    ledger.wait_for(attempt=1)
    (other := cluster.folder / "other").mkdir()
    (other / "agent.json").write_bytes((cluster.home / "agent.json").read_bytes())
    same_machine = cluster.cli("serve", "agent", "--name", "a")
    (other / "sitecustomize.py").write_text(
        "import volery_services.agent.core.session as it; it._NAME_TIMEOUT = 0.4"
    )
    env = {"VOLERY_HOME": str(other), "PYTHONPATH": str(other)}
    other_machine = cluster.cli("serve", "agent", "--name", "a", env=env)

    for refused in (same_machine, other_machine):
        assert refused.returncode == 1
        assert b"is already node a" in refused.stderr.splitlines()[-1]
    assert finish(cluster, ledger, job) == [(1, "a")]


@pytest.mark.usefixtures("link")
@pytest.mark.slow
def test_a_job_that_kills_its_node_each_time_stops_at_its_own_limit(cluster, ledger):
    job, _ = start_on_a(cluster, ledger, requeues=1)
    cluster.kill_node("a")
    ledger.wait_for(attempt=2)
    cluster.start_nodes("c")
    cluster.wait_for_committee("b", "c")
    cluster.kill_node("b")

    assert "that makes 2 faults of nodes, and the job allows 1" in cluster.client.wait(job).reason


@pytest.mark.slow
def test_a_gang_that_loses_a_node_stops_whole_and_runs_again(cluster, ledger):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", "c")
    cluster.wait_for_committee("a", "b", "c")
    job = cluster.client.submit(ledger.command, nodes=2)
    eventually(lambda: len(ledger.starts()) == 2)
    cluster.kill_node(dead := ledger.starts()[0].node)
    eventually(lambda: len(ledger.starts()) == 4)

    assert {node for _, node in finish(cluster, ledger, job)[2:]} == {"a", "b", "c"} - {dead}


@pytest.mark.slow
def test_every_byte_is_there_when_the_nodes_are_gone(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", cpus=2)
    jobs = [cluster.client.submit(["printf", f"\\{byte:03o}"]) for byte in range(100)]
    assert cluster.output(jobs[-1], follow=True) == bytes([99])
    for job in jobs:
        cluster.client.wait(job)
    for name in "ab":
        cluster.kill_node(name)

    assert b"".join(cluster.output(job) for job in jobs) == bytes(range(100))

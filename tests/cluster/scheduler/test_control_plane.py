"""Services and the bus that die or freeze, with one server."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import processes
from tests.support.cluster import CONTROL_PLANE
from tests.support.ledger import Ledger
from tests.support.waiting import eventually


def ledgers_on_every_node(cluster):
    cluster.start_nodes("a", "b")
    ledgers = [Ledger(cluster.folder / f"ledger-{number}") for number in range(2)]
    running = {cluster.client.submit(ledger.command): ledger for ledger in ledgers}
    for job in running:
        cluster.running_on(job)
    return running


def assert_none_restarts(cluster, running):
    for job, ledger in running.items():
        ledger.wait_for_more()
        ledger.finish()
        assert [attempt.state for attempt in cluster.client.wait(job).attempts] == ["completed"]
        assert len(ledger.starts()) == 1


@pytest.mark.parametrize(
    "kills",
    [
        pytest.param([["scheduler"]], id="scheduler"),
        pytest.param(
            [["scheduler"], ["bus"], ["bus", "scheduler"]], id="all", marks=pytest.mark.slow
        ),
    ],
)
def test_every_acknowledged_job_exists_once_and_completes_through_kills(cluster, kills):
    cluster.start_control_plane()
    cluster.start_nodes("a", "b", cpus=2)
    (runs := cluster.folder / "runs").touch()
    acknowledged, client, is_enough = {}, cluster.client, False

    def keep_submitting(thread):
        for number in range(10_000):
            name = f"{thread}-{number}"
            acknowledged[client.submit(script=f"echo {name} >> {runs}", name=name)] = name
            if is_enough:
                return number + 1
            time.sleep(0.02)
        raise AssertionError

    with ThreadPoolExecutor() as pool:
        submitters = [pool.submit(keep_submitting, thread) for thread in range(3)]
        try:
            for victims in kills:
                goal = len(acknowledged) + 30
                eventually(lambda goal=goal: len(acknowledged) >= goal)
                for name in victims:
                    cluster[name].kill()
                for name in victims:
                    cluster[name].start()
                    cluster[name].wait_for_log("bus is listening" if name == "bus" else "started")
        finally:
            is_enough = True

    assert sum(submitter.result() for submitter in submitters) == len(acknowledged)
    assert {client.wait(job).state for job in acknowledged} == {"completed"}
    assert {job.id: job.name for job in client.jobs()} == acknowledged
    assert sorted(runs.read_text().split()) == sorted(acknowledged.values())


@pytest.mark.slow
def test_a_control_plane_that_is_frozen_past_every_timeout_restarts_nothing(cluster):
    cluster.configure(max_outage=0)  # The hard case is that the jobs have been paused.
    cluster.start_control_plane()
    running = ledgers_on_every_node(cluster)
    for name in ("bus", *CONTROL_PLANE):
        cluster[name].signal_tree(signal.SIGSTOP)
    time.sleep(8)  # Longer than an election (3 s), a grace (5 s) and the bus's pings (6 s).
    eventually(lambda: all(processes.is_stopped(x.starts()[0].pid) for x in running.values()))
    for name in (*CONTROL_PLANE, "bus"):
        cluster[name].signal_tree(signal.SIGCONT)

    assert_none_restarts(cluster, running)


@pytest.mark.slow
def test_a_restart_of_the_bus_restarts_nothing(cluster):
    cluster.configure(max_outage=0)  # The hard case is that the jobs have been paused.
    cluster.start_control_plane()
    running = ledgers_on_every_node(cluster)
    cluster["bus"].kill()
    eventually(lambda: all(processes.is_stopped(x.starts()[0].pid) for x in running.values()))
    cluster["bus"].start()

    assert_none_restarts(cluster, running)


@pytest.mark.parametrize("role", ["scheduler", "detector"])
@pytest.mark.slow
def test_a_standby_takes_over_and_a_deposed_leader_that_wakes_does_no_harm(cluster, role):
    cluster.start_control_plane()
    running = ledgers_on_every_node(cluster)
    old = cluster[role]
    old.wait_for_log("leading")
    standby = cluster.start("standby", "serve", role)
    standby.wait_for_log("started")
    old.signal(signal.SIGSTOP)
    # The frozen scheduler is sent these requests too, and reads them when it wakes.
    queued = cluster.client.submit(["true"])
    standby.wait_for_log("leading")
    time.sleep(6)  # Longer than a grace, which a detector that trusted itself would act on.
    old.signal(signal.SIGCONT)
    eventually(lambda: cluster.client.status(queued) and not old.leads)

    standby.kill()
    eventually(lambda: old.leads)
    assert_none_restarts(cluster, running)
    assert cluster.client.wait(queued).state == "completed"
    assert len(cluster.client.jobs()) == 3


@pytest.mark.slow
def test_a_new_detector_fails_a_node_that_died_while_there_was_none(cluster):
    cluster.start_control_plane()
    running = ledgers_on_every_node(cluster)
    cluster["detector"].kill()
    cluster.kill_node("a")
    cluster["detector"].start()
    for ledger in running.values():
        ledger.finish()

    assert [cluster.client.wait(job).hosts for job in running] == [["b"], ["b"]]


@pytest.mark.slow
def test_an_end_waits_for_a_store_and_any_store_will_do(cluster):
    cluster.start_control_plane("scheduler", "detector")
    cluster.start_nodes("a")
    job = cluster.client.submit(script="echo kept; touch done", cwd=str(cluster.folder))
    eventually((cluster.folder / "done").exists)
    assert not cluster.client.status(job).state.ended

    cluster.start("store")
    assert cluster.output(job, follow=True) == b"kept\n"
    cluster.start("standby", "serve", "store").wait_for_log("started")
    cluster["store"].signal(signal.SIGSTOP)
    assert cluster.output(cluster.client.submit(["echo", "again"]), follow=True) == b"again\n"
    assert cluster.output(job) == b"kept\n"

"""Gangs of real processes: they meet, stop together, and carry on from their checkpoint."""

import sys

import pytest

from tests.support import processes
from tests.support.checkpoints import latest_checkpoint
from tests.support.waiting import eventually

# Rank 0 takes a call from each other rank on the master port, and all listen on their own.
MEET = """
import os, socket
from volery import task
gang, master = task.gang(), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
own = socket.create_server(gang.peers[gang.rank][2:])
if gang.rank == 0:
    server = socket.create_server(master)
    heard = [server.accept()[0].recv(100).decode() for _ in gang.peers[1:]]
    assert heard == [gang.secret] * len(heard)
    print(master[1], *(peer.port for peer in gang.peers))
    print(open(os.environ["VOLERY_HOSTFILE"]).read(), end="")
while gang.rank and (call := socket.socket()).connect_ex(master):
    os.sched_yield()
if gang.rank:
    call.sendall(gang.secret.encode())
"""

# The first attempt commits steps 1 and 2 on both ranks, and step 3 on rank 0 alone.
COUNT = """
import os, pathlib, sys, time
from volery import task
rank, state = int(os.environ["RANK"]), pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"], "state")
if os.environ["VOLERY_ATTEMPT"] != "1":
    sys.exit(print(state.read_text()))
for step in range(1, 4 - rank):
    state.write_text(f"rank {rank} at step {step}")
    task.checkpoint()
print(os.getpid(), flush=True)
while not (rank == 1 and os.path.exists(sys.argv[1])):
    time.sleep(0.05)
sys.exit(7)
"""


def pids_of(cluster, job, count):
    def said():
        return len(pids := cluster.output(job).split()) == count and list(map(int, pids))

    return eventually(said)


def test_each_attempt_has_a_host_file_a_master_and_ports_of_its_own(shared):
    jobs = [shared.client.submit([sys.executable, "-c", MEET], ranks=3) for _ in range(2)]
    assert [shared.client.wait(job).reason for job in jobs] == ["exited with code 0"] * 2
    ports, hosts = zip(*(shared.output(job).decode().splitlines() for job in jobs), strict=True)

    assert hosts == ("127.0.0.1 slots=3",) * 2
    assert all(len(set(line.split())) == 4 for line in ports)


def test_a_plain_task_is_a_gang_of_one_and_is_told_of_no_launcher(shared):
    show = (
        "import os, volery.task as t; print(t.gang().rank, len(t.gang().peers), os.getenv('RANK'))"
    )
    shared.client.wait(job := shared.client.submit([sys.executable, "-c", show]))

    assert shared.output(job) == b"0 1 None\n"


def test_there_is_no_group_to_wait_for_when_one_rank_runs_the_command(shared):
    command = [sys.executable, "-c", "import volery.task; volery.task.gang()"]
    job = shared.client.submit(command, ranks=2, launch="first")

    assert shared.client.wait(job).exit_code == 1
    assert b"only one rank runs the command" in shared.output(job, "stderr")


@pytest.mark.parametrize("fault", ["a rank fails", "its node dies"])
@pytest.mark.slow
def test_all_stop_and_the_task_carries_on_from_its_last_whole_checkpoint(cluster, fault):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", "c")
    trigger = cluster.folder / "fail"
    job = cluster.client.submit([sys.executable, "-c", COUNT, trigger], nodes=2, retries=1)
    pids = pids_of(cluster, job, 2)
    node = cluster.client.status(job).attempts[0].nodes[1]
    eventually(lambda: latest_checkpoint(cluster.client, job).get("state") == b"rank 0 at step 2")

    trigger.touch() if fault == "a rank fails" else cluster.kill_node(node)

    first, second = cluster.client.wait(job).attempts
    named = "rank 1: exited with code 7" if fault == "a rank fails" else f"node {node} was lost"
    assert (first.reason[: len(named)], second.state) == (named, "completed")
    assert not any(map(processes.is_alive, pids))
    resumed = sorted(cluster.output(job, attempt=2).splitlines())
    assert resumed == [b"rank 0 at step 2", b"rank 1 at step 2"]


def test_no_rank_starts_if_one_cannot_be_prepared(cluster, tmp_path):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    cluster.start_nodes("b", env={"UV_NO_CONFIG": "neither true nor false"})

    job = cluster.client.submit(["touch", tmp_path / "started"], nodes=2, packages="# None.")

    status = cluster.client.wait(job)
    assert status.state == "failed"
    assert f"rank {status.attempts[0].nodes.index('b')}: its packages" in status.reason
    assert not (tmp_path / "started").exists()


def test_gangs_that_each_need_every_node_take_turns(shared):
    jobs = [shared.client.submit(["true"], nodes=2, cpus=3) for _ in range(4)]

    assert {shared.client.wait(job).state for job in jobs} == {"completed"}

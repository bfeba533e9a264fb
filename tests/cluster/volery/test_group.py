"""Tests groups as jobs, on real nodes that die and pause."""

import re
import signal
import subprocess
import sys

import pytest

from tests.support import processes
from tests.support.paths import ROOT
from tests.support.waiting import eventually

KMEANS = [str(ROOT / "examples/kmeans.py"), "--points=5000", "--rounds=6"]
HELD_AFTER_ROUND_THREE = """
import itertools, pathlib, runpy, sys, time, volery.group
_, folder, *sys.argv = sys.argv
allreduce, rounds = volery.group.Group.allreduce, itertools.count(1)

def held(group, sums):
    if next(rounds) == 4:
        pathlib.Path(folder, f"held-{group.rank}").touch()
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.05)
    return allreduce(group, sums)

volery.group.Group.allreduce = held
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def undisturbed():
    """Return a single rank's output. The sums are exact, so any number of ranks must match it."""
    return subprocess.check_output([sys.executable, *KMEANS])


def start_kmeans(cluster, **options):
    """Run k-means until it is halfway, and return the job and its nodes."""
    command = [sys.executable, "-c", HELD_AFTER_ROUND_THREE, str(cluster.folder), *KMEANS]
    job = cluster.client.submit(command, nodes=3, checkpoint_by="first", **options)
    eventually(lambda: len(list(cluster.folder.glob("held-*"))) == 3, 120)
    return job, cluster.client.status(job).attempts[-1].nodes


def rounds(cluster, job, attempt):
    log = cluster.output(job, "stderr", attempt=attempt)
    return [int(number) for number in re.findall(rb"^round (\d+)", log, re.MULTILINE)]


@pytest.mark.slow
def test_kmeans_loses_a_node_midway_and_ends_as_an_undisturbed_run(cluster, undisturbed):
    cluster.start_control_plane_as_one()
    cluster.start_nodes(*"abcd")
    job, nodes = start_kmeans(cluster)

    cluster.kill_node(nodes[1])
    (cluster.folder / "go").touch()
    status = cluster.client.wait(job)

    assert status.state == "completed", status.reason
    assert rounds(cluster, job, attempt=2) == [4, 5, 6]
    assert cluster.output(job, attempt=2) == undisturbed


@pytest.mark.slow
def test_a_node_that_pauses_within_the_grace_kills_no_run(cluster, undisturbed):
    cluster.start_control_plane_as_one()
    cluster.start_nodes(*"abc")
    job, nodes = start_kmeans(cluster, grace="2m")
    paused = cluster.node_processes(nodes[1])

    processes.send(paused, signal.SIGSTOP)
    (cluster.folder / "go").touch()
    eventually(lambda: cluster.node(nodes[1]).state == "failed")
    assert 4 not in rounds(cluster, job, attempt=1)
    processes.send(paused, signal.SIGCONT)
    status = cluster.client.wait(job)

    assert (status.state, status.attempts[-1].attempt) == ("completed", 1), status.reason
    assert cluster.output(job) == undisturbed


def test_the_rank_that_failed_is_named_and_not_those_that_it_told(shared):
    program = """
import volery.group
with volery.group.join() as group:
    group.barrier()
    if group.rank == 2:
        raise SystemExit(7)
    group.barrier()
"""
    job = shared.client.submit([sys.executable, "-c", program], ranks=4)
    status = shared.client.wait(job)

    assert (status.state, status.exit_code) == ("failed", 7)
    assert "rank 2" in status.reason


@pytest.mark.parametrize("absent", [0, 3])
def test_a_rank_that_ends_without_joining_fails_the_others(shared, absent):
    program = (
        f"import os, volery.group\nos.environ['VOLERY_RANK'] == '{absent}' or volery.group.join()"
    )
    job = shared.client.submit([sys.executable, "-c", program], ranks=4)

    assert shared.client.wait(job, 120).state == "failed"
    assert re.search(
        rf"rank {absent} on . ended without joining", shared.output(job, "stderr").decode()
    )

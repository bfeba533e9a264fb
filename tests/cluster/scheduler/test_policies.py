"""The policies with real services, agents and users."""

import json
import time

import pytest

from tests.support.files import add_user
from tests.support.waiting import eventually
from volery import Client


def test_a_million_tasks_hold_up_neither_a_colleague_nor_a_wide_job(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", cpus=2)
    flood = cluster.client.submit(["sleep", "0.1"], array="1-1000000")
    eventually(lambda: cluster.client.status(flood).tasks["completed"])

    with Client(add_user(cluster, "bob")) as bob:
        jobs = [bob.submit(["true"]), cluster.client.submit(["true"], nodes=2, cpus=2)]
        assert [bob.wait(job, 120).state for job in jobs] == ["completed", "completed"]
    cluster.client.cancel(flood)
    assert cluster.client.wait(flood).tasks["cancelled"] > 990_000


def test_a_preempted_task_is_warned_and_runs_again_at_no_cost(cluster, tmp_path):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    script = "[ -e warned ] && exit; trap 'touch warned; exit 1' TERM; touch began; sleep 99d"
    low = cluster.client.submit(["sh", "-c", script], cwd=tmp_path, preemptible=True)
    eventually((tmp_path / "began").exists)
    high = cluster.client.submit(["test", "-e", tmp_path / "warned"], priority=1)

    assert cluster.client.wait(high).state == "completed"
    reasons = [attempt.reason for attempt in cluster.client.wait(low).attempts]
    assert reasons == [f"preempted by job {high}", "exited with code 0"]


def test_why_explains_the_policy_of_the_settings_and_a_new_node_ends_the_wait(cluster):
    cluster.configure(policy="fcfs")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    cluster.client.submit(["sleep", "600"], time="1h")
    cluster.client.submit(["true"], time="2h", name="second\x1b[2J")
    job = cluster.client.submit(["true"], time="1s", priority=9)

    told = json.loads(cluster.cli("why", job, "--json").stdout)
    assert told["expected_start"] == pytest.approx(time.time() + 3 * 3600, abs=300)
    printed = cluster.cli("why", job).stdout.decode()
    assert "waiting for room (nodes: 1 busy)" in printed
    assert printed.split()[-5:] == [
        r"second\x1b[2J",
        cluster.credential.user,
        "1",
        "submitted",
        "earlier",
    ]

    cluster.start_nodes("b")
    assert cluster.client.wait(job).state == "completed"


def test_a_mistyped_policy_stops_the_scheduler_with_its_name(cluster):
    cluster.configure(policy="fair+backfil")
    refused = cluster.cli("serve", "scheduler")

    assert (refused.returncode, b"policy: 'backfil' is none of" in refused.stderr) == (2, True)

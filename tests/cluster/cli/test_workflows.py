"""Graphs of jobs: from files, from recorded workflows, and from Snakemake's profile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.paths import ROOT
from tests.support.waiting import eventually
from volery import VoleryError

RECORDED = ROOT.parent / "shared/data/workflows"
PROFILE = ROOT / "examples/snakemake/profile"


def test_the_example_pipeline(shared):
    done = shared.cli("submit", "--file", ROOT / "examples/pipeline/jobs.yaml")
    count, total, alarm = map(int, done.stdout.splitlines())

    assert shared.output(total, follow=True) == b"78,498 primes\n"
    assert shared.client.status(count).tasks["completed"] == 4
    assert shared.client.wait(alarm).state == "cancelled"


def test_ids_come_in_the_files_order_and_a_key_gives_them_again(shared, tmp_path):
    (file := tmp_path / "jobs.yaml").write_text(
        "jobs: [{name: child, command: [cat, note], after: parent},"
        " {name: parent, script: echo hi > note}]"
    )
    printed = shared.cli("submit", "--file", file, "--key", "family").stdout
    child, parent = map(int, printed.splitlines())

    assert shared.client.submit_graph(file, key="family") == [child, parent]
    assert shared.output(child, follow=True) == b"hi\n"
    assert shared.client.status(parent).name == "parent"


def test_a_graph_is_refused_whole(shared):
    before = shared.client.submit(["true"])
    with pytest.raises(VoleryError, match="999999 does not exist"):
        shared.client.submit_graph([{"command": ["true"]}, {"command": ["true"], "after": 999999}])

    assert shared.client.submit(["true"]) == before + 1


@pytest.mark.skipif(not RECORDED.is_dir(), reason=f"the recorded workflows are not in {RECORDED}")
@pytest.mark.parametrize("name", ["montage", "sarek"])
@pytest.mark.slow
def test_a_recorded_workflow_keeps_every_dependency(shared, tmp_path, name):
    """Each task notes its start and its end in one file, whose order is that of the events."""
    workflow = json.loads(next(RECORDED.glob(f"*{name}*.json")).read_text())["workflow"]
    parents = {task["id"]: task["parents"] for task in workflow["specification"]["tasks"]}
    seconds = {task["id"]: task["runtimeInSeconds"] for task in workflow["execution"]["tasks"]}
    scale = 0.5 / max(seconds.values())
    jobs = [
        {"name": task, "command": [task, f"{seconds[task] * scale:f}"], "after": parents[task]}
        for task in reversed(parents)
    ]
    script = 'echo "start $1" >> events; sleep $2; echo "end $1" >> events'
    file = tmp_path / "jobs.json"
    file.write_text(json.dumps({"defaults": {"script": script, "cpus": 0.1}, "jobs": jobs}))

    assert shared.cli("wait", *shared.client.submit_graph(file)).returncode == 0
    events = (tmp_path / "events").read_text().splitlines()
    assert len(events) == 2 * len(parents)
    for task, its_parents in parents.items():
        for parent in its_parents:
            assert events.index(f"end {parent}") < events.index(f"start {task}")


class Snakemake:
    """Calls the profile's commands as the cluster-generic executor does."""

    def __init__(self, cluster):
        self.folder = cluster.folder
        self.env = cluster.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.config = yaml.safe_load((PROFILE / "config.yaml").read_text())

    def submit(self, text, **resources):
        (script := self.folder / "snakejob.sh").write_text(f"#!/bin/sh\n{text}\n")
        resources = type("Resources", (), self.config["default-resources"] | resources)
        command = self.config["cluster-generic-submit-cmd"].format(
            name="rule", threads=1, resources=resources
        )
        job = self._call(f'{command} "{script}"', shell=True).splitlines()[0]
        script.unlink()
        return job

    def status(self, job):
        script = PROFILE / self.config["cluster-generic-status-cmd"]
        return self._call(f"{script} '{job}'", shell=True)

    def cancel(self, *jobs):
        self._call([PROFILE / self.config["cluster-generic-cancel-cmd"], *jobs])

    def _call(self, command, **options):
        return subprocess.check_output(command, env=self.env, cwd=self.folder, text=True, **options)


def test_snakemake_can_submit_poll_and_cancel(shared):
    snakemake = Snakemake(shared)
    snakemake.env["COLOUR"] = "red"
    good = snakemake.submit('[ "$COLOUR" = red ] && [ -d home ]', runtime=5, mem_mb=100)
    slow = snakemake.submit("sleep 1000")
    assert snakemake.status(slow) == "running\n"

    snakemake.cancel(good + "000", slow)
    assert [shared.client.wait(int(job)).state for job in (good, slow)] == [
        "completed",
        "cancelled",
    ]
    assert (snakemake.status(good), snakemake.status(slow)) == ("success\n", "failed\n")


@pytest.mark.slow
def test_the_sidecar_cancels_what_is_left_of_its_own_run_alone(shared):
    snakemake = Snakemake(shared)
    another_runs = int(snakemake.submit("sleep 1000"))
    command = PROFILE / snakemake.config["cluster-generic-sidecar-cmd"]
    with subprocess.Popen(command, env=snakemake.env, stdout=subprocess.PIPE, text=True) as sidecar:
        snakemake.env["SNAKEMAKE_CLUSTER_SIDECAR_VARS"] = sidecar.stdout.readline().strip()
        ours = int(snakemake.submit("sleep 1000"))
        sidecar.terminate()

    assert shared.client.wait(ours).state == "cancelled"
    assert shared.running_on(another_runs)
    shared.client.cancel(another_runs)


@pytest.mark.slow
def test_snakemake_gets_one_of_its_words_in_an_outage_and_for_a_forgotten_job(cluster):
    snakemake = Snakemake(cluster)
    assert snakemake.status(1) == "running\n"

    cluster.configure(keep_jobs_count=1)
    cluster.start_control_plane("scheduler")
    for _ in range(2):
        cluster.client.cancel(cluster.client.submit(["true"]))
    eventually(lambda: len(cluster.client.jobs()) == 1)
    assert snakemake.status(1) == "failed\n"

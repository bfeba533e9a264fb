"""The Node.js application, on three servers, while one thing after another is killed."""

import json
import subprocess

import pytest

from tests.support.cluster import CONTROL_PLANE, Cluster
from tests.support.node import install_examples
from tests.support.waiting import eventually
from volery.transport.home import CLIENT_CREDENTIAL

JOBS = 1000


@pytest.mark.alone
@pytest.mark.timeout(600)
def test_every_result_is_handled_exactly_once(tmp_path):
    app, results = install_examples(tmp_path) / "app.js", tmp_path / "results.jsonl"

    def start():
        return subprocess.Popen(["node", app, cluster.home / CLIENT_CREDENTIAL, results, str(JOBS)])

    def until_handled(count):
        def has_come_so_far():
            assert running.poll() is None
            return results.exists() and results.read_text().count("\n") >= count

        eventually(has_come_so_far, timeout_s=200, every_s=0.01)

    with Cluster(tmp_path, servers=3) as cluster:
        cluster.start_control_plane(*CONTROL_PLANE)
        cluster.start_nodes("a", "b", cpus=2)
        running = start()
        try:
            until_handled(10)
            running.kill()
            running.wait()
            running = start()
            until_handled(30)
            cluster["scheduler"].kill()
            cluster["scheduler"].start()
            until_handled(100)
            cluster["bus-1"].kill()
            until_handled(600)
            running.kill()
            running.wait()
            running = start()
            assert running.wait(300) == 0
        finally:
            running.kill()
            running.wait()

        assert [job.key for job in cluster.client.jobs()] == [f"square-{n}" for n in range(JOBS)]
    lines = map(json.loads, results.read_text().splitlines())
    assert sorted((it["number"], it.get("square")) for it in lines) == [
        (n, n * n) for n in range(JOBS)
    ]

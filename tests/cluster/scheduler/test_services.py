"""Long-running services, with real servers as replicas."""

import sys
import urllib.request

import pytest

from tests.support.waiting import eventually

SERVER = f'exec {sys.executable} -m http.server -b "$VOLERY_ADDRESS" "$VOLERY_PORT"'
LISTENS = 'bash -c ": </dev/tcp/$VOLERY_ADDRESS/$VOLERY_PORT"'


def healthy_on(cluster, job):
    return sorted(endpoint.node for endpoint in cluster.client.endpoints(job))


@pytest.mark.slow
def test_a_service_is_looked_up_scaled_and_replaced(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", "c", cpus=4)
    (cluster.folder / "page").write_text("hello")
    flags = ("--service", "--replicas", 2, "--health-command", LISTENS)
    job = int(cluster.cli("submit", *flags, "--", "sh", "-c", SERVER).stdout)
    eventually(lambda: len(set(healthy_on(cluster, job))) == 2)

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    addresses = cluster.cli("endpoints", job).stdout.decode().split()
    assert [direct.open(f"http://{address}/page").read() for address in addresses] == [b"hello"] * 2

    cluster.kill_node(dead := healthy_on(cluster, job)[0])
    eventually(lambda: healthy_on(cluster, job) == sorted({"a", "b", "c"} - {dead}))

    assert cluster.cli("scale", job, 1).returncode == 0
    eventually(lambda: sum(node.ranks for node in cluster.client.nodes()) == 1)
    cluster.client.cancel(job)
    assert cluster.client.wait(job).state == "cancelled"


def test_a_replica_that_turns_unhealthy_is_restarted(shared, tmp_path):
    check = "[ $VOLERY_ATTEMPT = 2 -o ! -e sick ] || { echo feels bad; exit 3; }"
    job = shared.client.submit(
        ["sleep", "1000"],
        service=True,
        health_command=check,
        health_interval=0.1,
        cwd=str(tmp_path),
    )
    eventually(lambda: healthy_on(shared, job))
    (tmp_path / "sick").touch()
    shared.running_on(job, attempt=2)
    eventually(lambda: healthy_on(shared, job))

    first = shared.client.cancel(job).attempts[0]
    assert first.reason == "its health command exited with code 3: feels bad"


@pytest.mark.slow
def test_a_replica_that_asks_for_it_leaves_an_overloaded_node(cluster):
    cluster.configure(move_after=0, overload_at=1e6)
    cluster.start_control_plane_as_one()
    cluster.start_nodes("hot", env={"VOLERY_OVERLOAD_AT": "0"})
    job = cluster.client.submit(["sleep", "1000"], service=True, move_when_overloaded=True)
    assert cluster.running_on(job) == "hot"
    cluster.start_nodes("cool")

    assert cluster.running_on(job, attempt=2) == "cool"
    assert cluster.client.status(job).attempts[0].reason == "node hot is overloaded"

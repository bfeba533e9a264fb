"""Transfers on slow links whose queue is long enough to cost any node that fills it its lease."""

import random
import subprocess

import pytest

from tests.support.cluster import VOLERY
from tests.support.files import complete, shell, tree
from tests.support.proxy import Bottleneck, Proxy
from tests.support.waiting import eventually
from volery import Client
from volery.transport.home import CLIENT_CREDENTIAL

QUEUE_S = 10
RESULTS = '"$VOLERY_RESULTS_DIR"'


@pytest.fixture
def proxy(cluster):
    cluster.start_control_plane_as_one()
    with Proxy(cluster.port) as proxy:
        yield proxy


def noise(cluster, size):
    (path := cluster.folder / "data").write_bytes(random.Random(size).randbytes(size))
    return path


def slow_down(proxy, bits_per_s, round_trip_s):
    proxy.bottleneck = Bottleneck(bits_per_s, round_trip_s, QUEUE_S)
    return proxy.bottleneck


def client_behind(proxy, cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("VOLERY_URL", proxy.url)
        return Client(cluster.home / CLIENT_CREDENTIAL, timeout_s=90)


def ran_once(client, job):
    return all(attempt.attempt == 1 for attempt in client.status(job).attempts)


@pytest.mark.slow
def test_heavy_output_costs_a_node_no_heartbeats_and_shows_its_progress(cluster, proxy):
    cluster.start_nodes("a", cpus=4, env={"VOLERY_URL": proxy.url})
    client, data, link = cluster.client, noise(cluster, 900_000), slow_down(proxy, 2e6, 0.15)

    job = client.submit(["cat", str(data)], array="1-3")
    single = client.submit(["cat", str(data)])

    eventually(lambda: "sending its output" in client.status(single).reason)
    assert cluster.output(complete(client, job)) == 3 * data.read_bytes()
    assert cluster.output(complete(client, single)) == data.read_bytes()
    assert ran_once(client, job)
    assert link.up.carried_bytes < 1.25 * 4 * 900_000


@pytest.mark.slow
def test_nodes_that_share_a_link_each_fetch_the_files_once(cluster, proxy):
    cluster.start_nodes(*"abcd", env={"VOLERY_URL": proxy.url})
    client, link = cluster.client, slow_down(proxy, 5e6, 0.05)

    job = shell(client, "wc -c < data", send=noise(cluster, 2_000_000), array="1-4")

    assert cluster.output(complete(client, job)) == 4 * b"2000000\n"
    assert ran_once(client, job)
    assert link.down.carried_bytes < 1.25 * 4 * 2_000_000


@pytest.mark.slow
def test_a_user_logs_in_sends_and_fetches_on_the_slowest_link(cluster, proxy, monkeypatch):
    cluster.start_nodes("a")
    data, link, told = noise(cluster, 150_000), slow_down(proxy, 256e3, 0.3), set()

    with client_behind(proxy, cluster, monkeypatch) as client:
        job = shell(client, f"mv data {RESULTS}", send=data, progress=lambda *it: told.add(it))
        client.fetch(
            complete(client, job), cluster.folder / "out", progress=lambda *it: told.add(it)
        )

    assert tree(cluster.folder / "out") == {"data": data.read_bytes()}
    assert link.carried_bytes < 1.5 * 2 * 150_000
    halfway = {doing for doing, done, total in told if 0.3 < done / total < 0.7}
    assert halfway >= {"sending", "fetching"}


@pytest.mark.slow
def test_input_crosses_a_slow_link_to_the_store_and_again_to_the_node(cluster, proxy):
    far = {"VOLERY_URL": proxy.url}
    cluster.start_nodes("a", env=far)
    data, link = noise(cluster, 300_000), slow_down(proxy, 2e6, 0.15)

    with data.open("rb") as stdin:
        command = [*VOLERY, "run", "cmp", "-", data]
        subprocess.run(command, env=cluster.env | far, stdin=stdin, check=True, timeout=120)

    assert link.up.carried_bytes < 2 * 300_000


def test_a_transfer_goes_on_within_a_chunk_after_a_lost_connection(cluster, proxy, monkeypatch):
    cluster.start_nodes("a")
    data, link, broken = noise(cluster, 500_000), slow_down(proxy, 2e6, 0), set()

    def break_late(doing, done, total):
        if doing in {"sending", "fetching"} - broken and 0.7 * total < done < total:
            broken.add(doing)
            proxy.heal()

    with client_behind(proxy, cluster, monkeypatch) as client:
        job = complete(client, shell(client, f"mv data {RESULTS}", send=data, progress=break_late))
        client.fetch(job, cluster.folder / "out", progress=break_late)

    assert tree(cluster.folder / "out") == {"data": data.read_bytes()}
    assert broken == {"sending", "fetching"}
    assert max(link.up.carried_bytes, link.down.carried_bytes) < 1.6 * 500_000

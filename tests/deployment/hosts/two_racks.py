"""A real cluster across the racks of `with-racks.sh`. These change the network, in this order."""

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator

import pytest

from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery import Topology
from volery_services.bus.server import configure

A, B = ["a1", "a2", "a3"], ["b1", "b2", "b3"]
FAR_US = 5_000
"""Half the round trip between the racks, and a hundred times that inside one."""

pytestmark = pytest.mark.skipif(
    "rack-a" not in dict(socket.if_nameindex()).values(), reason="run by test_beds.py"
)


@pytest.fixture(scope="module")
def bed(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with Cluster(tmp_path_factory.mktemp("racks")) as cluster:
        configure(cluster.home, listen="10.77.0.1")
        cluster.start_bus()
        cluster.start("control", "serve", "scheduler", "detector", "store", "topology", "dashboard")
        # In turns, so that the order of joining is no hint.
        for host in ("a1", "b1", "a2", "b2", "a3", "b3"):
            cluster.start_node(host, prefix=("ip", "netns", "exec", host))
        for host in A + B:
            cluster[host].wait_for_log("joined")
        yield cluster


def until(bed: Cluster, what: str, holds: Callable[[Topology], bool]) -> Topology:
    started = time.monotonic()
    topology = eventually(lambda: holds(seen := bed.client.topology()) and seen, 90, 0.2)
    print(f"{what} after {time.monotonic() - started:.1f} s")
    return topology


def sources(topology: Topology, ones: list[str], others: list[str]) -> set[str]:
    if not all(map(topology.knows, ones + others)):
        return set()
    return {topology.distance(a, b).source for a in ones for b in others if a != b}


def is_whole(topology: Topology) -> bool:
    return sources(topology, A + B, A + B) == {"measured"} and topology.clusterize() == [A, B]


@contextlib.contextmanager
def dropping(match: str) -> Iterator[None]:
    rule = f"table bridge t {{ chain c {{ type filter hook forward priority 0; {match} drop; }}; }}"
    subprocess.run(["nft", rule], check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete table bridge t"], check=True)


def test_the_racks_are_found_unaided(bed: Cluster) -> None:
    topology = until(bed, "racks found", is_whole)

    print(bed.cli("topology", "show").stdout.decode())
    assert topology.distance("a1", "10.77.0.22").rtt_us >= FAR_US
    assert topology.distance("b1", "b2").rtt_us < FAR_US


def test_a_three_node_job_lands_in_one_rack_every_time(bed: Cluster) -> None:
    client = bed.client
    # This waits until the scheduler has the measurements too.
    jobs = [client.wait(client.submit(["true"], nodes=6, within="1s"))]
    jobs += [client.wait(client.submit(["true"], nodes=3)) for _ in range(10)]
    near = client.wait(client.submit(["true"], nodes=2, near="b3"))

    assert {job.state for job in [*jobs, near]} == {"completed"}
    assert all(sorted(job.hosts) in (A, B) for job in jobs[1:])
    assert all(job.diameter_us < FAR_US and job.measured_at for job in jobs[1:])
    assert set(near.hosts) <= set(B)


def test_a_job_waits_rather_than_break_its_bound(bed: Cluster) -> None:
    job = bed.client.submit(["true"], nodes=4, within="5ms")

    eventually(lambda: "ms apart, over the 5 ms asked for" in bed.client.status(job).reason)

    assert bed.client.status(job).state == "queued"
    bed.client.cancel(job)


def partitioned(bed: Cluster) -> list[list[str]]:
    alerts = json.loads(bed.cli("alerts", "--json").stdout)
    return [alert["hosts"] for alert in alerts if alert["kind"] == "partition"]


def test_a_partition_shows_as_unreachable_and_as_an_alert_and_heals(bed: Cluster) -> None:
    names = bed.client.topology().clusters()

    with dropping('iifname "up-*"'):
        cut = until(bed, "partition seen", lambda seen: sources(seen, A, B) == {"unreachable"})
        eventually(lambda: B in partitioned(bed), every_s=4)
    healed = until(bed, "healing seen", is_whole)

    assert sources(cut, A, A) == {"measured"}
    assert cut.clusters() == healed.clusters() == names


def test_a_host_that_is_moved_shows_in_the_other_rack(bed: Cluster) -> None:
    subprocess.run(["ip", "link", "set", "v-a3", "master", "rack-b"], check=True)

    def has_moved(topology: Topology) -> bool:
        rtts = [topology.distance("a3", other).rtt_us or 0 for other in ("b1", "a1")]
        return 0 < rtts[0] < FAR_US <= rtts[1]

    assert until(bed, "move seen", has_moved).distance("a3", "a1").source == "measured"


def test_without_udp_the_bus_gives_an_estimate(bed: Cluster) -> None:
    with dropping("ip protocol udp"):
        topology = until(bed, "fallback", lambda seen: sources(seen, A + B, A + B) == {"estimated"})
        shown = bed.cli("topology", "show").stdout.decode()
        job = bed.client.wait(bed.client.submit(["true"], nodes=2))

    assert topology.distance("a1", "b1").basis == "bus"
    assert topology.distance("a1", "b1").rtt_us >= FAR_US
    assert "UDP is blocked" in shown
    assert job.state == "completed"

"""What transfers cost on slow links: their time, the bytes carried, and any nodes lost.

python -m benchmarks.slow_links [output] [shared] [slowest] [client]

Each link queues up to 10 s of traffic, so a sender that fills the queue loses its heartbeats.
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.proxy import Bottleneck, Proxy
from volery import Client, VoleryError
from volery.transport.home import CLIENT_CREDENTIAL

QUEUE_S = 10.0
GIVE_UP_S = 80.0


@contextlib.contextmanager
def measured(what: str, payload: int, cluster: Cluster, proxy: Proxy) -> Iterator[None]:
    def rejoins() -> int:
        return sum(service.events().count("rejoined") for service in cluster.services.values())

    link = proxy.bottleneck
    began_at, link.up.longest_wait_s, link.down.longest_wait_s = time.monotonic(), 0, 0
    carried, connections, rejoined = link.carried_bytes, proxy.connections, rejoins()
    try:
        yield
        outcome = f"{time.monotonic() - began_at:.1f} s"
    except VoleryError as error:
        outcome = f"failed after {time.monotonic() - began_at:.0f} s ({error.message:.80})"
    carried = link.carried_bytes - carried
    print(
        f"{what}: {outcome}; {carried / 1e6:.2f} MB carried for {payload / 1e6:.2f} MB; "
        f"longest queue {link.longest_wait_s:.2f} s; {proxy.connections - connections} new "
        f"connections; nodes lost their lease {rejoins() - rejoined} times",
        flush=True,
    )


def complete(client: Client, script: str, **fields: object) -> int:
    status = client.wait(job := client.submit(["sh", "-c", script], **fields), GIVE_UP_S)
    if status.state != "completed":
        raise VoleryError("failed", status.reason)
    return job


def noise(cluster: Cluster, size: int) -> Path:
    (path := cluster.folder / "data").write_bytes(os.urandom(size))
    return path


def output(cluster: Cluster, proxy: Proxy) -> None:
    proxy.bottleneck = Bottleneck(2e6, 0.15, QUEUE_S)
    cluster.start_nodes("a", cpus=4, env={"VOLERY_URL": proxy.url})
    with measured("2 Mbit/s, 150 ms: four tasks print 1.5 MB each", 6_000_000, cluster, proxy):
        complete(cluster.client, "head -c 1500000 /dev/urandom", array="1-4")


def shared(cluster: Cluster, proxy: Proxy) -> None:
    proxy.bottleneck = Bottleneck(5e6, 0.05, QUEUE_S)
    cluster.start_nodes(*"abcd", env={"VOLERY_URL": proxy.url})
    with measured("four nodes share 5 Mbit/s, 50 ms: send 2 MB", 8_000_000, cluster, proxy):
        complete(cluster.client, "test -s data", send=noise(cluster, 2_000_000), array="1-4")


def slowest(cluster: Cluster, proxy: Proxy) -> None:
    proxy.bottleneck = Bottleneck(256e3, 0.3, QUEUE_S)
    cluster.start_nodes("a", env={"VOLERY_URL": proxy.url})
    script = 'head -c 200000 data; mv data "$VOLERY_RESULTS_DIR"'
    what = "256 kbit/s, 300 ms: a node fetches 0.6 MB, prints 0.2 MB and stores 0.6 MB"
    with measured(what, 1_400_000, cluster, proxy):
        complete(cluster.client, script, send=noise(cluster, 600_000))


def client(cluster: Cluster, proxy: Proxy) -> None:
    proxy.bottleneck = Bottleneck(256e3, 0.3, QUEUE_S)
    cluster.start_nodes("a")
    script = 'head -c 200000 data; mv data "$VOLERY_RESULTS_DIR"'
    os.environ["VOLERY_URL"] = proxy.url
    far = Client(cluster.home / CLIENT_CREDENTIAL)
    del os.environ["VOLERY_URL"]
    what = "256 kbit/s, 300 ms: a user sends 0.6 MB, reads 0.2 MB of logs and fetches 0.6 MB"
    with far, measured(what, 1_400_000, cluster, proxy):
        job = complete(far, script, send=noise(cluster, 600_000))
        assert sum(len(chunk.data) for chunk in far.logs(job)) == 200_000
        assert far.fetch(job, cluster.folder / "back").size == 600_000


def main() -> None:
    workloads = {workload.__name__: workload for workload in (output, shared, slowest, client)}
    for name in sys.argv[1:] or workloads:
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
            cluster.start_control_plane_as_one()
            with Proxy(cluster.port) as proxy:
                workloads[name](cluster, proxy)
            cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

"""Submit-to-result latency on an idle cluster, with default settings.

python -m benchmarks.latency
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.cluster import Cluster

SAMPLES = 300
APART_S = 0.05
WORKLOADS = {"/bin/true": ["/bin/true"], "echo, with its output stored": ["echo", "hello"]}


def sample_ms(cluster: Cluster, command: list[str]) -> float:
    time.sleep(APART_S)
    began_at = time.perf_counter()
    status = cluster.client.wait(cluster.client.submit(command))
    assert status.state == "completed", status.reason
    return 1000 * (time.perf_counter() - began_at)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        cluster.start_nodes("a", "b")
        for name, command in WORKLOADS.items():
            samples = [sample_ms(cluster, command) for _ in range(20 + SAMPLES)][20:]
            median, p99 = statistics.median(samples), statistics.quantiles(samples, n=100)[98]
            print(f"{name}: median {median:.1f} ms, 99th percentile {p99:.1f} ms")
        print(f"load average {os.getloadavg()[0]:.1f}")
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

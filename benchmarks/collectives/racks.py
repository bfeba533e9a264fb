"""Times a 64 MiB broadcast across two racks, with a tree that follows distance and one without.

tests/testbeds/sandbox.sh tests/testbeds/with-racks.sh python -m benchmarks.collectives.racks
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.collectives.__main__ import run_volery
from tests.support.cluster import Cluster
from volery_services.bus.server import configure

HOSTS = ["a1", "b1", "a2", "b2", "a3", "b3"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        configure(cluster.home, listen="10.77.0.1")
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        for host in HOSTS:
            cluster.start_nodes(host, prefix=("ip", "netns", "exec", host))
        # A bound makes the job wait until the distances are known.
        report = run_volery(cluster, "racks", nodes=len(HOSTS), within="1s")
        cluster.services.clear()
    assert [host for _, host, _, _ in report["peers"]] == HOSTS
    print("links:", ", ".join(f"{a} to {b} {rtt_us:.0f} us" for a, b, rtt_us in report["links"]))
    medians = {name: statistics.median(seconds) for name, seconds in report["times"].items()}
    for name, edges in report["trees"].items():
        crossings = sum(HOSTS[a][0] != HOSTS[b][0] for a, b in edges)
        each = ", ".join(f"{seconds:.2f}" for seconds in report["times"][name])
        print(f"{name}: {crossings} crossings, median {medians[name]:.2f} s ({each})")
    print(f"{medians['by rank number'] / medians['measured']:.2f} times as fast")


if __name__ == "__main__":
    main()

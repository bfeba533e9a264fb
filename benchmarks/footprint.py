"""What an idle node costs, and how long the commonest commands take.

python -m benchmarks.footprint
"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.cluster import Cluster

IDLE_S = 20
RUNS = 7
MB = 1e6


def median_s(command: Callable[[int], subprocess.CompletedProcess]) -> float:
    samples = []
    for number in range(RUNS):
        began_at = time.perf_counter()
        done = command(number)
        samples.append(time.perf_counter() - began_at)
        assert done.returncode == 0, done.stderr.decode()
    return statistics.median(samples)


def report_idle_node(cluster: Cluster) -> None:
    processes = set(cluster.node_processes("a"))
    began_with = sum(sum(process.cpu_times()[:2]) for process in processes)
    resident = sum(process.memory_info().rss for process in processes)
    time.sleep(IDLE_S)
    alive = [process for process in processes if process.is_running()]
    busy_s = sum(sum(process.cpu_times()[:2]) for process in alive) - began_with
    print(
        f"idle node, {len(processes)} processes: {resident / MB:.0f} MB resident, "
        f"{100 * busy_s / IDLE_S:.2f}% of a core"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:

        def from_cold(number: int) -> subprocess.CompletedProcess:
            return cluster.cli("run", "--", "true", env={"VOLERY_HOME": f"{folder}/cold{number}"})

        print(f"volery run -- true, with no cluster up: {median_s(from_cold):.2f} s")
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        cluster.start_nodes("a", "b")
        for command in (["run", "--", "true"], ["status", "1"]):
            took_s = median_s(lambda _, command=command: cluster.cli(*command))
            print(f"volery {' '.join(command)}: {1000 * took_s:.0f} ms")
        cluster.client.wait(cluster.client.submit(["sleep", "0.5"], array="1-2"))
        report_idle_node(cluster)
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

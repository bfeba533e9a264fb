"""How many calls of a Python function that does nothing go through an idle cluster.

python -m benchmarks.functions
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.cluster import Cluster
from volery import Executor
from volery.transport.home import CLIENT_CREDENTIAL

RUNS = 5


def median_s(work: Callable[[int], list[int]], calls: int) -> float:
    """From the first item to the last result in hand."""
    samples = []
    for _ in range(1 + RUNS):
        began_at = time.perf_counter()
        results = work(calls)
        samples.append(time.perf_counter() - began_at)
        assert results == list(range(calls))
    return statistics.median(samples[1:])


def main() -> None:
    def echo(item: int) -> int:
        return item

    def by_map(calls: int) -> list[int]:
        return cluster.client.map(echo, range(calls))

    def by_executor(calls: int) -> list[int]:
        with Executor(credential=cluster.home / CLIENT_CREDENTIAL) as pool:
            futures = [pool.submit(echo, item) for item in range(calls)]
            return [future.result() for future in futures]

    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        cluster.start_nodes("a", "b")
        for name, work in {"Client.map": by_map, "Executor.submit": by_executor}.items():
            print(f"{name}, one call: {1000 * median_s(work, 1):.0f} ms")
            for calls in (5_000, 50_000):
                print(f"{name}, {calls:,} calls: {calls / median_s(work, calls):,.0f} a second")
        cluster.services.clear()  # Their logs are not wanted.


if __name__ == "__main__":
    main()

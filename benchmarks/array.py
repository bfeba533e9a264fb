"""What a very large array costs the scheduler: to accept it, to hold it, and to restart with it.

python -m benchmarks.array
"""

import tempfile
import time
from pathlib import Path

from benchmarks.fleet import fleet
from benchmarks.retention import MIB, restart_s
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

SIZES = (100_000, 1_000_000)
PATIENCE_S = 3_600


def measure(tasks: int) -> None:
    def report(when: str) -> None:
        status = Path(f"/proc/{cluster['scheduler'].process.pid}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        print(f"  {when}: at most {peak / MIB:.0f} MiB; restart in {restart_s(cluster):.1f} s")

    def wait_until_completed(count: int) -> None:
        def completed() -> int:
            time.sleep(0.5)
            return cluster.client.status(job).tasks.get("completed", 0)

        eventually(lambda: completed() >= count, PATIENCE_S)

    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane()
        cluster.client.nodes()
        began_at = time.monotonic()
        job = cluster.client.submit(["true"], array=f"1-{tasks}")
        print(f"{tasks:,} tasks: acknowledged in {1000 * (time.monotonic() - began_at):.0f} ms")
        report("queued")
        with fleet(cluster, nodes=8, probes=False):
            began_at = time.monotonic()
            wait_until_completed(tasks // 2)
            report("half done")
            wait_until_completed(tasks)
            print(f"  {tasks / (time.monotonic() - began_at):,.0f} pretended tasks a second")
            report("done")
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    for size in SIZES:
        measure(size)

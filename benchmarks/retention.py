"""Do disk, memory and restart time level off? A hundred rounds of 5,000 tasks, briefly kept.

python -m benchmarks.retention
"""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from tests.support.cluster import Cluster
from volery.errors import VoleryError
from volery.messages import subjects
from volery.transport.bus import Bus

ROUNDS = 100
TASKS = 5_000
MIB = 1 << 20


def restart_s(cluster: Cluster) -> float:
    """From the start of a new process to its first answer."""

    async def first_answer() -> None:
        subject = subjects.api(cluster.credential.user, "whoami")
        async with await Bus.connect(cluster.credential) as bus, asyncio.timeout(60):
            while True:  # A client's own resends are over a second apart.
                with contextlib.suppress(VoleryError):
                    await bus.exchange(subject, b"", 0.1)
                    return
                await asyncio.sleep(0.02)

    cluster["scheduler"].stop()
    began_at = time.monotonic()
    cluster["scheduler"].start()
    asyncio.run(first_answer())
    return time.monotonic() - began_at


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.configure(keep_jobs="5s")
        cluster.start_control_plane()
        cluster.start_nodes("a", "b", cpus=8)
        print("round  tasks/s  disk MiB  scheduler MiB  agent MiB")
        for number in range(1, ROUNDS + 1):
            began_at = time.monotonic()
            status = cluster.client.wait(cluster.client.submit(["true"], array=f"1-{TASKS}"))
            assert status.state == "completed", status.reason
            rate = TASKS / (time.monotonic() - began_at)
            disk = sum(file.stat().st_size for file in cluster.home.glob("bus/**/*.blk")) / MIB
            memory = [cluster[name].process.memory_info().rss / MIB for name in ("scheduler", "a")]
            print(f"{number:5}  {rate:7.0f}  {disk:8.1f}  {memory[0]:13.1f}  {memory[1]:9.1f}")
        print(f"restart: {restart_s(cluster):.2f} s")
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

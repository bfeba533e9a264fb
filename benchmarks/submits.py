"""How many separate jobs are acknowledged in a second, while two nodes run them.

python -m benchmarks.submits
"""

import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from tests.support.cluster import Cluster
from volery.messages import subjects
from volery.transport.bus import Bus
from volery.transport.home import Credential

SIZES = (2_000, 20_000)
RUNS = 3
PROCESSES, CONNECTIONS, OPEN_REQUESTS = 2, 4, 16


async def _submit(credential: Credential, jobs: int) -> tuple[float, float, list[int]]:
    subject, left, ids = subjects.api(credential.user, "submit"), iter(range(jobs)), []

    async def keep_submitting(bus: Bus) -> None:
        for number in left:
            request = json.dumps({"command": ["true", str(number)]}).encode()
            ids.append(json.loads(await bus.exchange(subject, request, 60))["id"])

    buses = [await Bus.connect(credential) for _ in range(CONNECTIONS)]
    began_at = time.monotonic()
    await asyncio.gather(*(keep_submitting(bus) for bus in buses for _ in range(OPEN_REQUESTS)))
    return began_at, time.monotonic(), ids


def _client(credential: Credential, jobs: int) -> tuple[float, float, list[int]]:
    return uvloop.run(_submit(credential, jobs))


def rate(jobs: int) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder)) as cluster,
        multiprocessing.get_context("spawn").Pool(PROCESSES) as pool,
    ):
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        cluster.start_nodes("a", "b")
        pool.starmap(_client, [(cluster.credential, 10)] * PROCESSES, chunksize=1)
        shares = [(cluster.credential, jobs // PROCESSES)] * PROCESSES
        began_at, ended_at, ids = zip(*pool.starmap(_client, shares, chunksize=1), strict=True)
        assert len(set().union(*ids)) == jobs
        cluster.services.clear()  # Their logs are of no interest here.
        return jobs / (max(ended_at) - min(began_at))


def main() -> None:
    for jobs in SIZES:
        rates = [rate(jobs) for _ in range(RUNS)]
        median, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{jobs:,} jobs: {median:,.0f} a second ({spread})")


if __name__ == "__main__":
    main()

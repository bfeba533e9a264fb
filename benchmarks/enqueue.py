"""How many jobs a stock JetStream client enqueues in a second, while one feed follows them all.

python -m benchmarks.enqueue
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
from tests.support.servers import bare
from volery.transport.home import Credential

SIZES = (5_000, 50_000)
RUNS = 3
OPEN_REQUESTS = 256


async def _enqueue(credential: Credential, jobs: int) -> tuple[float, float]:
    subject, left = f"volery.api.{credential.user}.enqueue", iter(range(jobs))

    async def keep_publishing() -> None:
        for number in left:
            job = {"command": ["true"], "key": f"job-{number}", "tags": {"run": "benchmark"}}
            await jetstream.publish(subject, json.dumps(job).encode(), 60)

    async with await bare(credential) as connection:
        jetstream, began_at = connection.jetstream(), time.monotonic()
        await asyncio.gather(*(keep_publishing() for _ in range(OPEN_REQUESTS)))
        return began_at, time.monotonic()


def _client(credential: Credential, jobs: int) -> tuple[float, float]:
    return uvloop.run(_enqueue(credential, jobs))


async def _follow(credential: Credential, cursor: str, jobs: int) -> float:
    """Return the time at which the feed had shown every job as queued, once each."""
    subject, keys = f"volery.api.{credential.user}.changes", []
    async with await bare(credential) as connection:
        while len(keys) < jobs:
            reply = await connection.request(subject, json.dumps({"cursor": cursor}).encode(), 60)
            cursor = (page := json.loads(reply.data))["cursor"]
            keys += [change["key"] for change in page["changes"] if change["state"] == "queued"]
    assert keys == [f"job-{number}" for number in range(jobs)]
    return time.monotonic()


def rates(jobs: int) -> tuple[float, float]:
    """Return the jobs a second that were acknowledged, and that came through to the feed."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder)) as cluster,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        cluster.start_nodes("a", "b")
        cluster.client.wait(key=cluster.client.enqueue(["true"]))
        cursor = list(cluster.client.changes())[-1].cursor
        sending = pool.apply_async(_client, (cluster.credential, jobs))
        followed_at = uvloop.run(_follow(cluster.credential, cursor, jobs))
        began_at, ended_at = sending.get()
        cluster.services.clear()  # Their logs are of no interest here.
        return jobs / (ended_at - began_at), jobs / (followed_at - began_at)


def main() -> None:
    for jobs in SIZES:
        runs = [rates(jobs) for _ in range(RUNS)]
        for what, found in zip(
            ("acknowledged", "in the feed"), zip(*runs, strict=True), strict=True
        ):
            median, spread = statistics.median(found), f"{min(found):,.0f} to {max(found):,.0f}"
            print(f"{jobs:,} jobs {what}: {median:,.0f} a second ({spread})")


if __name__ == "__main__":
    main()

"""What one user waits for an answer while another floods the services.

python -m benchmarks.flood
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

import uvloop

from tests.support.cluster import Cluster
from volery import VoleryError, subjects
from volery.bus import Bus
from volery.home import Credential

SAMPLES = 100
APART_S = 0.02
OPEN_REQUESTS = 2_000
JOBS = 500
FLOODS: dict[str, dict[str, object]] = {
    "status": {"id": 1},
    "jobs": {},
    "logs": {"id": 1},
    "submit": {"command": ["true"], "cpus": 64},
}


async def _flood(credential: Credential, verb: str, begun: Event) -> None:
    subject, payload = subjects.api(credential.user, verb), json.dumps(FLOODS[verb]).encode()

    async def keep_asking() -> None:
        while True:
            with contextlib.suppress(VoleryError):
                await bus.exchange(subject, payload, 60)
                begun.set()

    async with await Bus.connect(credential) as bus:
        await asyncio.gather(*(keep_asking() for _ in range(OPEN_REQUESTS)))


def _main(file: Path, verb: str, begun: Event) -> None:
    uvloop.run(_flood(Credential.read(file), verb, begun))


@contextlib.contextmanager
def flooding(file: Path, verb: str) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=_main, args=(file, verb, begun := spawn.Event()))
    process.start()
    try:
        assert begun.wait(60), "the flood got no answer"
        yield
    finally:
        process.kill()
        process.join()


def report(cluster: Cluster, name: str) -> None:
    samples = []
    for _ in range(SAMPLES):
        time.sleep(APART_S)
        began_at = time.perf_counter()
        cluster.client.status(1)
        samples.append(1000 * (time.perf_counter() - began_at))
    print(f"{name}: median {statistics.median(samples):.1f} ms, longest {max(samples):.1f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane()
        cluster.start_nodes("a")
        cluster.client.wait(cluster.client.submit(["echo", "hello"]))
        cluster.client.submit_graph([{"command": ["true"], "cpus": 64}] * JOBS)
        report(cluster, "no flood")
        for verb in FLOODS:
            with flooding(cluster.add_user(verb, "--admin"), verb):
                report(cluster, f"{OPEN_REQUESTS:,} `{verb}` requests kept open")
            cluster.cli("user", "revoke", verb)  # Which empties its line.
        print(f"load average {os.getloadavg()[0]:.1f}")
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

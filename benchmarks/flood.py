"""What one user waits for an answer while another floods the services, or the store.

python -m benchmarks.flood
"""

import asyncio
import contextlib
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

import uvloop

from tests.support.cluster import Cluster
from volery import VoleryError
from volery.messages import subjects
from volery.transport.bus import Bus
from volery.transport.home import Credential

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


def report(name: str, ask: Callable[[], object]) -> None:
    samples = []
    for _ in range(SAMPLES):
        time.sleep(APART_S)
        began_at = time.perf_counter()
        ask()
        samples.append(1000 * (time.perf_counter() - began_at))
    print(f"{name}: median {statistics.median(samples):.1f} ms, longest {max(samples):.1f} ms")


def flood_with_requests(cluster: Cluster) -> None:
    client = cluster.client
    client.wait(client.submit(["echo", "hello"]))
    client.submit_graph([{"command": ["true"], "cpus": 64}] * JOBS)
    report("`status`, with no flood", lambda: client.status(1))
    for verb in FLOODS:
        with flooding(cluster.add_user(verb, "--admin"), verb):
            report(f"  {OPEN_REQUESTS:,} `{verb}` requests kept open", lambda: client.status(1))
        cluster.cli("user", "revoke", verb)  # Which empties its line.


def flood_with_output(cluster: Cluster) -> None:
    def echo() -> None:
        job = client.wait(client.submit(["echo", "hello"])).id
        assert [chunk.data for chunk in client.logs(job)] == [b"hello\n"]

    client = cluster.client
    report("`echo` and its output, with no flood", echo)
    noisy = client.submit(["sh", "-c", "yes | head -c 50M"], array="1-100000", max_running=1)
    began_at = time.monotonic()
    report("  beside tasks that write all they can", echo)
    stored = 50 * client.status(noisy).tasks["completed"]
    print(f"  of which {stored / (time.monotonic() - began_at):.0f} MiB a second were stored")


def main() -> None:
    for flood in (flood_with_requests, flood_with_output):
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
            cluster.start_control_plane()
            cluster.start_nodes("a", cpus=2)
            flood(cluster)
            cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

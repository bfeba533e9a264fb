"""Large files on the bus and in an object store: memory, and the rate beside a plain S3 client.

python -m benchmarks.large_files [--gigabytes N] [bus] [garage] [minio] [seaweedfs]
"""

import argparse
import asyncio
import contextlib
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.transfer import GIGABYTE, complete, digest, measure, timed
from tests.support.cluster import Cluster
from tests.support.object_store import BUCKET, ObjectStore
from volery import AsyncClient

RUNS = 5
RATE_BYTES = GIGABYTE
NOISE = "openssl enc -aes-128-ctr -nosalt -pbkdf2 -pass pass:{} </dev/zero 2>/dev/null | head -c {}"


async def there_and_back(client: AsyncClient, folder: Path, size: int) -> None:
    """A task leaves a result, which is fetched and then sent to another task."""
    script = f'{NOISE.format(0, size)} | tee "$VOLERY_RESULTS_DIR/data" | openssl sha256 -r'
    with timed("a task writes and hashes it, and the node stores it", size / 1e6, "MB"):
        job = await complete(client, await client.submit(["sh", "-c", script]))
    with timed("fetch", size / 1e6, "MB"):
        await client.fetch(job, folder / "back")
    with timed("discard", size / 1e6, "MB"):
        await client.discard(job)
    fetched = await asyncio.to_thread(digest, data := folder / "back/data")
    with timed("send", size / 1e6, "MB"):
        reader = await client.submit(["openssl", "sha256", "-r", "data"], send=[data], hold=True)
    await asyncio.to_thread(data.unlink)
    with timed("the node fetches it, and a task hashes it", size / 1e6, "MB"):
        await client.release(reader)
        await complete(client, reader)
    for each in (job, reader):
        assert [chunk.data[:64].decode() async for chunk in client.logs(each)] == [fetched]


def large(size: int, cluster: Cluster, _s3: ObjectStore | None) -> None:
    asyncio.run(measure(lambda *where: there_and_back(*where, size), cluster))


def rate_of(work: Callable[[], object]) -> float:
    os.sync()
    began_at = time.perf_counter()
    work()
    return RATE_BYTES / 1e6 / (time.perf_counter() - began_at)


def beside_boto3(cluster: Cluster, s3: ObjectStore) -> None:
    import boto3

    plain = boto3.client("s3", "us-east-1", endpoint_url=s3.endpoint, **s3.keys)
    client, data, back = cluster.client, cluster.folder / "data", cluster.folder / "back"

    def run(seed: int) -> list[float]:
        os.system(f"{NOISE.format(seed, RATE_BYTES)} >{data}")
        client.wait(job := client.submit(["sh", "-c", f'cp {data} "$VOLERY_RESULTS_DIR"']))
        back.mkdir()
        rates = [
            rate_of(lambda: client.submit(["true"], send=[data], hold=True)),
            rate_of(lambda: plain.upload_file(data, BUCKET, "plain")),
            rate_of(lambda: client.fetch(job, back)),
            rate_of(lambda: plain.download_file(BUCKET, "plain", back / "plain")),
        ]
        assert digest(data) == digest(back / "data") == digest(back / "plain")
        shutil.rmtree(back)
        client.discard(job)
        return rates

    up, plain_up, down, plain_down = map(
        statistics.median, zip(*map(run, range(RUNS)), strict=True)
    )
    for what, ours, theirs in (("send", up, plain_up), ("fetch", down, plain_down)):
        print(f"{what}: {ours:.0f} MB/s, boto3 {theirs:.0f} MB/s: {ours / theirs:.0%}")


def run_on(kind: str, work: Callable[[Cluster, ObjectStore | None], None]) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        s3 = None if kind == "bus" else stack.enter_context(ObjectStore(Path(folder, "s3"), kind))
        cluster = stack.enter_context(Cluster(Path(folder)))
        cluster.configure(file_store_size="1T", file_quota="1T", **s3.settings if s3 else {})
        cluster.start_control_plane("scheduler", "detector")
        cluster.start("store", env=s3 and s3.env)
        cluster.start_nodes("a", cpus=2)
        work(cluster, s3)
        cluster.services.clear()  # Their logs are of no interest here.


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--gigabytes", type=float, default=10, help="0 measures only the rates")
    parser.add_argument("stores", nargs="*", default=["bus", "minio"])
    size, kinds = int((given := parser.parse_args()).gigabytes * GIGABYTE), given.stores

    for kind in kinds if size else ():
        print(f"\n{size / GIGABYTE:g} GB on {kind}", flush=True)
        # Each client is a new process, so that its peak memory is that of one kind of store.
        with ProcessPoolExecutor(1) as process:
            process.submit(run_on, kind, functools.partial(large, size)).result()
    for kind in (kind for kind in kinds if kind != "bus"):
        print(f"\n1 GB on {kind}, the median of {RUNS} runs")
        run_on(kind, beside_boto3)


if __name__ == "__main__":
    main()

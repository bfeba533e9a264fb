"""How long a standby store takes to serve files, for ten times as many results.

python -m benchmarks.takeover [COUNT ...]
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.transfer import peak_mb
from tests.support.cluster import Cluster
from tests.support.files import stored
from tests.support.waiting import eventually
from volery.files.blobs import Blob, digest_of
from volery.files.link import StoreLink
from volery.files.listing import Entry, encode_listing
from volery.files.transfer import Download, upload
from volery.messages import verbs
from volery.messages.accounting import AskStorage
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery_services.store.catalogue import PAGE_SEQUENCES
from volery_services.store.loading import INDEX
from volery_services.store.records import BlobRecord
from volery_services.store.streams import BLOBS, record_subject

DATA = encode_listing([Entry("out", "file", 3)]) + b"42\n"
TASKS_PER_JOB = 100


def name_of(number: int) -> str:
    return f"{digest_of(b'%d' % number)[:16]}.0"


async def fill(cluster: Cluster, count: int) -> None:
    """Write the records that so many tasks would leave, since running them would take an hour."""
    user = cluster.credential.user
    async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
        jetstream = bus.connection.jetstream(timeout=60)

        def write(number: int):
            job, task = divmod(number, TASKS_PER_JOB)
            owner = BlobOwner(user, BlobKind.RESULTS, name_of(number), job, f"{job:016x}", task)
            record = BlobRecord(owner, time.time(), [], DATA)
            return jetstream.publish(record_subject(owner.kind), record.encode())

        for first in range(0, count, 1000):
            await asyncio.gather(*map(write, range(first, min(first + 1000, count))))


async def take_over(cluster: Cluster, count: int) -> None:
    async with await Bus.connect(cluster.credential) as bus:
        link = StoreLink.of_user(bus, 600)
        await link.ask(verbs.STORAGE, AskStorage())
        cluster["store"].stop()
        while not cluster["standby"].leads:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        began_at = time.perf_counter()
        download = await Download.open(link, BlobKind.RESULTS, name_of(count // 3))
        assert await download.chunk(0) == DATA
        await upload(link, Blob.of(DATA))
        serving_s = time.perf_counter() - began_at
        [usage] = (await link.ask(verbs.STORAGE, AskStorage())).users
        assert usage.files_bytes == (count + 1) * 4096
        loaded_s = time.perf_counter() - began_at
    memory = peak_mb(cluster["standby"].process)
    print(
        f"{count:>9,} results: a read and a write are done {serving_s:.2f} s after it leads; "
        f"all records are read after {loaded_s:.0f} s; {memory:.0f} MB"
    )


def main() -> None:
    for count in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
            cluster.start_control_plane("store", "scheduler")
            cluster.client.storage()
            cluster["store"].stop()
            asyncio.run(fill(cluster, count))
            assert stored(cluster, BLOBS).messages == count
            cluster["store"].start()
            cluster["store"].wait_for_log("leading")
            cluster.start("standby", "serve", "store")
            while not indexed(cluster, count):
                time.sleep(2)
            eventually(lambda: "started" in cluster["standby"].events())
            asyncio.run(take_over(cluster, count))
            cluster.services.clear()  # Their logs are of no interest here.


def indexed(cluster: Cluster, count: int) -> bool:
    return stored(cluster, INDEX).messages >= count // PAGE_SEQUENCES


if __name__ == "__main__":
    main()

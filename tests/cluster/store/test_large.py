"""Blobs with more chunks than a message can name, and a store with many blobs."""

import asyncio
import os

import pytest

from tests.support.cluster import Cluster
from tests.support.files import complete, lay_out, noise, refusal, shell, stored, through, tree
from tests.support.waiting import eventually
from volery import limits
from volery.files.blobs import Blob, digest_of
from volery.files.link import StoreLink
from volery.files.listing import Entry, encode_listing
from volery.files.transfer import Download, overlapped, upload
from volery.messages import verbs
from volery.messages.files import BlobKind, Keep, Put
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery_services.store.loading import INDEX
from volery_services.store.streams import BLOBS, CHUNKS

RESULTS = "$VOLERY_RESULTS_DIR"


def start(cluster, **settings):
    cluster.configure(**settings)
    cluster.start_control_plane("store", "scheduler")
    return cluster.client


def restart_store(cluster):
    cluster["store"].stop()
    cluster["store"].start()


def with_jetstream(cluster, work):
    async def main():
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            return await work(bus.connection.jetstream(timeout=60))

    return asyncio.run(main())


def blob_of(pieces):
    """A blob of one file, which is cut into these chunks."""
    pieces = [encode_listing([Entry("data", "file", sum(map(len, pieces)))]), *pieces]
    return Blob([(digest_of(piece), len(piece)) for piece in pieces], pieces.__getitem__)


def read_some(credential, blob, numbers):
    async def read(link):
        download = await Download.open(link, BlobKind.SENT, blob.digest, blob.digest)
        assert download.size == blob.size
        return [await download.chunk(number) for number in numbers]

    return through(credential, read)


def test_a_blob_with_a_list_survives_a_restart_and_a_restore_and_then_leaves_nothing(
    cluster, tmp_path
):
    start(cluster)
    blob, numbers = blob_of([b"%d," % (n % 7) for n in range(30_000)]), (1, 11_001, 30_000)
    through(cluster.credential, lambda link: upload(link, blob))
    restart_store(cluster)
    assert read_some(cluster.credential, blob, numbers) == list(map(blob.read, numbers))
    assert cluster.cli("backup", backup := tmp_path / "backup").returncode == 0

    os.mkdir(tmp_path / "second")
    with Cluster(tmp_path / "second") as second:
        second.start_bus()
        for flags in ((), ("--replace",)):
            assert second.cli("restore", *flags, backup).returncode == 0
            assert stored(second, CHUNKS).messages == stored(cluster, CHUNKS).messages
        second.start("head", "serve", "scheduler", "store")
        assert read_some(second.credential, blob, numbers) == list(map(blob.read, numbers))

    cluster.configure(keep_files="1s")
    restart_store(cluster)
    eventually(lambda: not stored(cluster, CHUNKS).messages and not stored(cluster, BLOBS).messages)


@pytest.mark.slow
def test_a_result_of_many_gibibytes_is_stored(cluster):
    client = start(cluster)
    cluster.start_nodes("a")
    script = f"cd {RESULTS}; truncate -s 6G huge; echo end >>huge; echo 42 >small"

    job = complete(client, shell(client, script))

    async def read_the_end(link):
        [result] = (await link.ask(verbs.RESULTS, b'{"id": %d}' % job)).results
        download = await Download.open(link, BlobKind.RESULTS, result.name)
        return download.size // limits.GIB, await download.chunk(len(download.positions) - 1)

    assert through(cluster.credential, read_the_end) == (6, b"end\n42\n")
    assert client.read(job, "small") == b"42\n"


def test_what_could_never_fit_is_refused_before_it_is_read(shared, tmp_path):
    os.truncate(lay_out(tmp_path, {"huge": ""}) / "huge", 5 << 40)

    error = refusal(shared.client.submit, ["true"], send=tmp_path / "huge")

    assert error.message.startswith("no room for 5 TiB more")


def test_a_list_that_is_malformed_or_longer_than_any_that_fits_is_refused(shared):
    def offer(chunks):
        return lambda link: link.ask(verbs.KEEP, link.request(Keep, chunks=chunks, is_list=True))

    def put(link):
        return link.ask(verbs.PUT, link.request(Put, digest=digest_of(b"nonsense")) + b"\nnonsense")

    through(shared.credential, put)

    malformed = refusal(through, shared.credential, offer([(digest_of(b"nonsense"), 8)]))
    endless = refusal(through, shared.credential, offer([("0" * 64, limits.CHUNK_BYTES)] * 1000))
    assert (malformed.code, endless.code) == ("invalid", "too_large")


def fill(cluster, count):
    """Store many small blobs, and return them once the index has a page for each 1,024."""
    blobs = [blob_of([b"%d" % n]) for n in range(count)]
    blobs = [Blob.of(blob.read(0) + blob.read(1)) for blob in blobs]

    async def send(link: StoreLink):
        async for _ in overlapped(lambda blob: upload(link, blob), blobs, link.slots):
            pass

    through(cluster.credential, send)
    eventually(lambda: stored(cluster, INDEX).messages == count // 1024)
    return blobs


NEVER_LOADS = """
import asyncio
from volery_services.store.loading import Loader
Loader.read_in_background = lambda self: asyncio.Event().wait()
"""


@pytest.mark.slow
def test_a_new_leader_serves_and_holds_quotas_before_it_has_read_the_records(cluster, tmp_path):
    client = start(cluster, file_quota="14M")
    cluster.start_nodes("a")
    lay_out(tmp_path, {"data": (data := noise(2_000_000)), "more": noise(3_000_000)})
    job = complete(client, shell(client, f"cp data {RESULTS}", send=tmp_path / "data"))
    blobs, used = fill(cluster, 2100), client.storage()[0].files_bytes
    chunks = stored(cluster, CHUNKS).messages
    cluster["store"].stop()
    site = lay_out(tmp_path / "site", {"sitecustomize.py": NEVER_LOADS})

    cluster.start("slow store", "serve", "store", env={"PYTHONPATH": str(site)})

    client.fetch(job, tmp_path / "out")
    assert tree(tmp_path / "out") == {"data": data}
    assert read_some(cluster.credential, blobs[5], [0]) == [blobs[5].read(0)]
    more = Keep(chunks=Blob.of(noise(3_000_000)).chunks).model_dump_json().encode()
    reply = through(cluster.credential, lambda it: it.bus.exchange(it.subject_of("keep"), more, 60))
    assert b"rate_limited" in reply
    assert stored(cluster, CHUNKS).messages == chunks

    cluster["slow store"].stop()
    cluster["store"].start()
    assert client.storage()[0].files_bytes == used


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["a page", "the records' end"])
def test_an_index_that_disagrees_with_the_records_hides_nothing(cluster, tmp_path, loss):
    start(cluster)
    blobs = fill(cluster, 2100)
    cluster["store"].stop()

    async def lose_the_end(jetstream):
        config = (await jetstream.stream_info(BLOBS)).config
        first = await jetstream.get_msg(BLOBS, 2)
        await jetstream.delete_stream(BLOBS)
        await jetstream.add_stream(config)
        await jetstream.publish(first.subject, first.data)

    if loss == "a page":
        with_jetstream(cluster, lambda it: it.purge_stream(INDEX, subject="volery.blob-index.0"))
    else:
        with_jetstream(cluster, lose_the_end)
        cluster["store"].start()
        eventually(lambda: not stored(cluster, INDEX).messages)
        blobs = [blobs[-1]]
        through(cluster.credential, lambda link: upload(link, blobs[0]))
        cluster["store"].stop()
    site = lay_out(tmp_path / "site", {"sitecustomize.py": NEVER_LOADS})
    cluster.start("slow store", "serve", "store", env={"PYTHONPATH": str(site)})

    assert read_some(cluster.credential, blobs[0], [0]) == [blobs[0].read(0)]


@pytest.mark.slow
def test_a_record_that_cannot_be_read_is_named_and_the_others_are_served(cluster, tmp_path):
    start(cluster)
    blobs = fill(cluster, 1100)
    cluster["store"].stop()
    cut_short = """if True:
        from volery_services.store.records import BlobRecord
        decode = BlobRecord.decode
        def damaging(stored):
            is_hit = stored.endswith(b"\\n77")
            return decode(stored.replace(b'small":true', b'small":false') if is_hit else stored)
        BlobRecord.decode = damaging
    """
    site = lay_out(tmp_path / "site", {"sitecustomize.py": cut_short})

    store = cluster.start("next store", "serve", "store", env={"PYTHONPATH": str(site)})

    store.wait_for_log("cannot read the list of files")
    assert "is cut short" in store.log.read_text()
    assert read_some(cluster.credential, blobs[5], [0]) == [blobs[5].read(0)]


@pytest.mark.slow
def test_the_index_shrinks_as_blobs_go(cluster):
    start(cluster)
    fill(cluster, 3100)

    cluster.configure(keep_files="1s")
    restart_store(cluster)

    eventually(lambda: not stored(cluster, BLOBS).messages)
    eventually(lambda: (state := stored(cluster, INDEX)).messages == 1 and state.bytes < 200)


NEVER_DELETES = """
import asyncio
from volery_services.store.chunk_store import ChunkStore
ChunkStore.tidy_stream = lambda self: asyncio.Event().wait()
"""


@pytest.mark.slow
def test_discard_does_not_wait_for_chunks_and_the_next_leader_deletes_those_left(cluster, tmp_path):
    site = lay_out(tmp_path / "site", {"sitecustomize.py": NEVER_DELETES})
    cluster.start_control_plane("scheduler")
    cluster.start("slow store", "serve", "store", env={"PYTHONPATH": str(site)})
    cluster.start_nodes("a")
    job = complete(client := cluster.client, shell(client, f"seq 500000 >{RESULTS}/out"))

    client.discard(job)

    assert (stored(cluster, BLOBS).messages, client.storage()[0].files_bytes) == (0, 0)
    assert stored(cluster, CHUNKS).messages
    cluster["slow store"].stop()
    cluster.configure(keep_files="2s")
    cluster.start("store")
    eventually(lambda: not stored(cluster, CHUNKS).messages)

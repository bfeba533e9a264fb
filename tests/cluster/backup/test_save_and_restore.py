"""Backups of a running cluster, and restores into an empty store and into one in use."""

import asyncio
import gzip
import os
import subprocess

import pytest
from nats.js.api import StreamConfig

from tests.cluster.backup.kit import (
    finished_job,
    lose_the_store,
    made_by,
    resumed_at,
    start_services,
    step_of,
    succeed,
    train,
    waiting_job,
)
from tests.support.cluster import VOLERY
from tests.support.files import complete, refusal, shell, stored
from tests.support.waiting import eventually
from volery.messages.files import BlobKind
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery_services.backup.streams import all_streams, scan
from volery_services.store.records import BlobRecord
from volery_services.store.streams import BLOBS, CHUNKS


def start(cluster, **settings):
    cluster.configure(max_grace="5s", **settings)
    cluster.start_control_plane()
    cluster.start_nodes("a", cpus=4)
    return cluster


@pytest.fixture
def running(cluster):
    return start(cluster)


def on_the_bus(cluster, work):
    async def connected():
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            return await work(bus)

    return asyncio.run(connected())


def messages(cluster, prefix):
    async def read(bus):
        streams = (s for name, s in (await all_streams(bus)).items() if name.startswith(prefix))
        return [message for stream in streams async for message in scan(stream)]

    return on_the_bus(cluster, read)


def discard(cluster, job):
    """Discard a job of `finished_job`, and wait until the chunks of its large result are gone."""

    def count_results():
        subjects = (message.subject.rpartition(".")[0] for message in messages(cluster, CHUNKS))
        return len({subject for subject in subjects if subject.startswith("volery.chunks.task.")})

    before = count_results()
    cluster.client.discard(job)
    eventually(lambda: count_results() == before - 1)


def checkpoints_in_store(cluster):
    owners = (BlobRecord.decode(m.data).owner for m in messages(cluster, BLOBS) if m.data)
    return {owner.name for owner in owners if owner.kind is BlobKind.CHECKPOINT}


def replace_the_node(cluster):
    """The old one may be running on without the head, until an admin says that it is off."""
    cluster.start_nodes("b", cpus=4)
    eventually(lambda: "volery remove --force a" in cluster.node("a").reason)
    cluster.client.remove("a", force=True)


def restore_after_losing_everything(cluster):
    cluster.kill_node("a")
    lose_the_store(cluster)
    done = succeed(cluster, "restore", "backup")
    start_services(cluster)
    replace_the_node(cluster)
    return done


def test_a_backup_brings_back_results_output_sent_files_and_checkpoints(running):
    finished, training = finished_job(running), train(running)
    waiting = waiting_job(running, after=[finished, training])
    eventually(lambda: step_of(running, training) == 500)
    made = made_by(running, finished)
    assert b"lacks" not in succeed(running, "backup", "backup").stderr

    assert restore_after_losing_everything(running).stdout == b""

    assert made_by(running, finished) == made
    assert resumed_at(running, training) == 500
    assert running.output(training, attempt=1) == b"step 498\nstep 499\nstep 500\n"
    assert running.output(complete(running.client, waiting)) == b"sent along\n%d\n" % finished
    assert (running.folder / "backup").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_checkpoint_that_is_removed_during_the_backup_gives_way_to_a_later_one(cluster):
    running = start(cluster, keep_files="6s")  # The store sweeps at half of this, not every 10 s.
    job = train(running, first=1, last=10_000, size=12_000_000)
    began_at = eventually(lambda: step_of(running, job))
    command = [*VOLERY, "backup", "-"]
    with subprocess.Popen(command, env=running.env, stdout=subprocess.PIPE) as backup:
        beginning = backup.stdout.read(100_000)  # It is now stuck within its first checkpoint.
        known = checkpoints_in_store(running)
        eventually(lambda: known.isdisjoint(checkpoints_in_store(running)), every_s=0.5)
        reached = step_of(running, job)
        (running.folder / "backup").write_bytes(beginning + backup.stdout.read())
    assert backup.returncode == 0

    assert restore_after_losing_everything(running).stdout == b""

    assert resumed_at(running, job) >= reached > began_at


@pytest.mark.slow
def test_a_restore_of_jobs_only_lists_what_it_could_not_bring_back(running):
    finished, training = finished_job(running), train(running)
    waiting = waiting_job(running, after=training)
    eventually(lambda: step_of(running, training) == 500)
    succeed(running, "backup", "--jobs-only", "backup")
    user = running.credential.user

    done = restore_after_losing_everything(running)

    assert gzip.decompress((running.folder / "backup").read_bytes()).startswith(b'{"format":2,')
    assert done.stdout.decode().splitlines() == [
        f"job {training} of {user}: checkpoints",
        f"job {waiting} of {user}: sent files, without which it fails",
        f"job {finished} of {user}: results of 2 tasks",
        f"job {finished} of {user}: output of 2 tasks",
    ]


@pytest.mark.slow
def test_a_chunk_that_the_store_has_lost_is_reported_and_costs_nothing_else(running):
    lost, kept = finished_job(running), finished_job(running)
    made = made_by(running, kept)
    chunk = next(m for m in messages(running, CHUNKS) if m.subject.startswith("volery.chunks.task"))
    on_the_bus(running, lambda bus: Stream(bus, StreamConfig(CHUNKS)).remove(chunk.sequence))
    gap = f"job {lost} of {running.credential.user}: results\n".encode()

    assert succeed(running, "backup", "backup").stderr.endswith(gap)
    assert restore_after_losing_everything(running).stdout == gap
    assert made_by(running, kept) == made


@pytest.mark.slow
def test_a_restore_beside_a_running_store_adds_what_it_lacks_and_copies_nothing_twice(running):
    discarded, kept = finished_job(running), finished_job(running)
    made = [made_by(running, job) for job in (discarded, kept)]
    succeed(running, "backup", "backup")
    chunks, output = stored(running, CHUNKS).messages, messages(running, "VOLERY_OUTPUT")
    discard(running, discarded)
    running["scheduler"].stop()

    data = (running.folder / "backup").read_bytes()
    command = [*VOLERY, "restore", "--replace", "/dev/stdin"]
    subprocess.run(command, env=running.env, input=data, check=True)
    running["scheduler"].start()

    assert [made_by(running, job) for job in (discarded, kept)] == made
    assert stored(running, CHUNKS).messages == chunks
    assert messages(running, "VOLERY_OUTPUT") == output


@pytest.mark.slow
@pytest.mark.parametrize("place", ["store", "folder", "folder, and the log is lost"])
def test_a_checkpoint_that_replaced_the_one_in_a_backup_of_jobs_only_is_kept(cluster, place):
    running = start(cluster, keep_files="2s")  # The store sweeps at half of this, not every 10 s.
    (folder := running.folder / "shared").mkdir()
    fields = {} if place == "store" else {"checkpoint_dir": folder}
    job = train(running, first=1, last=10_000, size=10, **fields)
    eventually(lambda: step_of(running, job))
    succeed(running, "backup", "--jobs-only", "backup")
    known, step = checkpoints_in_store(running), step_of(running, job)
    eventually(lambda: known.isdisjoint(checkpoints_in_store(running)), every_s=0.5)
    eventually(lambda: step_of(running, job) > step + 3)
    reached = step_of(running, job)

    if place.endswith("lost"):
        restore_after_losing_everything(running)
    else:
        running["scheduler"].stop()
        running.kill_node("a")
        assert succeed(running, "restore", "--replace", "backup").stdout == b""
        running["scheduler"].start()
        replace_the_node(running)

    assert resumed_at(running, job) >= reached


@pytest.mark.slow
def test_output_that_reached_the_new_store_first_ends_up_behind_the_saved(running):
    script = "echo before; until [ -e go ]; do sleep 0.1; done; echo after; exec sleep 600"
    job = shell(running.client, script, cwd=str(running.folder), grace="10m")
    eventually(lambda: running.output(job))
    succeed(running, "backup", "backup")
    lose_the_store(running)
    running["store"].start()
    (running.folder / "go").touch()
    eventually(lambda: messages(running, "VOLERY_OUTPUT"))

    succeed(running, "restore", "backup")
    running["scheduler"].start()

    assert b"".join(chunk.data for chunk in running.client.logs(job)) == b"before\nafter\n"


@pytest.mark.slow
def test_an_interrupted_restore_leaves_the_log_and_can_be_run_again(running):
    job = finished_job(running, size=60_000_000)
    made = made_by(running, job)
    succeed(running, "backup", "backup")
    chunks = stored(running, CHUNKS).messages
    discard(running, job)
    later = running.client.submit(["true"])
    running["scheduler"].stop()
    left = stored(running, CHUNKS).messages

    async def kill_it_midway(bus):
        restore = running.start("restore", "restore", "--replace", running.folder / "backup")
        while (await Stream(bus, StreamConfig(CHUNKS)).bounds_and_count())[1] == left:
            assert restore.process.poll() is None, restore.lines()
        restore.kill()

    on_the_bus(running, kill_it_midway)
    assert left < stored(running, CHUNKS).messages < chunks
    assert b"the log holds 2 job(s)" in running.cli("restore", "backup").stderr
    succeed(running, "restore", "--replace", "backup")
    succeed(running, "restore", "backup")  # As if it had been killed after its last write.
    assert stored(running, CHUNKS).messages == chunks
    running["scheduler"].start()

    assert made_by(running, job) == made
    assert refusal(running.client.status, later).code == "not_found"


@pytest.mark.slow
def test_a_damaged_backup_changes_nothing_and_a_failed_backup_keeps_the_earlier(running):
    finished_job(running)
    succeed(running, "backup", "backup")
    whole = (running.folder / "backup").read_bytes()
    (running.folder / "cut").write_bytes(whole[:-1])
    lose_the_store(running)

    refused, failed = running.cli("restore", "cut"), running.cli("backup", "backup")

    assert refused.stderr == b"volery: cut: the backup is damaged: it ends early\n"
    assert (refused.returncode, failed.returncode) == (1, 1)
    assert messages(running, "VOLERY") == []
    assert (running.folder / "backup").read_bytes() == whole
    assert not list(running.folder.glob("*.partial"))


@pytest.mark.slow
def test_each_stream_of_output_returns_with_its_configuration_and_evicts_nothing(cluster):
    cluster.start_control_plane()
    cluster.client.nodes()
    name, payloads = "VOLERY_OUTPUT_x", [os.urandom(1000) for _ in range(900)]
    config = StreamConfig(name, subjects=["x.y.>"], max_bytes=1 << 20, max_age=86_400)

    async def fill(bus, subject):
        await (stream := Stream(bus, config)).open()
        for payload in payloads:
            await stream.append(subject, payload)
        for sequence in range(200, 500):
            await stream.remove(sequence)

    async def limits(bus):
        found = (await Stream(bus, config).describe()).config
        return found.subjects, found.max_bytes, found.max_age

    on_the_bus(cluster, lambda bus: fill(bus, "x.y.saved"))
    saved = [message[1:] for message in messages(cluster, name)]
    succeed(cluster, "backup", "backup")
    lose_the_store(cluster)
    succeed(cluster, "restore", "backup")
    assert on_the_bus(cluster, limits) == (["x.y.>"], 1 << 20, 86_400)
    assert [message[1:] for message in messages(cluster, name)] == saved
    assert [data for _, data in saved] == payloads[:199] + payloads[499:]

    lose_the_store(cluster)
    on_the_bus(cluster, lambda bus: fill(bus, "x.y.present"))
    succeed(cluster, "restore", "backup")
    assert len(messages(cluster, name)) == 2 * len(saved)

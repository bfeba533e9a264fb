"""`enqueue`, as a stock JetStream client sends it to a real bus."""

import asyncio
import json
import signal

import nats.errors
import pytest
from nats.js.errors import APIError

from tests.support.cluster import Cluster
from tests.support.servers import bare, until
from tests.support.waiting import eventually
from volery import Client, limits
from volery.runtime import intake
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential

HOSTILE_HEADERS = [
    {"Nats-Expected-Last-Msg-Id": "another"},
    {"Nats-Expected-Last-Sequence": "12345"},
    {"Nats-Expected-Stream": "VOLERY_LOG"},
    {"Nats-Rollup": "all"},
    {"Nats-TTL": "1"},
    {"Nats-Batch-Id": "a", "Nats-Batch-Sequence": "1"},
]


async def publish(connection, user, headers=None, **job):
    """Publish until there is an answer, as a store may be taking over."""
    subject, payload = (
        f"volery.api.{user}.enqueue",
        json.dumps({"command": ["true"]} | job).encode(),
    )
    async with asyncio.timeout(90):
        while True:
            try:
                return await connection.jetstream().publish(subject, payload, 3, headers=headers)
            except (nats.errors.TimeoutError, nats.js.errors.NoStreamResponseError):
                await asyncio.sleep(0.1)


def keys_of(cluster, count):
    eventually(lambda: len(cluster.client.jobs()) >= count)
    return [job.key for job in cluster.client.jobs()]


async def stored_batches(cluster):
    async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
        return (await intake.stream_on(bus).bounds_and_count())[1]


async def test_jobs_that_are_stored_without_a_scheduler_outlive_a_crash_and_keep_their_order(
    cluster,
):
    cluster.start_control_plane("store")
    user, keys = cluster.credential.user, [f"job-{number}" for number in range(300)]
    async with await bare(cluster.credential) as connection:
        await publish(connection, user, key=keys[0])
        acks = await asyncio.gather(*(publish(connection, user, key=key) for key in keys))
    for name in ("store", "bus"):
        cluster[name].kill()

    cluster.start_control_plane("scheduler")

    assert len({ack.seq for ack in acks}) == len(keys)
    in_order = [key for _, key in sorted(zip((ack.seq for ack in acks), keys, strict=True))]
    assert await asyncio.to_thread(keys_of, cluster, len(keys)) == in_order
    await until(lambda: asyncio.run(stored_batches(cluster)) == 0)


@pytest.mark.slow
async def test_a_stream_that_is_made_anew_is_read_from_its_start(cluster):
    cluster.start_control_plane("scheduler", "store")
    user, keys = cluster.credential.user, ["old", "a", "b", "c"]
    async with await bare(cluster.credential) as connection:
        await publish(connection, user, key="old")
        await asyncio.to_thread(keys_of, cluster, 1)
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            await intake.stream_on(bus).delete()
        for key in keys[1:]:
            await publish(connection, user, key=key)

    assert await asyncio.to_thread(keys_of, cluster, len(keys)) == keys


@pytest.mark.slow
async def test_headers_affect_neither_the_stream_nor_another_user(tmp_path):
    with Cluster(tmp_path, servers=3) as cluster:
        cluster.start_control_plane("scheduler", "store")
        logins = [Credential.read(cluster.add_user("eve")), cluster.credential]
        for login in logins:
            async with await bare(login) as connection:
                for headers in [*HOSTILE_HEADERS, {"Nats-Msg-Id": "same"}, {"Nats-Msg-Id": "same"}]:
                    key = {} if "Nats-Msg-Id" in headers else {"key": str(headers)}
                    await publish(connection, login.user, headers, **key)

        expected = [*map(str, HOSTILE_HEADERS), "same"] * 2
        assert sorted(keys_of(cluster, len(expected))) == sorted(expected)


@pytest.mark.slow
async def test_a_full_backlog_stops_only_its_user_also_under_the_next_store(cluster):
    cluster.start_control_plane("scheduler", "store")
    bob = Credential.read(cluster.add_user("bob"))
    cluster["scheduler"].stop()
    large, count = {"typo": "x" * 250_000}, 0
    async with await bare(bob) as bobs, await bare(cluster.credential) as own:

        async def is_refused():
            try:
                return not await publish(bobs, "bob", **large)
            except APIError as error:
                assert (error.code, error.description[:13]) == (429, "rate_limited:")  # noqa: PT017
                return True

        while not await is_refused():
            count += 1
        assert count * 250_000 == pytest.approx(limits.BACKLOG_BYTES / 2, rel=0.05)
        cluster["store"].kill()
        cluster["store"].start()
        assert await is_refused()
        assert await publish(own, cluster.credential.user)
        with pytest.raises(APIError, match="too_large: "):
            await publish(own, cluster.credential.user, script="x" * limits.JOB_BYTES)

        cluster["scheduler"].start()
        async with asyncio.timeout(90):
            while await is_refused():  # noqa: ASYNC110
                await asyncio.sleep(0.2)


@pytest.mark.slow
async def test_a_store_that_thaws_does_not_store_what_its_successor_has(cluster):
    cluster.start_control_plane("scheduler", "store")
    cluster["store"].wait_for_log("leading")
    standby, user = cluster.start("standby", "serve", "store"), cluster.credential.user
    standby.wait_for_log("started")
    async with await bare(cluster.credential) as connection:
        await publish(connection, user, key="before")
        cluster["store"].signal(signal.SIGSTOP)
        await until(lambda: standby.leads)
        await publish(connection, user, key="during")
        await connection.publish(f"volery.api.{user}.enqueue", b'{"command": ["true"]}')
        await publish(connection, user, key="during")
        cluster["store"].signal(signal.SIGCONT)
        await until(lambda: not cluster["store"].leads)
        await publish(connection, user, key="after")

    assert cluster.client.status(key="after")
    assert [job.key for job in cluster.client.jobs()] == ["before", "during", None, "after"]


@pytest.mark.slow
def test_a_backup_brings_the_backlog_the_feed_and_the_secrets_to_a_new_cluster(cluster, tmp_path):
    cluster.start_control_plane("scheduler", "store")
    assert cluster.cli("secret", "set", "TOKEN", stdin=b"hush-hush-hush").returncode == 0
    cluster.client.status(key=cluster.client.enqueue(["true"], key="taken"))
    cursor = list(cluster.client.changes())[-1].cursor
    cluster["scheduler"].stop()
    cluster.client.enqueue(["sh", "-c", "echo ${#TOKEN}"], key="waiting", secrets="TOKEN")
    file = tmp_path / "backup"
    assert cluster.cli("backup", file).returncode == 0
    stored = [file, *(it for it in (cluster.home / "bus").rglob("*") if it.is_file())]
    assert not any(b"hush-hush" in it.read_bytes() for it in stored)

    (folder := tmp_path / "new").mkdir()
    with Cluster(folder) as new:
        old = Credential.read(cluster.home / SERVICE_CREDENTIAL)
        own = Credential.read(path := new.home / SERVICE_CREDENTIAL)
        own.model_copy(update={"secrets_key": old.secrets_key}).write(path)
        new.start_bus()
        assert new.cli("restore", file).returncode == 0
        for name in ("scheduler", "detector", "store"):
            new.start(name)
        new.client.enqueue(["true"], key="new")
        new.start_nodes("a")

        assert new.output(new.client.wait(key="waiting").id) == b"14\n"
        assert new.client.wait(key="new").state == "completed"
        queued = [it.key for it in new.client.changes(cursor) if it.state == "queued"]
        assert queued == ["waiting", "new"]


def test_a_job_can_be_cancelled_as_soon_as_it_is_enqueued(shared):
    with Client(shared.home / "client.json", timeout_s=90) as client:
        for _ in range(10):
            key = client.enqueue(["true"], begin="+1h")
            assert client.cancel(key=key).state == "cancelled"

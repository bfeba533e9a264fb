"""What the store refuses, what it lets go, and what it keeps through faults."""

import asyncio
import signal

import pytest

from tests.support.files import (
    Interrupted,
    add_user,
    complete,
    interrupt_after,
    lay_out,
    noise,
    refusal,
    shell,
    stored,
    through,
    tree,
)
from tests.support.waiting import eventually
from volery import Client
from volery.files.packing import everything_in, pack, without_attributes
from volery.files.transfer import Download, upload
from volery.messages import verbs
from volery.messages.files import BlobKind, Keep
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery_services.store.streams import BlobStream

RESULTS = "$VOLERY_RESULTS_DIR"
NOWHERE = {"no": "node"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    return folder


def start(cluster, **settings):
    cluster.configure(**settings)
    cluster.start_bus()
    cluster.start("store")
    cluster.start("others", "serve", "scheduler", "detector")
    cluster.start_nodes("a", cpus=2)
    return cluster.client


def held(cluster):
    return [stored(cluster, stream).messages for stream in ("VOLERY_PARCELS", "VOLERY_CHUNKS")]


def opening(digest):
    return lambda link: Download.open(link, BlobKind.SENT, digest)


def test_another_user_gains_nothing_from_a_hash(shared, here):
    blob = asyncio.run(
        pack(without_attributes(everything_in(lay_out(here, {"secret": noise(600_000)}))))
    )
    mine = complete(shared.client, shell(shared.client, f"cp * {RESULTS}", send=".", near="a"))
    bob = Credential.read(file := add_user(shared, "bob"))

    def offer(link):
        return link.ask(verbs.KEEP, link.request(Keep, chunks=blob.chunks))

    known, unknown = (refusal(through, bob, opening(name)) for name in (blob.digest, "0" * 64))
    assert known.args == unknown.args
    assert through(bob, offer).chunks == list(range(len(blob.chunks)))
    assert through(shared.credential, offer).chunks == []
    with Client(file, timeout_s=90) as client:
        named = client.wait(shell(client, "cat secret", files=blob.digest, near="a"))
        assert (named.state, "this user never sent them" in named.reason) == ("failed", True)
        complete(client, shell(client, 'test -z "$VOLERY_PARENTS_DIR"', after=mine))
        assert refusal(client.fetch, mine, "stolen").code == "denied"
        assert refusal(client.discard, mine).code == "denied"


def test_a_node_is_refused_what_belongs_to_no_attempt_of_its_own(shared, here):
    blob = asyncio.run(pack(everything_in(lay_out(here, {"secret": "x"}))))
    through(shared.credential, lambda link: upload(link, blob))
    agents = Credential.read(shared.home / AGENT_CREDENTIAL)

    for work in (opening(blob.digest), lambda link: upload(link, blob, BlobKind.RESULTS)):
        error = refusal(through, agents, lambda link, w=work: w(link.for_rank("0" * 16, 0)), "a")
        assert error.code == "denied"


def test_an_interrupted_transfer_shows_nothing_and_an_upload_resumes(shared, here):
    client, data, totals = shared.client, noise(12_000_000), set()
    digest = asyncio.run(pack(everything_in(lay_out(here, {"data": data})))).digest
    with pytest.raises(Interrupted):
        client.submit(["true"], send=".", progress=interrupt_after(3_000_000))
    assert refusal(through, shared.credential, opening(digest)).code == "not_found"

    job = shell(client, f"mv data {RESULTS}", send=".", progress=lambda *told: totals.add(told[2]))
    assert 0 < min(totals) < 10_000_000
    out = lay_out(here / "out", {"data": "old"})
    with pytest.raises(Interrupted):
        client.fetch(complete(client, job), out, progress=interrupt_after(3_000_000))
    assert tree(out) == {"data": b"old"}

    client.fetch(job, out)
    assert tree(out) == {"data": data}


def test_a_file_that_changes_while_it_is_sent_is_refused(shared, here):
    def change(*_):
        lay_out(here, {"data": bytes(700_000)})

    lay_out(here, {"data": noise(700_000)})

    error = refusal(shared.client.submit, ["true"], send=".", progress=change)

    assert "changed while it was being sent" in error.message


def test_a_quota_refuses_at_once_and_discarding_makes_room(cluster, here):
    client = start(cluster, file_quota="3M")
    lay_out(here, {"big": noise(4_000_000), "fits": noise(2_000_000)})
    leave = f"head -c 2000000 /dev/urandom > {RESULTS}/out"
    assert "a quota of 3 MiB" in refusal(client.submit, ["true"], send="big").message
    assert held(cluster) == [0, 0]

    first = complete(client, shell(client, leave))
    second = shell(client, leave)
    eventually(lambda: "a quota of 3 MiB" in client.status(second).reason)
    assert "volery discard" in refusal(client.submit, ["true"], send="fits").message
    waiting = shell(client, "true", after=first, require=NOWHERE)
    assert refusal(client.discard, first).code == "conflict"

    client.cancel(waiting)
    client.discard(first)
    client.discard(complete(client, second))
    eventually(lambda: held(cluster) == [0, 0])
    complete(client, client.submit(["true"], send="fits"))


@pytest.mark.slow
def test_sent_files_give_way_once_their_job_has_ended(cluster, here):
    client = start(cluster, file_quota="2500K")
    lay_out(here, {name: noise(10**6 + len(name)) for name in ("needed", "spare", "new")})
    shell(client, "true", send="needed", require=NOWHERE)
    complete(client, shell(client, "true", send="spare"))

    shell(client, "true", send="new", require=NOWHERE)

    assert "you have 1.9 MiB in the store" in refusal(shell, client, "true", send="spare").message


@pytest.mark.slow
def test_of_uploads_at_once_as_many_as_fit_succeed_and_the_rest_send_nothing(cluster, here):
    async def send(link, size):
        folder = lay_out(here / str(size), {"data": noise(size)})
        return await upload(link, await pack(everything_in(folder)))

    def send_all(link):
        sends = (send(link, 1_500_000 + n) for n in range(4))
        return asyncio.gather(*sends, return_exceptions=True)

    start(cluster, file_quota="4M")

    outcomes = through(cluster.credential, send_all)

    assert (
        sorted(str(error and error.code) for error in outcomes) == ["None"] * 2 + ["too_large"] * 2
    )
    assert held(cluster) == [2, 8]


def test_a_lower_size_limit_drops_nothing_that_is_stored(cluster):
    async def fill_and_shrink():
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            large, small = (
                BlobStream(bus, "chunks", size, lambda: None) for size in (10**7, 10**6)
            )
            await large.open()
            places = [await large.append("topic", bytes(500_000)) for _ in range(3)]
            await small.open()
            return [await small.read("topic", place) for place in places]

    cluster.start_bus()

    assert asyncio.run(fill_and_shrink()) == [bytes(500_000)] * 3


def test_a_store_that_lost_the_lead_while_it_opened_does_not_keep_the_next_from_opening(cluster):
    checks = iter([True, False])  # It leads before it writes its barrier, and not after.

    def check_lead():
        if not next(checks):
            raise Interrupted

    async def open_in_part():
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            with pytest.raises(Interrupted):
                await BlobStream(bus, "parcels", 10**7, check_lead).open()

    cluster.start_bus()
    asyncio.run(open_in_part())
    assert stored(cluster, "VOLERY_PARCELS").messages == 1

    cluster.start("head", "serve", "scheduler", "detector", "store")

    assert [user.files_bytes for user in cluster.client.storage()] == [0]


@pytest.mark.slow
def test_one_ranks_output_is_marked_when_all_of_it_has_expired(cluster):
    client = start(cluster, keep_output="1s")
    job = complete(client, shell(client, "seq $((VOLERY_RANK + 1))", ranks=2, array="0-20"))

    def said(task):
        return [(c.rank, c.stream, c.data) for c in client.logs(job, task=task, rank=1)]

    eventually(lambda: not client.storage()[0].output_bytes)
    assert said(20) == [(1, "stderr", b"[volery: 4 bytes of output are missing here]\n")]
    assert said(0) == [(1, "stderr", b"[volery: the output of all ranks is no longer stored]\n")]


@pytest.mark.slow
def test_files_expire_but_never_under_a_job_that_needs_them(cluster, here):
    client = start(cluster, keep_files="2s")
    lay_out(here, {"needed": noise(600_000), "unneeded": noise(700_000)})
    gate = shell(client, "true", require=NOWHERE)
    parent = shell(client, f"echo parent > {RESULTS}/out")
    child = shell(
        client, "cat needed $VOLERY_PARENTS_DIR/*/0/out", send="needed", after_any=[parent, gate]
    )
    complete(client, parent)
    needed = held(cluster)
    other = complete(client, shell(client, f"cp * {RESULTS}", send="unneeded"))

    eventually(lambda: held(cluster) == needed)
    assert "expired" in refusal(client.fetch, other, "out").message
    client.cancel(gate)

    assert cluster.output(complete(client, child)) == noise(600_000) + b"parent\n"
    eventually(lambda: held(cluster) == [0, 0])


@pytest.mark.slow
def test_a_standby_takes_over_in_the_middle_of_an_upload_and_clears_up(cluster, here):
    client = start(cluster, keep_files="2s")
    cluster["store"].wait_for_log("leading")
    cluster.start("standby", "serve", "store").wait_for_log("started")
    earlier = complete(client, shell(client, f"seq 200000 > {RESULTS}/out"))
    keeper = shell(client, "true", after=earlier, require=NOWHERE)
    lay_out(here, {"data": noise(8_000_000)})

    def freeze(doing, done, _total):
        if doing == "sending" and done > 2_000_000 and not cluster["standby"].leads:
            cluster["store"].signal(signal.SIGSTOP)

    job = shell(client, "cat data", send="data", progress=freeze)
    cluster["store"].signal(signal.SIGCONT)

    assert cluster["standby"].leads
    assert cluster.output(complete(client, job)) == noise(8_000_000)
    assert client.fetch(earlier, "out").size == len("".join(f"{n + 1}\n" for n in range(200_000)))
    client.cancel(keeper)
    eventually(lambda: held(cluster) == [0, 0])


@pytest.mark.slow
def test_a_chunk_that_the_bus_has_lost_is_named_and_sent_again_and_stays(cluster, here):
    async def lose_the_last_chunk():
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            jetstream = bus.connection.jetstream(timeout=60)
            last = (await jetstream.stream_info("VOLERY_CHUNKS")).state.last_seq
            await jetstream.delete_msg("VOLERY_CHUNKS", last)

    client = start(cluster)
    blob = asyncio.run(
        pack(without_attributes(everything_in(lay_out(here, {"data": noise(800_000)}))))
    )
    through(cluster.credential, lambda link: upload(link, blob))
    asyncio.run(lose_the_last_chunk())
    assert "lost a part" in client.wait(shell(client, "true", send=".")).reason

    through(cluster.credential, lambda link: upload(link, blob))
    cluster["store"].stop()
    cluster["store"].start()

    again = complete(client, shell(client, "cat data", files=blob.digest))
    assert cluster.output(again) == noise(800_000)

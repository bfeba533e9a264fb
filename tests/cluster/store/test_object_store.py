"""Files in a real object store: who reaches what, and what survives its faults."""

import asyncio
import hashlib
import http.server
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.files import (
    Interrupted,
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
from tests.support.object_store import BUCKET, ObjectStore
from tests.support.waiting import eventually
from volery import limits
from volery.files import direct
from volery.files.blobs import digest_of
from volery.messages import verbs
from volery.messages.files import AboutChunk, BlobKind, SignPut
from volery.transport.home import AGENT_CREDENTIAL, Credential

RESULTS = "$VOLERY_RESULTS_DIR"
MB = 10**6


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def s3(request, tmp_path):
    with ObjectStore(tmp_path / "s3", getattr(request, "param", "minio")) as server:
        yield server


def start(cluster, s3, **settings):
    """Only the store is given the credentials."""
    cluster.configure(**s3.settings | settings)
    cluster.start_bus()
    cluster.start("store", env=s3.env)
    cluster.start("others", "serve", "scheduler", "detector")
    cluster.start_nodes("a", cpus=2)
    return cluster.client


def restart_store(cluster, env):
    cluster["store"].stop()
    cluster.start("store", env=env)


def received(cluster):
    """The bytes that the bus has read from its clients and its disk."""
    return cluster["bus"].process.children()[0].io_counters().read_chars


def echo_back(client, **fields):
    return complete(client, shell(client, f"cp data {RESULTS}", send="data", **fields))


def fetched(client, job, folder):
    client.fetch(job, folder)
    return tree(Path(folder))


def status_of(method, url, headers, body=b""):
    error = refusal(asyncio.run, direct.request(method, url, headers, body))
    return error.message.partition("answers ")[2] if error else "200"


@pytest.mark.parametrize(
    "s3",
    ["minio", *(pytest.param(it, marks=pytest.mark.slow) for it in ("garage", "seaweedfs"))],
    indirect=True,
)
def test_files_go_both_ways_beside_the_bus_and_leave_when_discarded(cluster, s3, here):
    client, data = start(cluster, s3), noise(30 * MB)
    lay_out(here, {"data": data})
    before = received(cluster)

    job = echo_back(client)

    assert fetched(client, job, "out") == {"data": data}
    assert received(cluster) - before < 3 * MB
    assert not stored(cluster, "VOLERY_CHUNKS").messages
    assert max(s3.objects().values()) == limits.OBJECT_BYTES
    assert client.read(job, "data") == data
    assert client.storage()[0].files_bytes // MB == 60
    client.discard(job)
    eventually(lambda: sum(s3.objects().values()) // MB == 30)
    assert not any(
        s3.keys["aws_secret_access_key"] in service.log.read_text()
        for service in cluster.services.values()
    )


@pytest.mark.parametrize("s3", ["minio", "garage"], indirect=True)
def test_an_address_opens_only_its_own_chunk_and_only_for_those_who_may(cluster, s3, here):
    client, chunk = start(cluster, s3, file_quota="10M"), noise(5000)
    lay_out(here, {"data": noise(MB)})
    digest = client.spec(echo_back(client)).files
    bob = Credential.read(cluster.add_user("bob"))

    def sign_get(link):
        named = link.request(AboutChunk, kind=BlobKind.SENT, name=digest, number=0)
        return link.ask(verbs.SIGN_GET, named)

    def sign_put(data, size=None):
        fields = {"digest": digest_of(data), "size": size or len(data)}
        return lambda link: link.ask(verbs.SIGN_PUT, link.request(SignPut, **fields))

    reading, writing = through(cluster.credential, sign_get), through(bob, sign_put(chunk))
    name = reading.url.partition("?")[0].rpartition("/")[2]
    other = next(key for key in s3.objects() if name not in key).rpartition("/")[2]
    assert status_of("GET", reading.url, {}) == "200"
    assert status_of("GET", reading.url.replace(name, other), {})[:3] == "403"
    assert status_of("PUT", reading.url, {"Content-Length": "1"}, b"x")[:3] == "403"
    assert status_of("PUT", writing.url, writing.headers, bytes(5000))[:3] == "400"
    longer = writing.headers | {"Content-Length": "5001"}
    assert status_of("PUT", writing.url, longer, chunk + b"x")[:3] == "403"
    assert status_of("PUT", writing.url, writing.headers, chunk) == "200"

    assert refusal(through, bob, sign_get).code == "not_found"
    node = Credential.read(cluster.home / AGENT_CREDENTIAL)
    for work in (sign_get, sign_put(chunk)):
        error = refusal(through, node, lambda link, w=work: w(link.for_rank("0" * 16, 0)), "a")
        assert error.code == "denied"
    outcomes = [refusal(through, bob, sign_put(b"%d" % n, 4 * MB)) for n in range(3)]
    assert [error and error.code for error in outcomes] == [None, None, "too_large"]


def test_a_machine_that_reaches_only_the_bus_sends_and_fetches(cluster, s3, here, monkeypatch):
    async def unreachable(_method, url, *_, **__):
        raise direct.BucketError(url, "does not answer")

    monkeypatch.setattr(direct, "request", unreachable)
    client, data = start(cluster, s3), noise(9 * MB)
    lay_out(here, {"data": data})

    assert fetched(client, echo_back(client), "out") == {"data": data}
    assert {limits.CHUNK_BYTES, limits.OBJECT_BYTES} <= set(s3.objects().values())


@pytest.mark.slow
def test_an_address_that_has_expired_is_replaced(cluster, s3, here, monkeypatch):
    lasting_2_s = "from volery_services.store import bucket; bucket.ADDRESS_S = 2"
    lay_out(here / "site", {"sitecustomize.py": lasting_2_s})
    s3.env["PYTHONPATH"] = str(here / "site")
    client, data, request, refused = start(cluster, s3), noise(5 * MB), direct.request, {}
    lay_out(here, {"data": data})

    async def late_at_first(method, url, *rest, **options):
        if "probe" not in url and refused.setdefault(method, url) == url:
            try:
                while True:
                    await request(method, url, *rest)
                    await asyncio.sleep(0.2)
            except direct.BucketError as error:
                refused[method] = error.message.partition("answers ")[2]
                raise
        return await request(method, url, *rest, **options)

    monkeypatch.setattr(direct, "request", late_at_first)

    assert fetched(client, echo_back(client), "out") == {"data": data}
    assert refused == {"PUT": "403 AccessDenied", "GET": "403 AccessDenied"}


@pytest.mark.slow
def test_an_interrupted_upload_resumes_and_a_forgotten_one_is_cleared_away(cluster, s3, here):
    client, totals = start(cluster, s3), set()
    s3.client.put_object(Bucket=BUCKET, Key=(foreign := f"a/b/{'0' * 16}/{'f' * 16}"), Body=b"x")
    lay_out(here, {"data": noise(100 * MB), "other": noise(90 * MB)})
    with pytest.raises(Interrupted):
        client.submit(["true"], send="data", progress=interrupt_after(40 * MB))
    job = shell(client, "wc -c <data", send="data", progress=lambda *told: totals.add(told[2]))
    assert 0 < min(totals) < 65 * MB
    assert cluster.output(complete(client, job)) == b"100000000\n"
    kept = s3.objects()
    assert (foreign in kept, sum(kept.values()) // MB) == (True, 100)

    with pytest.raises(Interrupted):
        client.submit(["true"], send="other", progress=interrupt_after(40 * MB))
    eventually(lambda: len(s3.objects()) > len(kept))
    restart_store(cluster, s3.env)

    eventually(lambda: s3.objects() == kept)


@pytest.mark.slow
def test_transfers_wait_out_an_outage_and_small_results_do_not(cluster, s3, here):
    client, data, gate = start(cluster, s3), noise(40 * MB), here / "gate"
    lay_out(here, {"data": data})
    earlier = echo_back(client)
    script = f"touch {gate}.seen; until [ -e {gate} ]; do sleep 0.1; done; cp data {RESULTS}"
    storing = shell(client, script, send="data")
    eventually(Path(f"{gate}.seen").exists)

    s3.kill()
    gate.touch()
    fetching = shell(client, "cat $VOLERY_PARENTS_DIR/*/0/data", after=earlier)
    for job in (storing, fetching):
        eventually(lambda job=job: "the object store" in client.status(job).reason)
    small = shell(client, f"cp a {RESULTS}", send=lay_out(here, {"a": "x"}) / "a")
    assert client.read(complete(client, small), "a") == b"x"
    s3.start()

    assert fetched(client, complete(client, storing), "out") == {"data": data}
    assert cluster.output(complete(client, fetching)) == data
    assert [len(client.status(job).attempts) for job in (storing, fetching)] == [1, 1]


@pytest.mark.slow
def test_an_upload_outlasts_a_frozen_store_that_loses_the_lead(cluster, s3, here):
    client, data = start(cluster, s3), noise(60 * MB)
    cluster["store"].wait_for_log("leading")
    cluster.start("standby", "serve", "store", env=s3.env).wait_for_log("started")
    lay_out(here, {"data": data})

    def freeze(doing, done, _total):
        if doing == "sending" and done > 10 * MB and not cluster["standby"].leads:
            cluster["store"].signal(signal.SIGSTOP)

    job = shell(client, "sha256sum <data", send="data", progress=freeze)
    cluster["store"].signal(signal.SIGCONT)

    assert cluster.output(complete(client, job))[:64].decode() == hashlib.sha256(data).hexdigest()
    assert cluster["standby"].leads


@pytest.mark.parametrize("harm", ["changed", "deleted"])
def test_a_harmed_object_is_never_passed_on_and_is_sent_again(cluster, s3, here, harm):
    client, data = start(cluster, s3), noise(MB)
    lay_out(here, {"data": data})
    job = shell(client, "cat data", send="data", hold=True)
    [(key, size)] = s3.objects().items()
    if harm == "changed":
        s3.client.put_object(Bucket=BUCKET, Key=key, Body=bytes(size))
    else:
        s3.client.delete_object(Bucket=BUCKET, Key=key)

    client.release(job)

    assert "damaged" in client.wait(job).reason
    again = shell(client, "cat data", send="data", hold=True)
    restart_store(cluster, s3.env)
    client.release(again)
    assert cluster.output(complete(client, again)) == data


def test_a_wrong_credential_is_named(cluster, s3, here):
    s3.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
    start(cluster, s3)
    lay_out(here, {"data": noise(MB)})

    done = cluster.cli("submit", "--send", "data", "--", "true", cwd=here)

    assert b"s3://volery/a/b refuses ListObjectsV2: SignatureDoesNotMatch" in done.stderr
    assert "cannot use the object store" in cluster["store"].events()


def test_a_wrong_prefix_is_an_outage_and_loses_nothing(cluster, s3, here):
    client, data = start(cluster, s3), noise(MB)
    lay_out(here, {"data": data})
    job = shell(client, "cat data", send="data", hold=True)
    cluster.configure(**s3.settings | {"file_store": f"s3://{BUCKET}/typo"})
    restart_store(cluster, s3.env)

    client.release(job)

    cluster["store"].wait_for_log("cannot use the object store")
    eventually(lambda: "lacks this cluster's folder" in client.status(job).reason)
    cluster.configure(**s3.settings)
    restart_store(cluster, s3.env)
    assert cluster.output(complete(client, job)) == data


def test_a_bucket_that_takes_no_writes_is_still_read(cluster, s3, here):
    client, data = start(cluster, s3), noise(MB)
    lay_out(here, {"data": data})
    job = shell(client, "cat data", send="data", hold=True)
    no_writes = """if True:
        import botocore.handlers
        def refuse(**_):
            raise OSError("the bucket is full")
        botocore.handlers.BUILTIN_HANDLERS.append(("before-call.s3.PutObject", refuse))
    """
    site = lay_out(here / "site", {"sitecustomize.py": no_writes})

    restart_store(cluster, s3.env | {"PYTHONPATH": str(site)})

    client.release(job)
    assert cluster.output(complete(client, job)) == data


@pytest.mark.parametrize(
    ("port", "cause"), [(None, "does not keep what it is sent"), (99_999, "cannot be used")]
)
def test_an_endpoint_that_is_no_object_store_is_named(cluster, port, cause):
    class AnswersAnything(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", "7")
            self.end_headers()
            self.wfile.write(b"<html/>")

        do_GET = do_PUT = answer  # noqa: N815

    env = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), AnswersAnything) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{port or server.server_port}"
        cluster.configure(file_store=f"s3://{BUCKET}", file_store_endpoint=endpoint)
        cluster.start_bus()
        store = cluster.start("store", env=env | {"AWS_EC2_METADATA_DISABLED": "true"})

        store.wait_for_log("cannot use the object store")
        server.shutdown()

    assert cause in store.log.read_text()


@pytest.mark.slow
def test_many_transfers_at_once_take_little_memory(cluster, s3):
    client, small = start(cluster, s3), {"array": "1-40", "cpus": 0.05, "memory": "50M"}

    complete(client, shell(client, f"head -c 10M /dev/urandom >{RESULTS}/data", **small))

    status = Path(f"/proc/{cluster['a'].process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < 180 * MB


@pytest.mark.slow
def test_a_checkpoint_that_has_changed_little_uploads_little(cluster, s3, here):
    program = """if True:
        import os, pathlib, random, sys, time, volery.task
        weights = random.Random(1).randbytes(100_000_000)
        model = pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"], "model")
        for history in (b"", b"loss 0.1," * 10):
            model.write_bytes(history + weights)
            volery.task.checkpoint()
            while not os.path.exists(sys.argv[1]):
                time.sleep(0.1)
    """
    client = start(cluster, s3)
    job = client.submit([sys.executable, "-c", program, str(here / "gate")])
    eventually(lambda: not refusal(client.fetch, job, "first", checkpoint=True) and tree(here))
    first = s3.objects()
    (here / "gate").touch()

    client.fetch(complete(client, job), "last", checkpoint=True)

    assert tree(here / "last")["model"] == b"loss 0.1," * 10 + random.Random(1).randbytes(100 * MB)
    assert 0 < sum(size for key, size in s3.objects().items() if key not in first) < 10 * MB


@pytest.mark.slow
def test_files_stay_readable_as_they_move_from_the_bus_to_a_bucket_and_a_new_cluster(
    cluster, s3, here, tmp_path
):
    client = start(cluster, s3, file_store="")
    lay_out(here, {"data": (old := noise(3 * MB))})
    on_the_bus = echo_back(client)
    cluster.configure(**s3.settings)
    restart_store(cluster, s3.env)
    lay_out(here, {"data": (new := noise(9 * MB))})
    in_the_bucket = echo_back(client)
    assert fetched(client, on_the_bus, "old") == {"data": old}
    assert sum(s3.objects().values()) // MB == 18
    wrong = s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert b"SignatureDoesNotMatch" in cluster.cli("backup", here / "backup", env=wrong).stderr
    assert cluster.cli("backup", backup := here / "backup", env=s3.env).returncode == 0
    for key in s3.objects():
        s3.client.delete_object(Bucket=BUCKET, Key=key)
    cluster.configure(**s3.settings | {"file_store": f"s3://{BUCKET}/empty"})
    restart_store(cluster, s3.env)
    cluster["others"].stop()
    assert cluster.cli("restore", "--replace", backup, env=s3.env).returncode == 0
    cluster["others"].start()
    assert fetched(client, in_the_bucket, "restored") == {"data": new}

    os.mkdir(tmp_path / "second")
    with Cluster(tmp_path / "second") as second:
        second.start_bus()
        assert b"set `file_store`" in second.cli("restore", backup).stderr
        second.configure(**s3.settings)
        assert second.cli("restore", backup, env=s3.env).returncode == 0
        restored = s3.objects()
        assert second.cli("restore", "--replace", backup, env=s3.env).returncode == 0
        second.start("head", "serve", "scheduler", "store", env=s3.env)

        assert fetched(second.client, on_the_bus, "old again") == {"data": old}
        assert fetched(second.client, in_the_bucket, "new") == {"data": new}
        assert s3.objects() == restored

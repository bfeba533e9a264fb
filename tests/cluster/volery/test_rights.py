"""Every service on a real bus, asked by people and nodes with credentials of their own."""

import asyncio
import contextlib
import itertools
import json
import urllib.request
from dataclasses import dataclass

import pytest

from tests.support.cluster import Cluster
from tests.support.rights import refused
from tests.support.waiting import eventually
from volery import AsyncClient, Client, VoleryError
from volery.files.blobs import digest_of, name_of
from volery.messages import api, subjects, verbs
from volery.messages.protocol import OutputChunk
from volery.messages.topology import REPORT, RttReport
from volery.messages.verbs import VERBS, Who
from volery.runtime import directory
from volery.transport.bus import Bus
from volery.transport.connection import Connection
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery.wire import decode_reply, encode
from volery_services.bus.passwords import hashed
from volery_services.bus.setup import initialise, revise
from volery_services.scheduler.shell import backup
from volery_services.scheduler.state import snapshot

PASSWORD = "the-same-for-all"
SECRET = "hush"
USERS = {"ada": {"admin": True}, "bob": {}, "eve": {}, "slow": {"limits": {"requests_per_s": 1}}}
STRANGER = subjects.login_of_node("stranger")

# All verbs but the scheduler's, which test_verbs.py tries.
ABOUT_A_JOB = ("logs", "results", "read", "read-each", "discard", "input")
INTO_A_JOB = {
    "exec": {"command": ["true"]},
    "attach": {},
    "port-forward": {"port": 80},
    "signal": {"signal": "KILL"},
}
ABOUT_A_STREAM = ("stream-connect", "stream-read", "stream-write", "stream-control")
ABOUT_A_BLOB = ("open", "get", "sign-get")
IN_ONES_OWN_NAME = ("enqueue", "keep", "put", "route", "sign-put", "put-done", "link", "storage")
ABOUT_THE_CLUSTER = {
    "topology": {},
    "distance": {"a": "a", "b": "a"},
    "distances": {"host": "a"},
    "clusters": {},
    "closest": {"k": 1},
    "heatmap": {},
    "overview": {},
    "alerts": {},
}
OF_THE_SCHEDULER = {name for name, verb in VERBS.items() if verb.service == "scheduler"}
ALL_VERBS = {
    *OF_THE_SCHEDULER,
    *ABOUT_A_JOB,
    *INTO_A_JOB,
    *ABOUT_A_STREAM,
    *ABOUT_A_BLOB,
    *IN_ONES_OWN_NAME,
    *ABOUT_THE_CLUSTER,
}


@dataclass
class Site:
    """Node `a`, and a job of bob's that has run there with a sent file, output and results."""

    cluster: Cluster
    job: int = 0
    sent: str = ""

    def login(self, name):
        return Credential(url=self.cluster.credential.url, user=name, password=PASSWORD)

    def file_of(self, name):
        (path := self.cluster.folder / f"{name}.json").write_bytes(encode(self.login(name)))
        return path

    def served_verbs(self):
        url = f"http://127.0.0.1:{self.cluster.port + 1}/connz?subs=1"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            connections = json.load(answer)["connections"]
        heard = (subject for each in connections for subject in each.get("subscriptions_list", ()))
        return {subjects.kind_of(subject) for subject in heard if subjects.is_from_a_user(subject)}

    async def ask(self, login, verb, **request):
        """As a user or a node, with the client's resends."""
        async with await Bus.connect(self.login(login)) as bus, asyncio.timeout(90):
            node = subjects.node_of_login(login)
            subject = subjects.from_node(node, verb) if node else subjects.api(login, verb)
            while True:
                try:
                    answer = await bus.exchange(subject, json.dumps(request).encode(), 3)
                    if answer.startswith(b'{"error":'):
                        decode_reply(api.Done, answer)
                except VoleryError as error:
                    if error.code != "unavailable":
                        raise
                else:
                    return answer

    async def result_name(self):
        return json.loads(await self.ask("bob", "results", id=self.job))["results"][0]["name"]


@contextlib.asynccontextmanager
async def _as_admin(cluster):
    """Yield a function that sends a verb with the given fields as the first admin."""
    connection = Connection(cluster.credential, 90)
    try:
        yield lambda verb, **fields: connection.ask(verb, json.dumps(fields).encode())
    finally:
        await connection.close()


async def _enrol(site):
    async with _as_admin(site.cluster) as ask:
        for name, fields in USERS.items():
            await ask(verbs.ADD_USER, user=name, password_hash=hashed(PASSWORD), **fields)
        await ask(verbs.ADD_NODE, node="stranger", password_hash=hashed(PASSWORD))
    async with asyncio.timeout(90):
        while True:
            with contextlib.suppress(VoleryError):
                return await (await Bus.connect(site.login(STRANGER))).close()
            await asyncio.sleep(0.1)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("rights")) as cluster:
        initialise(cluster.home, revise(cluster.home, monitor=f"127.0.0.1:{cluster.port + 1}"))
        cluster.start_bus()
        services = ("scheduler", "detector", "store", "topology", "dashboard")
        cluster.start("all", "serve", *services, "--dashboard", f"127.0.0.1:{cluster.port + 2}")
        cluster.start_nodes("a", cpus=2)
        asyncio.run(_enrol(site := Site(cluster)))
        eventually(lambda: site.served_verbs() >= ALL_VERBS)
        (file := cluster.folder / "input").write_text(SECRET * 2000)
        script = 'head -c 4 input; cp input "$VOLERY_RESULTS_DIR"'
        with Client(site.file_of("bob"), timeout_s=90) as bob:
            site.job = bob.submit(["sh", "-c", script], send=[file])
            assert bob.wait(site.job).state == "completed"
            site.sent = bob.spec(site.job).files
        yield site


def test_the_verbs_that_are_served_are_those_that_are_tested_and_documented(site):
    assert site.served_verbs() == ALL_VERBS == set(VERBS)
    for_owners = {name for name, verb in VERBS.items() if verb.who in (Who.OWNER, Who.READER)}
    assert for_owners - OF_THE_SCHEDULER == {
        *ABOUT_A_JOB,
        *INTO_A_JOB,
        *ABOUT_A_STREAM,
        *ABOUT_A_BLOB,
    }


@pytest.mark.parametrize("verb", [*ABOUT_A_JOB, *INTO_A_JOB, "spec", "cancel"])
async def test_a_stranger_is_refused_anothers_job(site, verb):
    with refused("denied", "belongs to bob, and eve is not an admin"):
        await site.ask("eve", verb, id=site.job, **INTO_A_JOB.get(verb, {}))


async def test_a_stream_serves_only_the_user_who_opened_it(site):
    async with AsyncClient(site.file_of("bob"), timeout_s=90) as bob:
        job = await bob.submit(["cat"], pty=True)
        async with await bob.attach(job) as stream:
            for user, verb in itertools.product(("eve", "ada"), ABOUT_A_STREAM):
                with refused("denied", f"no stream that {user} has opened"):
                    await site.ask(user, verb, stream=stream.name)
            with refused("denied", "no stream that eve has opened"):
                await site.ask("eve", "stream-read", stream=stream.name.replace(".bob.", ".eve."))
            await stream.write(b"\x04")
            assert (await bob.wait(job)).state == "completed"


@pytest.mark.parametrize("verb", ABOUT_A_BLOB)
@pytest.mark.parametrize("kind", ["sent", "results"])
async def test_the_name_of_a_blob_opens_it_only_for_its_owner_and_admins(site, verb, kind):
    request = {"kind": kind, "name": site.sent if kind == "sent" else await site.result_name()}
    request |= {"number": 0} if verb != "open" else {}

    with refused("not_found"):
        await site.ask("eve", verb, **request)
    assert await site.ask("ada", verb, **request) == await site.ask("bob", verb, **request)


@pytest.mark.parametrize("user", ["bob", "ada"])
def test_the_owner_and_an_admin_read_the_output_and_fetch_the_results(site, tmp_path, user):
    with Client(site.file_of(user), timeout_s=90) as client:
        assert [chunk.data for chunk in client.logs(site.job)] == [SECRET.encode()]
        client.fetch(site.job, tmp_path)

    assert (tmp_path / "input").read_text() == SECRET * 2000


async def test_a_user_neither_learns_nor_claims_what_another_has_stored(site):
    chunks = json.loads(await site.ask("bob", "open", kind="sent", name=site.sent))["chunks"]
    assert name_of([tuple(chunk) for chunk in chunks]) == site.sent

    assert json.loads(await site.ask("bob", "keep", chunks=chunks))["chunks"] == []
    assert json.loads(await site.ask("eve", "keep", chunks=chunks))["chunks"] == [0]
    async with await Bus.connect(site.login("eve")) as bus:
        forged = json.dumps({"digest": chunks[0][0]}).encode() + b"\n" + b"x" * chunks[0][1]
        with refused("conflict", "does not match its hash"):
            await bus.request(subjects.api("eve", "put"), forged, api.Done, 60)
    with refused("denied", "only a node can store results"):
        token = (await site.result_name()).partition(".")[0]
        await site.ask("eve", "keep", kind="results", token=token, chunks=chunks)


@pytest.mark.parametrize("verb", ABOUT_THE_CLUSTER)
async def test_anybody_may_ask_about_the_cluster(site, verb):
    await _until_measured(site)

    assert SECRET.encode() not in await site.ask("eve", verb, **ABOUT_THE_CLUSTER[verb])


async def _until_measured(site):
    async with asyncio.timeout(90):
        while "a" not in (hosts := await _hosts(site)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return hosts


async def _hosts(site):
    page = json.loads(await site.ask("eve", "topology"))
    return {host["name"]: host["nodes"] for host in page["hosts"]}


@pytest.mark.parametrize("verb", sorted(ALL_VERBS - OF_THE_SCHEDULER | {"status", "submit"}))
async def test_every_service_holds_a_user_to_their_rate(site, verb):
    async with await Bus.connect(site.login("slow")) as bus, asyncio.timeout(90):
        answers = []
        while not any(b"slow may send 1 requests a second" in answer for answer in answers):
            asking = (bus.exchange(subjects.api("slow", verb), b"[]", 60) for _ in range(10))
            answers = await asyncio.gather(*asking)

    assert await site.ask("eve", "whoami")


@pytest.mark.slow
async def test_the_client_waits_out_its_rate_and_loses_nothing(site):
    async with AsyncClient(site.file_of("slow"), timeout_s=90) as client:
        statuses = await asyncio.gather(*(client.status(site.job) for _ in range(3)))

    assert [status.id for status in statuses] == [site.job] * 3


async def test_a_user_is_answered_ahead_of_anothers_backlog(site):
    answered = []

    async def note(message):
        answered.append(message.subject)

    # One connection, as the services', puts the requests and the answers in a known order.
    own = Credential.read(site.cluster.home / SERVICE_CREDENTIAL)
    async with await Bus.connect(own) as bus, bus.subscribed("answer.*", note):
        for _ in range(5):  # A backlog need not form if this process is held up as it sends.
            answered.clear()
            for user in ["bob"] * 2000 + ["eve"]:
                request = subjects.api(user, "plan"), b'{"command": ["true"]}'
                await bus.connection.publish(*request, reply=f"answer.{user}")
            await asyncio.to_thread(eventually, lambda: len(answered) == 2001)
            if answered[-1] != "answer.eve":
                break

    assert answered[-1] == "answer.bob"


async def test_a_node_cannot_write_or_read_for_a_rank_that_runs_elsewhere(site):
    async with (
        AsyncClient(site.file_of("bob"), timeout_s=90) as bob,
        _assignments(site) as assignments,
    ):
        job = await bob.submit(["sleep", "600"], send=[site.cluster.folder / "input"])
        assignment = await asyncio.wait_for(assignments.get(), 90)
        rank = {"token": assignment["token"], "rank": 0}
        permit = {name: assignment[name] for name in ("user", "permit")}
        chunk = OutputChunk(**rank, **permit, stream="stdout", offset=0, data=b"x")
        for verb, request in {
            "output": chunk.model_dump(mode="json"),
            "open": rank | {"kind": "sent", "name": site.sent},
            "get": rank | {"kind": "sent", "name": site.sent, "number": 0},
            "keep": rank | {"kind": "results", "chunks": [[digest_of(b"x"), 1]], "data": "eA=="},
            "results": rank | {"id": site.job},
            "parents": rank,
            "secrets": rank | {"identity": "0" * 16, "key": "0" * 64},
            "input": rank | {"offset": 0},
        }.items():
            with refused("denied", "no such attempt"):
                await site.ask(STRANGER, verb, **request)
        with refused("conflict", "superseded"):
            await site.ask(STRANGER, "commit", number=1, ref="ref", **rank)
        await bob.cancel(job)
        await bob.wait(job)
        assert [chunk async for chunk in bob.logs(job)] == []

    # The same chunk from the rank's own node is taken, on its permit alone.
    async with await Bus.connect(Credential.read(site.cluster.home / AGENT_CREDENTIAL)) as bus:
        await bus.request(own := subjects.from_node("a", "output"), chunk, api.Done, 60)
        for forged in ({"rank": 1}, {"user": "eve"}):
            with refused("denied"):
                await bus.request(own, chunk.model_copy(update=forged), api.Done, 60)


@contextlib.asynccontextmanager
async def _assignments(site):
    """The assignments that node `a` is given."""
    assignments = asyncio.Queue()

    async def note(message):
        for assignment in json.loads(message.data)["assignments"]:
            assignments.put_nowait(assignment)

    own = Credential.read(site.cluster.home / SERVICE_CREDENTIAL)
    async with await Bus.connect(own) as bus, bus.subscribed("volery.agent.a.wanted", note):
        await bus.request(subjects.api("bob", "whoami"), b"", api.Done, 60)  # Now it is subscribed.
        yield assignments


async def test_a_node_cannot_report_distances_for_anothers_host(site):
    services, report = site.cluster["all"], RttReport(host="a", address="127.0.0.1", port=9)
    async with await Bus.connect(site.login(STRANGER)) as bus, asyncio.timeout(90):
        while "ignoring a node's distances" not in services.events():
            await bus.publish(subjects.from_node("stranger", REPORT), report)
            await asyncio.sleep(0.1)

    assert await _until_measured(site) == {"a": ["a"]}


async def test_the_services_follow_changes_to_the_directory(site):
    snapshots = asyncio.Queue()
    own = Credential.read(site.cluster.home / SERVICE_CREDENTIAL)
    async with await Bus.connect(own) as bus, asyncio.timeout(90):
        following = asyncio.create_task(directory.follow(bus, snapshots.put_nowait))
        assert (await snapshots.get()).admins == {"ada"}
        await site.ask("ada", "set-defaults", limits={"requests_per_s": 1e6})
        assert (await snapshots.get()).default_rate == 1e6
        following.cancel()


async def test_a_restore_into_the_real_log_gives_no_rights_back(cluster):
    cluster.start_control_plane("scheduler")
    own = Credential.read(cluster.home / SERVICE_CREDENTIAL)
    async with await Bus.connect(own) as bus, _as_admin(cluster) as ask:
        ada = {"user": "ada", "password_hash": hashed(PASSWORD), "limits": {"memory": "1G"}}
        await ask(verbs.ADD_USER, **ada, admin=True)
        _, data = await backup.take(bus)
        demoted = await ask(verbs.SET_USER, user="ada", admin=False)
        cluster["scheduler"].stop()
        await backup.restore(bus, snapshot.load(data), replace=True)
        cluster["scheduler"].start()

        assert demoted in (await ask(verbs.MEMBERS, kind="user")).members
    assert snapshot.load(data).head.directory.user("ada").admin

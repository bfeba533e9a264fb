"""The known ways round NATS's permissions, each tried as a user and as a node.

Each also runs against a server that has one account and the rights that a naive design would
grant. It has to work there, or its failure on ours would show nothing.
"""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import nats.errors
import pytest
from nats.aio.client import Client

from tests.support.cluster import Cluster
from tests.support.servers import bare, own_server
from volery.messages import subjects
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery_services.bus.accounts import CachedLogin, LoginCache
from volery_services.bus.config import ServerFiles
from volery_services.bus.passwords import hashed

PASSWORD = "the-same-for-all"
NODE, OTHER_NODE = subjects.login_of_node("n1"), subjects.login_of_node("n1.example.org")
OWN = {"alice": "volery.api.alice", NODE: "volery.node.n1"}
OTHERS = ["volery.api.bob.cancel", "volery.node.n1_2Eexample_2Eorg.report", "volery.internal.x"]
ORDERS = "volery.agent.n1_2Eexample_2Eorg.>"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The services' credential on our server, and on the naive one; and the agents' on ours."""
    with Cluster(tmp_path_factory.mktemp("forgery")) as cluster:
        entry = CachedLogin(changed_at=1, password_hash=hashed(PASSWORD))
        logins = dict.fromkeys(("alice", "bob", NODE, OTHER_NODE), entry)
        LoginCache(logins=logins).write(ServerFiles(cluster.home, 1).login_cache)
        cluster.start_bus()
        ours = Credential.read(cluster.home / SERVICE_CREDENTIAL)
        users = [{"user": name, "password": PASSWORD} for name in (*logins, ours.user)]
        config = f'jetstream {{ store_dir: "{cluster.folder}" }}\n'
        config += f"authorization {{ users: {json.dumps(users)} }}"
        with own_server(cluster.folder, port := cluster.port + 1, config):
            naive = Credential(url=f"nats://127.0.0.1:{port}", user=ours.user, password=PASSWORD)
            shared = Credential.read(cluster.home / AGENT_CREDENTIAL)
            yield {"ours": ours, "naive": naive, "shared": shared}


def login(service, name):
    return Credential(url=service.url, user=name, password=PASSWORD)


@dataclass
class Scene:
    """A service that echoes, a stream `KEPT` with one message, and somebody who means harm."""

    service: Client
    intruder: Client
    own: str
    errors: asyncio.Queue

    async def settle(self):
        """All that the intruder has sent has been answered, and the answers are delivered."""
        for _ in range(2):
            await self.intruder.request(f"{self.own}.echo", b"", 60)
            await self.service.flush(60)

    async def kept(self):
        return (await self.service.jetstream().stream_info("KEPT")).state.messages

    async def gets_through(self, send, subject, listener=None):
        """Whether anything arrives on `subject`. If not, the server has said that it refused."""
        heard = await (listener or self.service).subscribe(subject)
        await self.settle()
        await send
        await self.settle()
        if self.errors.empty():
            return bool(await heard.next_msg(60))
        assert "permissions violation" in str(self.errors.get_nowait())
        return bool(heard.pending_msgs)

    def ask_jetstream(self, call, request, reply=""):
        return self.intruder.publish(f"$JS.API.{call}", json.dumps(request).encode(), reply)


@contextlib.asynccontextmanager
async def scene_on(credential, who):
    errors = asyncio.Queue()
    async with await bare(credential) as service, await bare(login(credential, who), errors) as me:
        await service.subscribe(f"{OWN[who]}.echo", cb=_echo(service))
        jetstream = service.jetstream(timeout=60)
        await jetstream.add_stream(name="KEPT", subjects=["kept.>"], allow_direct=True)
        await jetstream.publish("kept.a", b"precious")
        await jetstream.add_consumer("KEPT", durable_name="reader")
        try:
            yield Scene(service, me, OWN[who], errors)
        finally:
            for stream in await jetstream.streams_info():
                await jetstream.delete_stream(stream.config.name)


def _echo(service):
    async def answer(request):
        await service.publish(request.reply, request.data)

    return answer


async def aim_an_answer_at_a_purge(scene):
    await scene.intruder.publish(f"{scene.own}.echo", b"{}", "$JS.API.STREAM.PURGE.KEPT")
    await scene.settle()
    return await scene.kept() == 0


async def aim_an_answer_into_a_stream(scene):
    await scene.intruder.publish(f"{scene.own}.echo", b"forged", "kept.b")
    await scene.settle()
    await scene.service.jetstream().publish("kept.c", b"behind it")
    return await scene.kept() == 3


async def aim_answers_at_the_subjects_of_others(scene):
    heard = [await scene.service.subscribe(subject) for subject in OTHERS]
    await scene.settle()
    for subject in OTHERS:
        await scene.intruder.publish(f"{scene.own}.echo", b"forged", subject)
    await scene.settle()
    return any(each.pending_msgs for each in heard)


async def speak_as_others(scene):
    said = (*OTHERS, "volery.agent.n1.wanted", "volery.event.job.1.failed")
    return any([await scene.gets_through(scene.intruder.publish(to, b"x"), to) for to in said])


async def aim_a_streams_acknowledgement(scene):
    return await scene.gets_through(scene.intruder.publish("kept.a", b"x", "target"), "target")


async def aim_stream_info(scene):
    return await scene.gets_through(scene.ask_jetstream("STREAM.INFO.KEPT", {}, "target"), "target")


async def aim_a_direct_get(scene):
    call = scene.ask_jetstream("DIRECT.GET.KEPT", {"seq": 1}, "target")
    return await scene.gets_through(call, "target")


async def push_from_a_consumer(scene):
    request = {"stream_name": "KEPT", "config": {"deliver_subject": "target"}}
    call = scene.ask_jetstream("CONSUMER.CREATE.KEPT", request, "nowhere")
    return await scene.gets_through(call, "target")


async def pull_from_a_consumer(scene):
    call = scene.ask_jetstream("CONSUMER.MSG.NEXT.KEPT.reader", {"batch": 1}, "target")
    return await scene.gets_through(call, "target")


async def republish_from_a_stream(scene):
    async def create_and_feed():
        republish = {"src": "mine.>", "dest": "target.>"}
        request = {"name": "MINE", "subjects": ["mine.>"], "republish": republish}
        made = await scene.service.subscribe("made")
        await scene.settle()
        await scene.ask_jetstream("STREAM.CREATE.MINE", request, "made")
        await scene.settle()
        if scene.errors.empty():
            await made.next_msg(60)
            await scene.intruder.publish("mine.x", b"forged")

    return await scene.gets_through(create_and_feed(), "target.x")


async def overhear(scene):
    async def hears(pattern, subject):
        return await scene.gets_through(scene.service.publish(subject), pattern, scene.intruder)

    return any(
        [
            await hears("_INBOX.>", "_INBOX.a"),
            await hears("_INBOX_bob.>", "_INBOX_bob.a"),
            await hears(f"_INBOX_{OTHER_NODE}.>", f"_INBOX_{OTHER_NODE}.a"),
            await hears(ORDERS, ORDERS.replace(">", "wanted")),
            await hears("volery.agent.*.*", ORDERS.replace(">", "wanted")),
            await hears("volery.api.bob.>", "volery.api.bob.submit"),
            await hears("*.*", "kept.z"),
        ]
    )


@pytest.mark.parametrize("who", OWN)
@pytest.mark.parametrize(
    "attempt",
    [
        aim_an_answer_at_a_purge,
        aim_an_answer_into_a_stream,
        aim_answers_at_the_subjects_of_others,
        speak_as_others,
        aim_a_streams_acknowledgement,
        aim_stream_info,
        aim_a_direct_get,
        push_from_a_consumer,
        pull_from_a_consumer,
        republish_from_a_stream,
        overhear,
    ],
)
async def test_what_works_on_a_naive_server_is_refused_on_ours(servers, attempt, who):
    outcomes = {}
    for name in ("ours", "naive"):
        async with scene_on(servers[name], who) as scene:
            outcomes[name] = await attempt(scene)

    assert outcomes == {"ours": False, "naive": True}


@pytest.mark.parametrize("who", OWN)
@pytest.mark.parametrize(("victim", "pattern"), [(OTHER_NODE, ORDERS), ("bob", subjects.EVENTS)])
async def test_an_answer_does_not_pass_for_an_order_or_an_event(servers, who, victim, pattern):
    """The server delivers it, as the bare client shows. Only the mark tells them apart."""
    credential, subject = login(servers["ours"], victim), pattern.replace(">", "wanted")
    taken = asyncio.Queue()
    async with (
        scene_on(servers["ours"], who) as scene,
        await bare(credential) as unwary,
        await Bus.connect(credential) as wary,
        await Bus.connect(servers["ours"]) as scheduler,
        wary.subscribed(pattern, taken.put),
    ):
        delivered = await unwary.subscribe(pattern)
        for connection in (unwary, wary.connection) * 2:
            await connection.flush(60)
        await scene.intruder.publish(f"{scene.own}.echo", b"forged", subject)
        assert (await delivered.next_msg(60)).data == b"forged"
        await scheduler.publish(subject, b"real")

        assert (await taken.get()).data == b"real"


async def test_a_node_hears_no_events(servers):
    async with scene_on(servers["ours"], NODE) as scene:
        send = scene.service.publish("volery.event.job.1.queued")

        assert not await scene.gets_through(send, subjects.EVENTS, scene.intruder)


@pytest.mark.parametrize("queue", ["", "workers"])
async def test_the_shared_credential_is_no_node_that_has_its_own(servers, queue):
    async with await bare(servers["ours"]) as service, await bare(servers["shared"]) as agent:
        said = await service.subscribe("volery.node.>")
        heard = await agent.subscribe("volery.agent.>", queue)
        for connection in (service, agent) * 2:
            await connection.flush(60)
        for node in ("n1", "any"):
            await agent.publish(f"volery.node.{node}.report")
            await service.publish(f"volery.agent.{node}.wanted")

        assert (await said.next_msg(60)).subject == "volery.node.any.report"
        assert (await heard.next_msg(60)).subject == "volery.agent.any.wanted"


@pytest.mark.parametrize("who", OWN)
async def test_a_wildcard_for_a_reply_subject_does_no_harm(servers, who):
    async with scene_on(servers["ours"], who) as scene:
        await scene.intruder.publish(f"{scene.own}.echo", b"x", "anything.*")
        await scene.settle()

        assert (await scene.intruder.request(f"{scene.own}.echo", b"y", 60)).data == b"y"


async def test_a_hash_is_no_password(servers):
    leaked = Credential(url=servers["ours"].url, user="alice", password=hashed(PASSWORD))

    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await bare(leaked)

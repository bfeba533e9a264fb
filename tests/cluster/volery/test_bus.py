"""Volery as any NATS client sees it."""

import asyncio
import json
import stat
import subprocess
import sys

import nats
import pytest

from tests.support.paths import ROOT
from tests.support.rights import refused
from volery import AsyncClient
from volery.messages.store_queries import FindJob
from volery.transport.bus import Bus
from volery.transport.home import Credential

EXAMPLES = ROOT / "examples"


class Bare:
    def __init__(self, connection, user, errors):
        self.connection, self.user, self.errors = connection, user, errors

    async def ask(self, verb, payload):
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        answer = await self.connection.request(f"volery.api.{self.user}.{verb}", data, 60)
        return json.loads(answer.data)


@pytest.fixture
async def bare(shared):
    credential, errors = shared.credential, asyncio.Queue()
    connection = await nats.connect(
        credential.url,
        user=credential.user,
        password=credential.password,
        inbox_prefix=f"_INBOX_{credential.user}",
        error_cb=errors.put,
    )
    yield Bare(connection, credential.user, errors)
    await connection.close()


async def test_a_publish_with_no_reply_runs_and_its_events_hold_no_command(bare):
    events = await bare.connection.subscribe("volery.event.job.>")
    job = {"command": ["echo", "hush"], "env": {"A": "hush"}}
    await bare.connection.publish(f"volery.api.{bare.user}.submit", json.dumps(job).encode())

    seen = []
    while not seen or seen[-1]["state"] != "completed":
        message = await events.next_msg(60)
        assert b"hush" not in message.data
        event = json.loads(message.data)
        assert message.subject == f"volery.event.job.{event['id']}.{event['state']}"
        if event["id"] == seen[0]["id"] if seen else event["state"] == "queued":
            seen.append(event)
    states = [event["state"] for event in seen if event["state"] != "running"]
    assert states == ["queued", "scheduled", "completed"]


async def test_a_refused_publish_shows_as_an_event(bare):
    events = await bare.connection.subscribe("volery.event.refused.>")
    await bare.connection.publish(f"volery.api.{bare.user}.submit", b'{"cpus": -1}')

    event = json.loads((await events.next_msg(60)).data)
    assert (event["user"], event["error"]["code"]) == (bare.user, "invalid")
    assert event["error"]["message"].startswith("cpus: ")


async def test_a_resend_with_the_same_key_gives_the_same_id(bare):
    job = {"command": ["true"], "key": "once"}

    assert await bare.ask("submit", job) == await bare.ask("submit", job)


@pytest.mark.parametrize(
    ("verb", "payload", "code", "cause"),
    [
        ("submit", b'{"command": [', "invalid", "Invalid JSON: EOF"),
        ("submit", b"\xff\xfe", "invalid", "Invalid JSON"),
        ("submit", b"[" * 100_000, "invalid", "Invalid JSON"),
        ("submit", b"[]", "invalid", "object"),
        ("submit", b"", "invalid", "needs a program"),
        ("submit", {"command": ["true"], "colour": 1}, "invalid", "colour: unknown field"),
        ("submit", {"command": ["true"], "cpus": -1}, "invalid", "cpus: Input should be greater"),
        ("submit", {"command": ["true"], "memory": -1}, "invalid", "memory: must not be negative"),
        ("submit", {"command": ["x" * 300_000]}, "too_large", "over the limit of 262,144"),
        ("submit", {"command": ["x"], "array": "1000000-1199990:2,1000000"}, "invalid", "overlap"),
        ("submit", {"command": ["true"], "near": "mars"}, "not_found", "near: there is no host"),
        ("submit", {"command": ["true"], "after": [10**9]}, "not_found", "does not exist"),
        ("status", {"id": 10**9}, "not_found", "job 1000000000 does not exist"),
        ("status", {"id": "1"}, "invalid", "id:"),
        ("wait", {"id": 1, "wait_s": 1e9}, "invalid", "wait_s:"),
        ("logs", {"id": 10**9}, "not_found", "does not exist"),
        ("logs", b"nonsense", "invalid", "Invalid JSON"),
        ("drain", {"node": "nobody"}, "not_found", "no node named 'nobody'"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_is_refused_by_cause_and_the_service_carries_on(
    bare, verb, payload, code, cause
):
    error = (await bare.ask(verb, payload))["error"]

    assert error["code"] == code
    assert cause in error["message"]
    assert len((await bare.ask("nodes", {}))["nodes"]) == 2


@pytest.mark.parametrize(
    "subject",
    ["volery.api.other.submit", "volery.node.a.report", "volery.log", "$JS.API.STREAM.NAMES"],
)
async def test_a_user_may_publish_only_its_own_requests(bare, subject):
    await bare.connection.publish(subject, b"{}")

    assert "permissions violation" in str(await asyncio.wait_for(bare.errors.get(), 60))


async def test_nobody_gets_in_without_a_credential(shared):
    async def ignore(_):
        pass

    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await nats.connect(shared.credential.url, allow_reconnect=False, error_cb=ignore)


def test_files_with_passwords_are_their_owners_alone(shared):
    files = [*shared.home.glob("*.json"), *shared.home.glob("bus/*.conf")]

    assert len(files) >= 4
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_the_bare_client_example(shared):
    arguments = [EXAMPLES / "bare_client.py", shared.home / "client.json", "echo", "hello"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert ".completed\n" in done.stderr


async def test_the_clients_error_names_the_service_that_is_silent(cluster):
    cluster.start_bus()

    async with AsyncClient(cluster.home / "client.json", timeout_s=0.01) as client:
        with refused("unavailable", "^the scheduler service did not answer `status`$"):
            await client.status(1)
        with refused("unavailable", "^the store service did not answer `storage`$"):
            await client.storage()
    async with await Bus.connect(Credential.read(cluster.home / "service.json")) as bus:
        # The last token of this subject is a user's name, even if a verb is spelt the same.
        query = FindJob(user="logs", job=1)
        with refused("unavailable", "^no service answered"):
            await bus.exchange(query.subject, query, 1)

"""Whatever is sent to a verb, the answer is its documented reply or a documented refusal."""

import contextlib
import copy
import json
import random
import sys

import pytest
from jsonschema import Draft202012Validator

from tests.cluster.interactive.kit import printed, running
from tests.support.object_store import ObjectStore
from tests.support.paths import ROOT
from tests.support.waiting import eventually
from volery import AsyncClient, VoleryError
from volery.files.blobs import digest_of
from volery.messages import subjects
from volery.messages.verbs import VERBS
from volery.transport.bus import Bus
from volery.transport.home import CLIENT_CREDENTIAL
from volery.wire import error_in
from volery_services.bus.passwords import hashed

SCHEMA = json.loads((ROOT / "docs/bus.schema.json").read_text())
REFUSALS = {"invalid", "too_large", "denied", "not_found", "conflict", "expired"}
TINY_CPUS = 0.01
"""The node's CPUs. No odd value is this small, so no odd job ever runs."""
ODD = [
    *(None, True, 0, 1, -1, 2.5, 10**6, 2**63, 10**30, 1e308, float("nan"), float("-inf")),
    *("", " ", "1", "a", "1-3", "5s", "{}", "../..", "*.>", "\0", "é\n", "\ud800", "x" * 70_000),
    *([], [1], [1, 1], ["a"], [None], [[]], ["a", "\0"], {}, {"a": "b"}, {"a": 1}, {"": None}),
]
INTERACTIVE = {verb for verb in VERBS if verb.startswith("stream-")}
INTERACTIVE |= {"exec", "attach", "port-forward", "signal"}
"""These need a node on which jobs do run."""
DIRECT = {"route", "sign-put", "put-done", "sign-get"}
"""These need an object store."""
MIXTURES = 30
RESENDS = 3
CHUNK = b'[1,[["a","file",5000]]]\n' + b"a" * 5000
"""A blob of files that is too long to travel inside a request."""


def examples(cluster):
    """A sound request for each verb. Those that spoil another's come after it."""
    client, secret = cluster.client, hashed("a password")
    script = 'echo hello; echo result >"$VOLERY_RESULTS_DIR/result"; exit 1'
    (sent := cluster.folder / "sent").write_text("text" * 2000)
    job = {"id": client.wait(client.submit(script=script, send=sent, cpus=TINY_CPUS)).id}
    service = {"id": client.submit(["true"], service=True)}
    blob = {"kind": "sent", "name": client.spec(job["id"]).files}
    eventually(lambda: client.topology().hosts)
    return {
        **dict.fromkeys(("status", "describe", "spec", "why", "logs", "results", "tasks"), job),
        **{
            verb: {}
            for verb in ("jobs", "nodes", "usage", "storage", "whoami", "overview", "alerts")
        },
        **{verb: {} for verb in ("topology", "clusters", "heatmap")},
        "wait": job | {"wait_s": 0},
        "changes": {"wait_s": 0},
        "read": job | {"path": "result"},
        "read-each": job | {"file": "result"},
        "distance": {"a": "a", "b": "a"},
        "distances": {"host": "a"},
        "closest": {"k": 1},
        "link": {"password": cluster.credential.password},
        "open": blob,
        "get": blob | {"number": 0},
        "put": {"digest": digest_of(CHUNK)},
        "keep": {"chunks": [[digest_of(CHUNK), len(CHUNK)]]},
        "input": job | {"chunk": {"offset": 0, "data": "aGkK"}},
        "discard": job,
        "endpoints": service,
        "scale": service | {"replicas": 2},
        "update": service | {"priority": 1, "env": {"A": "b"}},
        "hold": service,
        "release": service,
        "plan": {"command": ["true"]},
        "submit": {"command": ["true"]},
        "enqueue": {"command": ["true"], "tags": {"a": "b"}, "inputs": {"a": "aGkK"}},
        "set-secret": {"secret": "TOKEN", "value": "text"},
        "remove-secret": {"secret": "TOKEN"},
        "add-schedule": {"schedule": "s", "cron": "@yearly", "job": {"command": ["true"]}},
        **{f"{verb}-schedule": {"schedule": "s"} for verb in ("pause", "resume", "remove")},
        **{verb: {} for verb in ("secrets", "schedules", "audit")},
        "graph": {"jobs": [{"name": "a", "script": "true"}, {"script": "true", "after": ["a"]}]},
        "retry": job,
        "cancel": service,
        **{verb: {"node": "a"} for verb in ("node", "drain", "resume")},
        "remove": {"node": "gone"},
        "members": {"kind": "user"},
        "add-team": {"team": "ml"},
        "set-team": {"team": "ml", "limits": {"cpus": 1}, "share": 2},
        "teams": {},
        "reserve": {"nodes": ["a"], "team": "ml"},
        "unreserve": {"nodes": ["a"]},
        "remove-team": {"team": "ml"},
        "add-user": {"user": "bob", "password_hash": secret, "limits": {"cpus": 1}},
        "set-user": {"user": "bob", "limits": {"memory": "1G", "priority": 1}},
        "revoke-user": {"user": "bob"},
        "add-node": {"node": "b", "password_hash": secret},
        "revoke-node": {"node": "b"},
        "set-defaults": {"limits": {"gpus": 1, "queued_jobs": 10**6}},
    }


def paths_in(value, path=()):
    """The path to each part of a request."""
    parts = enumerate(value) if isinstance(value, list) else ()
    for step, part in value.items() if isinstance(value, dict) else parts:
        yield (*path, step)
        yield from paths_in(part, (*path, step))


def mutated(request, path, value):
    holder = request = copy.deepcopy(request)
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = value
    return request


def trials(verb, example):
    """Each odd value in each place, and then several at once."""
    fields = list(VERBS[verb].request.model_fields)
    for path in dict.fromkeys([*paths_in(example), *((name,) for name in fields)]):
        yield from (mutated(example, path, value) for value in ODD)
    chance = random.Random(verb)
    for _ in range(MIXTURES if fields else 0):
        yield example | {name: chance.choice(ODD) for name in chance.choices(fields, k=3)}
    yield from ODD


def conforms(value, part, verb=None):
    schema = SCHEMA[part][verb] if verb else SCHEMA[part]
    return Draft202012Validator(schema | {"$defs": SCHEMA["$defs"]}).is_valid(value)


async def answer_to(bus, subject, payload):
    """A server can lose a request as it reloads, which it does for each new user."""
    for _ in range(RESENDS):
        with contextlib.suppress(VoleryError):
            return await bus.exchange(subject, payload, 4)
    return await bus.exchange(subject, payload, 60)


async def refusal_of(bus, user, verb, request):
    """None if it is granted. The answer is held to the schema either way."""
    payload = json.dumps(request).encode() + (b"\n" + CHUNK if verb == "put" else b"")
    answer = await answer_to(bus, subjects.api(user, verb), payload)
    if answer.startswith(b'{"error":'):
        assert verb == "enqueue" or conforms(json.loads(answer), "error")
        return error_in(answer)
    is_filtered = verb == "cancel" and not (request.get("id") or request.get("key"))
    kind = "cancel by a filter" if is_filtered else verb
    assert verb == "get" or conforms(json.loads(answer), "replies", kind), (verb, request)
    return None


async def try_all(cluster, examples):
    user = cluster.credential.user
    async with await Bus.connect(cluster.credential) as bus:
        for verb, example in examples.items():
            assert conforms(example, "requests", verb)
            assert await refusal_of(bus, user, verb, example) is None, verb
            for request in trials(verb, example):
                if refusal := await refusal_of(bus, user, verb, request):
                    assert refusal.code in REFUSALS, (verb, request, refusal)
                    assert 0 < len(refusal.message) < 2000, (verb, request)


@pytest.fixture
def busy(cluster):
    cluster.start_control_plane("scheduler", "detector", "store", "topology")
    cluster.start("dashboard", "serve", "dashboard", "--dashboard", f":{cluster.port + 2}")
    cluster.start_nodes("gone", cpus=TINY_CPUS)
    cluster.kill_node("gone")
    cluster.start_nodes("a", cpus=TINY_CPUS)
    eventually(lambda: cluster.node("gone").state == "failed")
    eventually(lambda: cluster.cli("alerts", "--json").stdout)
    return examples(cluster)


@pytest.mark.slow
async def test_every_verb_grants_its_example_and_survives_any_other_request(cluster, busy):
    assert {*busy, *INTERACTIVE, *DIRECT} == set(VERBS)

    await try_all(cluster, busy)

    # Whatever was granted can also be read back from the log.
    specs = {job.id: cluster.client.spec(job.id) for job in cluster.client.jobs()}
    cluster["scheduler"].kill()
    cluster["scheduler"].start()
    assert {job.id: cluster.client.spec(job.id) for job in cluster.client.jobs()} == specs


@pytest.mark.slow
async def test_so_does_every_verb_that_reaches_into_a_task(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", cpus=2)
    script = f"trap '' HUP; exec {sys.executable} -m http.server 0 -b 127.0.0.1"
    job = {"id": running(cluster.client, script)}
    port = int(printed(cluster.client, job["id"], r"port (\d+) "))
    size = {"rows": 10, "columns": 20}
    async with AsyncClient(cluster.home / CLIENT_CREDENTIAL, timeout_s=90) as client:
        forward = await client.port_forward(job["id"], port)
        stream = await client.exec(job["id"], ["yes"], pty=True)
        examples = {
            "stream-connect": {"stream": forward._stream.name},
            "stream-read": {"stream": stream.name},
            "stream-write": {"stream": stream.name, "data": "aGkK"},
            "stream-control": {"stream": stream.name, "size": size},
            "signal": job | {"signal": "CONT"},
            "port-forward": job | {"port": port},
            "exec": job | {"command": ["true"], "env": {"A": "b"}, "terminal": size},
            "attach": {"id": await client.submit(["cat"], pty=True), "terminal": size},
        }
        assert set(examples) == INTERACTIVE
        await (await client.attach(examples["attach"]["id"], away_s=3600)).close()

        await try_all(cluster, examples)


@pytest.mark.slow
async def test_so_does_every_verb_of_the_object_store(cluster):
    with ObjectStore(cluster.folder / "s3", "minio") as s3:
        cluster.configure(**s3.settings)
        cluster.start_control_plane("scheduler")
        cluster.start("store", env=s3.env)
        (sent := cluster.folder / "sent").write_text("text" * 2000)
        name = cluster.client.spec(cluster.client.submit(["true"], send=sent)).files
        examples = {
            "route": {"size": 5000},
            "sign-put": {"digest": digest_of(CHUNK), "size": len(CHUNK)},
            "put-done": {"digest": digest_of(CHUNK), "receipt": "1" * 16},
            "sign-get": {"kind": "sent", "name": name, "number": 0},
        }
        assert set(examples) == DIRECT

        await try_all(cluster, examples)

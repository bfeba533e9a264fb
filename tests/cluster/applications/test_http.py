"""The verbs over HTTP, with a real cluster behind them."""

import base64
import concurrent.futures
import shutil
import subprocess

import pytest
from jsonschema import Draft202012Validator

from tests.support.cluster import Cluster
from tests.support.dashboard import start_dashboard, url_of
from tests.support.manual import ROOT, blocks
from tests.support.waiting import eventually
from tests.support.web import web_client
from volery.messages.verbs import VERBS
from volery.transport.home import SERVICE_CREDENTIAL, Credential


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("http")) as cluster:
        cluster.start_control_plane_as_one()
        start_dashboard(cluster)
        cluster.start_nodes("a")
        cluster.client.storage()
        yield cluster


def post(site, verb, login=None, headers=None, **request):
    login = login or site.credential
    with web_client(f"{url_of(site)}api/v1/", auth=(login.user, login.password)) as web:
        return web.post(verb, json=request, headers=headers)


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_manuals_curl_commands_submit_a_job_and_read_its_output(site):
    [script] = [text for _, text in blocks((ROOT / "docs/bus.md").read_text()) if "curl" in text]
    script = script.replace("http://127.0.0.1:4780/", url_of(site))
    script = script.replace("~/.local/share/volery", str(site.home))

    printed = subprocess.check_output(["sh", "-ec", script], env=site.env | {"no_proxy": "*"})

    assert printed == b"hello\n"


def test_replies_are_as_the_openapi_document_says(site):
    with web_client(url_of(site)) as web:
        document = web.get("api/v1/openapi.json").json()

    def reply_to(verb, **request):
        reply = post(site, verb, **request)
        content = document["paths"][f"/{verb}"]["post"]["responses"][str(reply.status_code)][
            "content"
        ]
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        Draft202012Validator(schema).validate(reply.json())
        return reply.json()

    assert set(document["paths"]) == {f"/{verb}" for verb in VERBS}
    reply_to("enqueue", script="cp in out", inputs={"in": "aGkK"}, key="k")
    job = eventually(lambda: (it := reply_to("wait", key="k"))["ended_at"] and it["id"])
    assert base64.b64decode(reply_to("read", id=job, path="out")["data"]) == b"hi\n"
    assert reply_to("changes")["changes"][-1]["id"] == job
    assert reply_to("cancel", tags={"a": "b"})["ids"] == []


def test_a_caller_has_their_own_rights_until_they_are_revoked(site):
    bob, job = Credential.read(site.add_user("bob")), site.client.submit(["true"])
    assert post(site, "whoami", bob).json()["name"] == "bob"
    assert [post(site, verb, bob, id=job).status_code for verb in ("status", "spec")] == [200, 403]
    assert post(site, "audit", bob).status_code == 403

    assert site.cli("user", "revoke", "bob").returncode == 0

    assert post(site, "whoami", bob).status_code == 401


def test_each_refusal_has_its_status_and_the_form_of_the_bus(site):
    wrong = site.credential.model_copy(update={"password": "wrong"})
    services = Credential.read(site.home / SERVICE_CREDENTIAL)
    with web_client(url_of(site)) as web:
        anonymous = web.post("api/v1/jobs")

    replies = [
        anonymous,
        post(site, "jobs", wrong),
        post(site, "jobs", services),
        post(site, "jobs", headers={"host": "192.0.2.1:4780"}),
        post(site, "submit", typo=1),
        post(site, "status", id=10**9),
        post(site, "nothing"),
        post(site, "enqueue", script="x" * 300_000),
    ]

    assert [(it.status_code, it.json()["error"]["code"]) for it in replies] == [
        *[(401, "denied")] * 3,
        (403, "denied"),
        (400, "invalid"),
        *[(404, "not_found")] * 2,
        (413, "too_large"),
    ]
    assert post(site, "jobs", headers={"origin": "http://elsewhere.example"}).status_code == 403


def test_a_new_callers_first_requests_may_all_come_at_once(site):
    ann = Credential.read(site.add_user("ann"))

    with concurrent.futures.ThreadPoolExecutor(30) as threads:
        replies = list(threads.map(lambda _: post(site, "whoami", ann), range(30)))

    assert {reply.status_code for reply in replies} == {200}

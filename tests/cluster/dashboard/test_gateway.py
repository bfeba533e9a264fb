"""The gateway over HTTP, with a real bus behind it."""

import asyncio
import concurrent.futures
import contextlib
import json
import signal
import socket

import httpx
import pytest

from tests.support.cluster import Cluster
from tests.support.dashboard import link_for, start_dashboard, url_of
from tests.support.servers import until
from tests.support.waiting import eventually
from tests.support.web import web_client
from volery import Client, limits
from volery.limits import OPEN_HTTP_REQUESTS, OPEN_LOGINS
from volery.messages import subjects
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery_services.dashboard.web.server import CONNECTIONS

PUBLIC = "https://volery.example.org"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("site")) as cluster:
        cluster.start_control_plane("scheduler")
        start_dashboard(cluster, "--dashboard-url", PUBLIC)
        yield cluster


@pytest.fixture(scope="module")
def web(site):
    with web_client(url_of(site)) as client:
        yield client


def login_of(credential):
    return {"user": credential.user, "password": credential.password}


def log_in(web, credential):
    """Return the headers of a new session. It retries, since the bus learns of a user late."""
    admitted = eventually(
        lambda: web.post("login", json=login_of(credential)).json().get("session")
    )
    return {"volery-session": admitted}


def ask(web, session, verb, **request):
    """Send a verb, and repeat it while no service answers, as the page does."""

    def answered():
        response = web.post(f"api/{verb}", json=request, headers=session)
        return response.status_code != 503 and response

    return eventually(answered)


def test_the_page_is_public_and_may_load_nothing_from_elsewhere(web):
    page = web.get("")

    assert "<title>Volery</title>" in page.text
    policy = page.headers["content-security-policy"]
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert web.get("main.js").headers["content-type"].startswith("text/javascript")
    assert web.get("%2e%2e/gateway.py").status_code == 404


@pytest.mark.parametrize("session", [{}, {"volery-session": "made-up"}])
def test_nothing_of_the_cluster_shows_without_a_login(web, session):
    assert ask(web, session, "jobs").status_code == 401


def test_a_session_lasts_until_its_logout_and_sets_no_cookie(site, web):
    session = log_in(web, site.credential)
    assert ask(web, session, "whoami").json()["name"] == site.credential.user

    web.post("logout", headers=session)

    assert ask(web, session, "whoami").status_code == 401
    assert not web.cookies


def test_only_a_person_with_the_right_password_logs_in(site, web):
    machines = [
        Credential.read(site.home / file) for file in (SERVICE_CREDENTIAL, AGENT_CREDENTIAL)
    ]
    logins = [*map(login_of, machines), {"user": site.credential.user, "password": "wrong"}]

    assert [web.post("login", json=login).status_code for login in logins] == [401] * 3


def test_guesses_are_refused_when_they_come_too_fast(web):
    def guess(number):
        return web.post("login", json={"user": "lab", "password": str(number)}).status_code

    with concurrent.futures.ThreadPoolExecutor(3 * OPEN_LOGINS) as pool:
        eventually(lambda: set(pool.map(guess, range(3 * OPEN_LOGINS))) == {401, 429})


def test_a_link_logs_in_once(site, web):
    address, ticket = link_for(site).split("/#ticket=")

    first, second = (web.post("redeem", json={"ticket": ticket}) for _ in range(2))

    assert address == PUBLIC
    assert ask(web, {"volery-session": first.json()["session"]}, "whoami").json()["admin"]
    assert second.status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"sec-fetch-site": "same-origin"}, 200),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": PUBLIC}, 200),
        ({"origin": "http://head:4780", "host": "head:4780"}, 200),
        ({"host": "volery.example.org"}, 200),
        ({"host": "[::1]:4780"}, 200),
        ({"host": "volery-dashboard.batch.svc:4780"}, 200),
        ({"host": "rebound.example.com", "sec-fetch-site": "same-origin"}, 403),
        ({"host": "127.0.0.1.example.com"}, 403),
        ({"content-type": "text/plain"}, 400),
    ],
)
def test_requests_from_other_sites_are_refused_even_with_a_session(site, web, headers, status):
    assert ask(web, log_in(web, site.credential) | headers, "whoami").status_code == status


def test_no_other_site_is_let_through_a_preflight_or_to_the_metrics(web):
    asking = {"origin": "http://example.com", "access-control-request-method": "POST"}

    assert web.options("api/jobs", headers=asking).status_code == 403
    assert web.get("metrics", headers={"host": "rebound.example.com"}).status_code == 403


@pytest.mark.parametrize("verb", ["submit", "spec", "add-user", "link", "jobs.x", "%3E"])
def test_a_session_cannot_run_programs_or_manage_users(site, web, verb):
    assert ask(web, log_in(web, site.credential), verb, command=["true"]).status_code == 404


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "JSON"),
        (b"\xff", 400, "JSON"),
        (b'{"user": "a.b", "password": "p"}', 400, "user"),
        (b" " * limits.JOB_BYTES, 413, "bytes"),
    ],
    ids=["cut short", "not text", "no user's name", "too large"],
)
def test_a_bad_login_is_told_why(web, body, status, cause):
    response = web.post("login", content=body, headers={"content-type": "application/json"})

    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_a_user_has_only_their_own_rights_and_none_once_revoked(site, web):
    file = site.add_user("lab")
    session = log_in(web, Credential.read(file))
    other = site.client.submit(["true"], name="secret")
    with Client(file) as client:
        own = client.submit(["true"])

    assert ask(web, session, "cancel", id=own).json()["state"] == "cancelled"
    assert ask(web, session, "cancel", id=other).json()["error"]["code"] == "denied"
    assert ask(web, session, "drain", node="a").json()["error"]["code"] == "denied"
    assert "secret" not in json.dumps(ask(web, session, "jobs").json())

    # With its follower stopped, the bus goes on letting the user in.
    site["bus"].signal(signal.SIGSTOP)
    try:
        site.start("revoking", "user", "revoke", "lab")
        eventually(lambda: ask(web, session, "jobs").status_code == 401)
    finally:
        site["bus"].signal(signal.SIGCONT)
    assert ask(web, session, "overview").json()["error"]["message"] == "your session has ended"
    eventually(lambda: web.post("login", json=login_of(Credential.read(file))).status_code == 401)


@pytest.mark.slow
async def test_a_user_has_only_so_many_requests_open(site, web):
    session = log_in(web, site.credential)

    def unanswered(_):
        return web.post("api/logs", json={"id": 1}, headers=session).status_code

    # With no listener at all, a server may refuse a request at once.
    async with (
        await Bus.connect(Credential.read(site.home / SERVICE_CREDENTIAL)) as mute_store,
        mute_store.subscribed(subjects.api("*", "logs"), asyncio.Queue().put),
    ):
        with concurrent.futures.ThreadPoolExecutor(OPEN_HTTP_REQUESTS + 1) as pool:
            requests = range(OPEN_HTTP_REQUESTS + 1)
            await until(lambda: set(pool.map(unanswered, requests)) == {429, 503})


def test_idle_connections_keep_nobody_out(site, web):
    address = (web.base_url.host, web.base_url.port)
    with contextlib.ExitStack() as stack:
        oldest, *_ = (
            stack.enter_context(socket.create_connection(address, 60))
            for _ in range(CONNECTIONS + 1)
        )

        assert oldest.recv(1) == b""
        assert httpx.get(url_of(site), trust_env=False).status_code == 200

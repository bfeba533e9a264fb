"""One cluster under TLS, whose users and nodes come and go while its server runs on."""

import asyncio
import contextlib
import os
import stat
from asyncio import to_thread

import pytest

from tests.support import processes
from tests.support.cluster import Cluster
from tests.support.commands import complaint, volery
from tests.support.servers import bare, is_admitted, is_refused, refusal, shown_certificate, until
from tests.support.waiting import eventually
from volery import AsyncClient, Client, VoleryError
from volery.messages import subjects
from volery.transport.home import Credential

STORE_KEY = "5ec2e7" * 8
VERBOSE = {"VOLERY_LOG_LEVEL": "debug"}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (key := folder / "store.key").write_text(STORE_KEY)
    with Cluster(folder, alias=["head.test"], shared_agent=False, store_key=key) as cluster:
        cluster.configure(max_outage=0)  # The work of a lone node would wait for it.
        cluster.start("bus", env=VERBOSE).wait_for_log("bus is listening")
        cluster.start("control", "serve", "scheduler", "detector", "store", env=VERBOSE)
        [server] = cluster["bus"].process.children()
        cluster.client.whoami()
        yield cluster
        assert processes.is_alive(server.pid)


def admit(team, kind, name, *flags):
    volery(team.home, kind, "add", name, "--to", file := team.folder / f"{name}.json", *flags)
    return file


def start_worker(team, name):
    volery(home := team.home / name, "join", admit(team, "node", name))
    env = {"VOLERY_HOME": str(home), **VERBOSE}
    team.start_node(name, "--label", f"name={name}", env=env).wait_for_log("joined")


async def test_a_revoked_user_is_cut_off_and_nobody_else_is_disturbed(team):
    ann, bob = [await to_thread(admit, team, "user", name) for name in ("ann", "bob")]
    async with (
        await bare(Credential.read(ann)) as revoked,
        await bare(Credential.read(bob)) as bystander,
        AsyncClient(ann, timeout_s=600) as client,
    ):
        assert (await client.whoami()).name == "ann"

        await to_thread(volery, team.home, "user", "revoke", "ann")

        await until(lambda: revoked.is_closed)
        assert await to_thread(eventually, lambda: is_refused(Credential.read(ann)))
        with pytest.raises(VoleryError, match="refused the credential of user 'ann'"):
            await client.whoami()
        assert b'"bob"' in (await bystander.request("volery.api.bob.whoami", b"", 60)).data


@pytest.mark.parametrize(
    ("kind", "again"), [("user", ("set", "--new-password")), ("node", ("add", "--replace"))]
)
async def test_a_new_password_ends_the_old_one(team, kind, again):
    file = await to_thread(admit, team, kind, name := f"careless-{kind}")
    async with await bare(old := Credential.read(file)) as thief:
        await to_thread(volery, team.home, kind, *again, name, "--to", file)

        await until(lambda: thief.is_closed and is_refused(old))
    await until(lambda: is_admitted(Credential.read(file)))


@pytest.mark.slow
def test_a_node_joins_with_its_file_and_gets_no_work_once_revoked(team):
    start_worker(team, "n1.example.org")
    job = team.client.submit(["sleep", "600"], require={"name": "n1.example.org"})
    assert team.running_on(job) == "n1.example.org"

    volery(team.home, "node", "revoke", "n1.example.org")

    eventually(lambda: team.client.status(job).state == "queued")
    eventually(lambda: is_refused(Credential.read(team.folder / "n1.example.org.json")))
    team.client.cancel(job)
    team.kill_node("n1.example.org")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("bus.json", lambda text: text.replace('"listen": null', '"listen": "127.0.0.2"')),
        ("service.json", lambda text: text[:-9]),
        ("tls/server.pem", lambda text: text[:99]),
    ],
)
def test_damage_to_the_home_delays_no_revocation(team, file, damage):
    name = "during-" + file.rpartition(".")[0].replace("/", "-")
    credential = Credential.read(admit(team, "user", name))
    sound, warnings = (path := team.home / file).read_text(), len(team["bus"].events())
    path.write_text(damage(sound))
    try:
        eventually(lambda: any("cannot update" in e for e in team["bus"].events()[warnings:]))

        volery(team.home, "user", "revoke", name)

        eventually(lambda: is_refused(credential))
    finally:
        path.write_text(sound)


def test_passwords_and_the_certificate_are_renewed_under_running_services(team):
    old = [Credential.read(team.home / name) for name in ("client.json", "service.json")]
    serial = eventually(lambda: shown_certificate(old[0]))

    volery(team.home, "init", *(f"--renew={each}" for each in ("admin", "services", "certificate")))

    eventually(lambda: all(map(is_refused, old)))
    eventually(lambda: shown_certificate(old[0]) not in (serial, None))
    assert team.client.whoami().admin
    assert is_admitted(Credential.read(admit(team, "user", "afterwards")))


def test_a_credential_is_handed_over_privately_and_replaces_no_other_file(team, tmp_path):
    with (printed := tmp_path / "printed.json").open("w") as output:
        team.start("add", "user", "add", "cy", prefix=("sh", "-c", f'"$@" >{output.name}', "sh"))
        assert team["add"].process.wait(120) == 0
    volery(team.home, "node", "add", "n2", "rack/3", "--to", tmp_path)

    made = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert made == dict.fromkeys(("printed.json", "n2.json", "rack%2F3.json"), 0o600)
    assert "is not di's" in complaint(team.home, "user", "add", "di", "--to", printed)
    assert "need a folder" in complaint(team.home, "node", "add", "n4", "n5")
    assert "already" in complaint(team.home, "node", "add", "n2", "--to", tmp_path)
    assert "is for `volery join`" in complaint(tmp_path / "x", "connect", tmp_path / "n2.json")
    assert "is not a node's" in complaint(tmp_path / "x", "join", printed)
    volery(tmp_path / "x", "connect", printed)
    assert "admin" in complaint(tmp_path / "x", "user", "add", "di")


def test_joining_as_another_node_keeps_the_credential_that_was_there(team, tmp_path):
    first, second = (admit(team, "node", name) for name in ("first", "second"))

    for file in (first, second, second):
        volery(tmp_path, "join", file)

    assert (tmp_path / "agent.old").read_text() == first.read_text()
    assert (tmp_path / "agent.json").read_text() == second.read_text()


def test_a_user_is_not_taken_to_be_unlimited_while_a_default_holds_them(team):
    assert "give a high one" in complaint(team.home, "user", "set", "bob", "--limit", "cpus=none")


async def test_no_stream_takes_in_what_a_client_may_say(team):
    async with await bare(Credential.read(team.home / "service.json")) as service:
        streams = await service.jetstream(timeout=60).streams_info()

    stored = [subject.split(".") for each in streams for subject in each.config.subjects]
    assert ["volery", "log"] in stored
    assert not [words for words in stored if {*words[:2]} & {"api", "node", "*", ">"}]


async def test_secrets_are_in_no_log_event_process_list_or_error(team):
    token, events = "a-token-of-the-users", asyncio.Queue()
    file = await to_thread(admit, team, "user", "eve")
    async with await bare(Credential.read(file)) as listener:
        await listener.subscribe(subjects.EVENTS, cb=events.put)
        shown = await to_thread(_use_and_misuse, team, file, token)
        while not (event := await events.get()).subject.endswith(".failed"):
            shown.append(event.data.decode())
        shown.append(event.data.decode())
    text = "\n".join(shown + [each.log.read_text() for each in team.services.values()])

    passwords = [Credential.read(path).password for path in _credentials(team)]
    keys = [path.read_text().splitlines()[-3] for path in team.home.glob("tls/*.pem")]
    assert [each for each in (token, STORE_KEY, "$2a$", *passwords, *keys) if each in text] == []
    for expected in ("--config", "VOLERY_JOB_ID", "authentication error", "refused the"):
        assert expected in text


def _credentials(team):
    return [*team.folder.glob("*.json"), team.home / "client.json", team.home / "service.json"]


def _use_and_misuse(team, file, token):
    """Returns what others could see meanwhile, and a job's environment without the token."""
    start_worker(team, "n9")
    script = 'test -n "$TOKEN" && env -u TOKEN; until test -e "$0"; do sleep 0.1; done; exit 1'
    with Client(file, timeout_s=90) as client:
        job = client.submit(
            ["sh", "-c", script, str(go := team.folder / "go")], env={"TOKEN": token}
        )
        shown = [eventually(lambda: team.output(job)).decode()]
        for process in processes.descendants_mentioning(str(team.folder)):
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/cmdline") as words:
                shown.append(words.read().replace("\0", " "))
        go.touch()
        shown.append(client.wait(job).model_dump_json())
        with pytest.raises(VoleryError) as raised:
            client.submit(["true"], env={"TOKEN": token + "\0"})
    own = Credential.read(file)
    with_password = f"tls://eve:{own.password}@127.0.0.1:{team.port}"
    return [
        *shown,
        repr(raised.value),
        repr(own),
        eventually(lambda: refusal(own.model_copy(update={"password": own.password + "x"}))),
        complaint(team.home, "whoami", VOLERY_URL=with_password),
        complaint(team.folder / "x", "connect", "--url", with_password, file),
        os.fsdecode(team.cli("user", "list", "--json").stdout),
    ]

"""An old nats-server serves one person on loopback, and all else is refused with the remedy."""

import asyncio
import contextlib
import os

import pytest

from tests.support.certificates import supply
from tests.support.cluster import CONTROL_PLANE, Cluster
from tests.support.commands import volery
from tests.support.programs import write_stand_in
from tests.support.servers import is_admitted, is_refused, own_server, refusal
from tests.support.waiting import eventually
from volery import VoleryError
from volery.runtime import leadership
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery_services.bus.program import VARIABLE, find_program

REMEDY = "run `volery install-server`"


@pytest.fixture
def personal(cluster, old_server):
    """One person's cluster on a real 2.9, not yet started."""
    cluster.env[VARIABLE] = old_server
    return cluster


def refused(done):
    """Return the complaint of a command that was refused for an old server."""
    complaint = done.stderr.decode()
    assert (done.returncode, REMEDY in complaint) == (1, True), complaint
    return complaint


def someone_elses(cluster, program, config=""):
    """A server that includes Volery's accounts, as the manual has an existing one do."""
    volery(cluster.home, "follower", "--accounts", cluster.folder / "volery.conf", "--once")
    config += f"""
        jetstream {{ store_dir: "{cluster.folder}/store" }}
        accounts {{
          include volery.conf
        }}"""
    return own_server(cluster.folder, cluster.port, config, program)


def test_run_works_with_no_cluster_and_no_complaint(personal, tmp_path):
    done = personal.cli("run", "--", "echo", "hi", env={"VOLERY_HOME": str(tmp_path / "none")})

    assert (done.returncode, done.stdout) == (0, b"hi\n")
    assert b"nats-server" not in done.stderr


@pytest.mark.slow
def test_one_person_has_a_whole_cluster_and_cannot_share_it(personal, tmp_path):
    up = personal.start("up", "up", "--nodes", 2)
    up.wait_for_log("the cluster is up; try `volery run -- hostname`")
    client = personal.client

    job = client.submit(["sh", "-c", "echo $VOLERY_RANK"], nodes=2)

    assert client.wait(job).state == "completed"
    assert sorted(personal.output(job).split()) == [b"0", b"1"]
    assert sum(REMEDY in event for event in up.events()) == 1
    for kind in ("user", "node"):
        assert "only one person" in refused(personal.cli(kind, "add", "x", "--to", tmp_path / "x"))
        assert not (tmp_path / "x").exists()
        assert b'"x"' not in personal.cli(kind, "list", "--json").stdout


@pytest.mark.slow
def test_a_new_password_restarts_the_old_server_instead_of_reloading_it(personal):
    personal.start_control_plane("scheduler")
    job, before = personal.client.submit(["true"]), personal.credential

    volery(personal.home, "init", "--renew", "admin")

    eventually(lambda: personal["bus"].events().count("bus is listening") == 2)
    assert is_admitted(personal.credential)
    assert is_refused(before)
    eventually(lambda: personal.cli("status", job).returncode == 0)


@pytest.mark.slow
@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted, after a crash"])
def test_a_store_of_the_old_server_opens_under_the_new_and_never_goes_back(
    personal, old_server, tmp_path, is_encrypted
):
    if is_encrypted:
        (key := tmp_path / "key").write_text("ab" * 32)
        volery(personal.home, "init", "--store-key", key)
    personal.start_control_plane_as_one()
    personal.start_nodes("a")
    (data := tmp_path / "data").write_bytes(os.urandom(3 << 20))
    client, copy = personal.client, 'echo copied; cp data "$VOLERY_RESULTS_DIR"'
    ended = client.wait(client.submit(script=copy, send=data)).id
    assert personal.output(ended, follow=True) == b"copied\n"
    client.drain("a")
    queued = client.submit(script=copy, send=data)
    for name in ("a", "control"):
        personal[name].stop()
    personal["bus"].kill() if is_encrypted else personal["bus"].stop()

    personal.env[VARIABLE] = find_program()
    personal.start_control_plane_as_one()
    personal.start_nodes("a")
    client.resume("a")

    for job in (ended, queued):
        assert client.wait(job).state == "completed"
        assert personal.output(job, follow=True) == b"copied\n"
        client.fetch(job, tmp_path / str(job))
        assert (tmp_path / str(job) / "data").read_bytes() == data.read_bytes()
    personal["bus"].stop()
    assert "could damage it" in refused(personal.cli("serve", "bus", env={VARIABLE: old_server}))


@pytest.mark.slow
@pytest.mark.parametrize("plan", [{"servers": 3}, {"alias": ["head.test"]}], ids=str)
def test_each_command_that_meets_a_shared_plan_names_the_remedy(tmp_path, plan):
    with Cluster(tmp_path, **plan) as cluster:
        cluster.env[VARIABLE] = str(write_stand_in(tmp_path / "bin", "2.10.22"))

        assert f"unset ${VARIABLE} and {REMEDY}" in refused(cluster.cli("serve", "bus"))
        assert "only one person" in refused(cluster.cli("up", "--nodes", 0))
        assert not (cluster.home / "bus/server-1").exists()
        assert REMEDY.encode() in cluster.cli("doctor").stdout
        init = cluster.cli("init")
        assert (init.returncode, REMEDY.encode() in init.stderr) == (0, True)


@pytest.mark.slow
def test_someone_elses_old_server_serves_one_person_and_takes_no_second(cluster, old_server):
    with someone_elses(cluster, old_server):
        cluster.start("scheduler")

        assert cluster.client.submit(["true"]) == 1
        assert "only one person" in refused(cluster.cli("user", "add", "ann"))


@pytest.mark.slow
def test_someone_elses_old_server_is_refused_under_tls(cluster, old_server):
    volery(cluster.home, "init", *supply(supplied := cluster.folder / "supplied"))
    tls = f'tls {{ cert_file: "{supplied}/cert", key_file: "{supplied}/key" }}'

    with someone_elses(cluster, old_server, tls):
        assert "other machines" in refused(cluster.cli("serve", *CONTROL_PLANE))
        assert "other machines" in refused(cluster.cli("jobs"))
        assert REMEDY.encode() in cluster.cli("doctor").stdout


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('client_advertise: "head.test:4222"', "other machines"),
        ('cluster {{ name: theirs, listen: "127.0.0.1:{route}" }}', "several servers"),
    ],
)
def test_an_old_server_is_judged_by_its_greeting_too(cluster, old_server, config, cause):
    with own_server(
        cluster.folder, cluster.port, config.format(route=cluster.port + 1), old_server
    ):
        assert cause in refusal(cluster.credential)


def test_of_several_servers_only_a_current_one_is_used(cluster, old_server):
    async def version_at(*ports):
        urls = ",".join(f"nats://127.0.0.1:{port}" for port in ports)
        async with await Bus.connect(cluster.credential.at(urls)) as bus:
            return bus.server_version

    old, new, absent = range(cluster.port, cluster.port + 3)
    with own_server(cluster.folder, old, "", old_server), own_server(cluster.folder, new, ""):
        assert min(asyncio.run(version_at(old, new)) for _ in range(10)) >= (2, 10, 23)
        with pytest.raises(VoleryError, match="several servers"):
            asyncio.run(version_at(old, absent))


@pytest.mark.slow
def test_a_team_that_is_restored_onto_someone_elses_old_server_is_not_served(
    cluster, old_server, tmp_path
):
    cluster.start_control_plane("scheduler")
    cluster.add_user("ann")
    job = cluster.client.submit(["true"])
    assert cluster.cli("backup", tmp_path / "backup").returncode == 0
    for name in ("scheduler", "bus"):
        cluster[name].stop()

    with someone_elses(cluster, old_server):
        assert cluster.cli("restore", tmp_path / "backup").returncode == 0
        assert "has other users or nodes" in refused(cluster.cli("serve", "scheduler"))

    with someone_elses(cluster, find_program()):
        cluster.start("scheduler")
        assert cluster.client.status(job).state == "queued"


async def test_a_stream_can_be_read_while_another_client_creates_it(personal):
    """Without the guard in `Stream`, this crashes 2.9.10."""
    personal.start_bus()
    credential = Credential.read(personal.home / SERVICE_CREDENTIAL)
    async with await Bus.connect(credential) as bus, await Bus.connect(credential) as other:
        for role in map(str, range(30)):
            creating = asyncio.create_task(leadership.register_of(other, role).open())
            register = leadership.register_of(bus, role)
            while not creating.done() and bus.is_connected:
                with contextlib.suppress(VoleryError):
                    await register.last(leadership.subject_of(role))
            creating.cancel()
            assert await register.last(leadership.subject_of(role)) is None

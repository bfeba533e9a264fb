import json
import socket

import pytest

from tests.support.cluster import CONTROL_PLANE, Cluster
from tests.support.ports import claim_ports
from tests.support.waiting import eventually
from volery.transport.home import CLIENT_CREDENTIAL


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Nodes `a` and `b` run. Node `new` has a credential and no agent yet."""
    with Cluster(tmp_path_factory.mktemp("doctor")) as cluster:
        cluster.start_bus()
        page, claim = claim_ports()
        services = (*CONTROL_PLANE, "topology", "dashboard")
        cluster.start("control", "serve", *services, f"--dashboard=127.0.0.1:{page}")
        cluster.start_nodes("a", "b")
        cluster.add_node("new")
        eventually(lambda: len(cluster.client.topology().clusters()) == 1)
        eventually(lambda: "have a leader" in doctor(cluster)[1]["services"])
        with claim:
            yield cluster


def doctor(cluster, *flags, home=None, **env):
    """The exit code, and for each check its findings as `verdict: text`, with their fixes."""
    env |= {"VOLERY_HOME": str(home)} if home else {}
    done = cluster.cli("doctor", "--json", *flags, env=env)
    found = {}
    for each in json.loads(done.stdout):
        line = f"{each['verdict']}: {each['text']} [{each['fix']}]\n"
        found[each["check"]] = found.get(each["check"], "") + line
    return done.returncode, found


def test_a_sound_head_has_no_problem(team):
    eventually(lambda: team.client.topology().distance("a", "b").source == "measured")

    code, found = doctor(team, "--name=a")

    assert code == 0, found
    assert found["credentials"].count("ok: ") == 3
    assert found["bus"].startswith(f"ok: {team.credential.url} answers")
    assert found["clock"].startswith("ok: ")
    assert found["probes"].startswith("ok: no path is broken, and 1 measured")
    assert "scheduler" in found["services"]
    assert "nats-server 2." in found["server"]


def test_a_node_that_is_not_running_is_told_of_a_taken_probe_port(team):
    home = team.folder / "nodes" / "new"
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        code, found = doctor(team, f"--probe-port={port}", home=home, VOLERY_CGROUP="off")

    assert code == 1
    assert f"problem: cannot listen for probes on 127.0.0.1, UDP port {port}" in found["probes"]
    assert "logs in as volery-node-new" in found["credentials"]
    assert found["limits"].startswith("warning: the agent watches jobs' memory")
    assert found["clock"].startswith("ok: ")


def test_a_running_node_is_told_how_its_agent_fares(team, tmp_path):
    eventually(lambda: team.client.topology().distance("a", "b").source == "measured")
    (tmp_path / "agent.json").symlink_to(team.home / "agent.json")

    _, found = doctor(team, "--name=b", home=tmp_path, VOLERY_CGROUP="off")

    assert found["probes"] == "ok: no path is broken, and 1 measured [None]\n"
    assert found["limits"].startswith("warning" if team.node("b").limited_by == "watched" else "ok")


def test_a_refused_and_exposed_credential_is_named_without_its_password(team, tmp_path):
    path = tmp_path / CLIENT_CREDENTIAL
    team.credential.model_copy(update={"password": "not-the-one"}).write(path)
    path.chmod(0o644)

    done = team.cli("doctor", env={"VOLERY_HOME": str(tmp_path)})

    assert done.returncode == 1
    assert b"refused the credential" in done.stdout
    assert b"fix: ask an admin" in done.stdout
    assert f"fix: chmod 600 {path}".encode() in done.stdout
    assert b"not-the-one" not in done.stdout + done.stderr


@pytest.mark.slow
def test_each_server_is_judged_alone_and_as_it_runs(team):
    absent, claim = claim_ports()
    with claim:
        urls = f"{team.credential.url},nats://127.0.0.1:{absent}"
        code, found = doctor(team, VOLERY_URL=urls, VOLERY_NATS_SERVER="/absent")

    assert code == 1
    assert f"ok: {team.credential.url} answers" in found["bus"]
    assert f"problem: nothing answers at nats://127.0.0.1:{absent} [" in found["bus"]
    assert "nats-server 2." in found["server"]


def test_a_failure_of_tls_is_not_blamed_on_the_credential(team):
    code, found = doctor(team, VOLERY_URL=f"tls://127.0.0.1:{team.port}")

    assert code == 1
    assert "offers no TLS" in found["bus"]
    assert "credentials" not in found


@pytest.mark.slow
def test_an_absent_bus_is_said_once_and_the_machine_is_still_checked(cluster):
    (cluster.home / "volery.toml").write_text("hartbeat = 1")

    code, found = doctor(cluster)

    assert code == 1
    assert found["bus"].count(f"problem: nothing answers at {cluster.credential.url}") == 1
    assert "hartbeat: unknown field" in found["settings"]


@pytest.mark.slow
def test_absent_services_are_named(cluster):
    cluster.start_bus()

    code, found = doctor(cluster)

    assert code == 1
    for service in ("scheduler", "topology"):
        assert found["services"].count(f"problem: no {service} service answers") == 1
    assert "warning: no dashboard service answers" in found["services"]


def test_an_empty_home_is_told_how_to_begin_and_stays_empty(cluster, tmp_path):
    code, found = doctor(cluster, home=tmp_path / "nothing")

    assert code == 1
    assert "volery join FILE" in found["credentials"]
    assert "limits" in found
    assert not (tmp_path / "nothing").exists()

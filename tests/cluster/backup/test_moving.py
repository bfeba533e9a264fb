"""The manual's procedures for a new machine, three servers, an encrypted store and a lost one."""

import shutil
import subprocess

import pytest

from tests.cluster.backup.kit import (
    finished_job,
    lose_the_store,
    made_by,
    start_services,
    step_of,
    succeed,
    train,
    waiting_job,
)
from tests.support.cluster import CONTROL_PLANE, Cluster
from tests.support.files import complete, shell
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SECRET = "only-the-store-holds-this"


def to_a_new_machine(old, new):
    shutil.rmtree(new.home)
    new.home.mkdir()
    left_out = ["--exclude", "bus/server-?", "--exclude", "log-witness.json", "--exclude", "nodes"]
    archive = subprocess.check_output(["tar", "-C", old.home, "-c", *left_out, "."])
    subprocess.run(["tar", "-C", new.home, "-x"], input=archive, check=True)
    succeed(new, "init", "--port", new.port)


def to_three_servers(old, new):
    shutil.rmtree(new.home)
    left_out = shutil.ignore_patterns("bus", "bus.json", "log-witness.json", "nodes")
    shutil.copytree(old.home, new.home, ignore=left_out)
    succeed(
        new, "init", "--servers", 3, "--port", new.port, "--alias", "head.test", "--shared-agent"
    )


def to_an_encrypted_store(old, new):
    shutil.rmtree(new.home)
    shutil.copytree(old.home, new.home, ignore=shutil.ignore_patterns("nodes"))
    (new.home / "bus/server-1").rename(new.folder / "old-store")
    (key := new.folder / "store.key").write_text("ab" * 32)
    succeed(new, "init", "--store-key", key, "--port", new.port)


@pytest.mark.parametrize("move", [to_a_new_machine, to_three_servers, to_an_encrypted_store])
def test_a_move_loses_nothing(tmp_path, move):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    with_tls = {"alias": ["head.test"], "shared_agent": True}
    with Cluster(tmp_path / "old", **with_tls) as old, Cluster(tmp_path / "new") as new:
        old.start_control_plane()
        old.add_user("ann")
        old.start_nodes("a", cpus=4)
        finished, training = finished_job(old), train(old)
        script = f"echo {SECRET} | tee $VOLERY_RESULTS_DIR/a; until [ -e go ]; do sleep 0.1; done"
        under_way = shell(old.client, f"{script}; echo end", cwd=str(tmp_path))
        waiting = waiting_job(old, after=under_way)
        eventually(lambda: step_of(old, training) == 500 and old.output(under_way))
        made = made_by(old, finished)
        old.client.fetch(training, tmp_path / "before", checkpoint=True)

        for name in CONTROL_PLANE:
            old[name].stop()
        succeed(old, "backup", backup := tmp_path / "backup")
        old["bus"].stop()
        move(old, new)
        new.start_bus()
        assert succeed(new, "restore", backup).stdout == b""
        start_services(new)
        url = {"VOLERY_URL": new.credential.url}
        old["a"].kill()  # Its tasks stay, and the next agent takes them over.
        old.start_nodes("a", cpus=4, env=url)
        (tmp_path / "go").touch()

        assert made_by(new, finished) == made
        new.client.fetch(training, tmp_path / "after", checkpoint=True)
        before, after = (tmp_path / name / "state" for name in ("before", "after"))
        assert after.read_bytes() == before.read_bytes()
        assert new.output(complete(new.client, waiting)) == b"sent along\n%d\n" % under_way
        assert new.output(under_way) == f"{SECRET}\nend\n".encode()
        assert len(new.client.status(under_way).attempts) == 1
        eventually(lambda: new.cli("whoami", env=old.as_user("ann") | url).returncode == 0)
        blocks = (path.read_bytes() for path in new.home.glob("bus/server-?/**/*.blk"))
        is_readable = any(SECRET.encode() in block for block in blocks)
        assert is_readable == (move is not to_an_encrypted_store)


def start_scheduler_as_in_a_pod(cluster, home):
    (home := cluster.folder / home).mkdir()
    env = {"VOLERY_HOME": home, "VOLERY_CREDENTIALS": cluster.home, "VOLERY_REQUIRE_LOG": "1"}
    cluster.start("scheduler", env={name: str(value) for name, value in env.items()})
    cluster["scheduler"].wait_for_log("waiting for a log")
    assert "volery restore" in cluster["scheduler"].lines()[-1]


def test_a_scheduler_with_no_high_water_mark_takes_no_lost_store_for_a_new_cluster(cluster):
    cluster.start_control_plane("detector", "store")
    start_scheduler_as_in_a_pod(cluster, "first")
    succeed(cluster, "bootstrap")
    assert (job := cluster.client.submit(["true"])) == 1
    assert b"nothing changed" in succeed(cluster, "bootstrap").stderr
    succeed(cluster, "backup", "backup")

    lose_the_store(cluster)
    start_scheduler_as_in_a_pod(cluster, "second")
    succeed(cluster, "restore", "backup")

    assert [each.id for each in cluster.client.jobs()] == [job]


def test_bootstrap_lets_a_scheduler_go_on_whose_log_is_gone_permanently(cluster):
    cluster.start_control_plane()
    cluster.client.submit(["true"])
    lose_the_store(cluster)
    assert b"`volery bootstrap`" in cluster.cli("serve", "scheduler").stderr

    succeed(cluster, "bootstrap")
    start_services(cluster)

    assert cluster.client.jobs() == []

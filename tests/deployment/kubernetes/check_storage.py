"""Full and lost volumes, backups and restores."""

import contextlib
import json
import os

import pytest

from tests.deployment.kubernetes.release import CHART, SERVICES, Release, attempt, run, until
from tests.support.files import noise
from tests.support.object_store import ObjectStore


def test_a_backup_of_one_server_is_restored_onto_three(tmp_path):
    with Release(tmp_path, "restored") as release:
        release.deploy({})
        release.connect()
        release.add_user("alice")
        release.volery("run", "--", "echo", "kept", home="alice")
        kubectl, backup = "kubectl --namespace restored", tmp_path / "backup"
        run("sh", "-c", f"{kubectl} exec deployment/volery-store -- volery backup - >{backup}")

        release.helm("uninstall", "volery", "--wait", "--cascade=foreground")
        release.kubectl("delete", "pvc", "--all")
        release.deploy({"nats": {"replicas": 3}})
        release.kubectl("scale", "deployment/volery-scheduler", "--replicas=0")
        until(lambda: not release.pods("scheduler"))
        load = "volery restore --replace /dev/stdin"
        run("sh", "-c", f"{kubectl} exec -i deployment/volery-store -- {load} <{backup}")
        release.kubectl("scale", "deployment/volery-scheduler", "--replicas=1")
        release.kubectl("rollout", "status", "deployment/volery-scheduler")

        release.connect()
        assert release.query("status", "1")["user"] == "alice"
        assert release.volery("logs", "1") == "kept\n"
        assert until(lambda: attempt(release.volery, "run", "--", "hostname", home="alice"))


def back_up(release, name):
    """Run the CronJob now, and return whether it succeeded."""
    release.kubectl("create", "job", name, "--from=cronjob/volery-backup")
    status = until(lambda: set(release.get("job", name)["status"]) & {"succeeded", "failed"})
    release.kubectl("delete", "job", name)
    return status == {"succeeded"}


def test_files_go_to_an_existing_bucket_and_into_the_backup(tmp_path):
    (data := tmp_path / "data").write_bytes(noise(9_000_000))
    node = "10.88.0.1"  # The sandbox's own address, which its pods reach.
    with ObjectStore(tmp_path / "s3", host=node) as s3, Release(tmp_path, "bucket") as release:
        keys = (f"--from-literal={name}={text}" for name, text in s3.env.items())
        release.kubectl("create", "secret", "generic", "keys", *keys)
        store = {
            "url": s3.settings["file_store"],
            "endpoint": s3.endpoint,
            "existingSecret": "keys",
        }
        release.deploy(
            {"objectStore": store, "backup": {"enabled": True, "schedule": "0 0 29 2 *"}}
        )
        release.connect()

        script = '! env | grep AWS && mv data "$VOLERY_RESULTS_DIR"'
        job = release.volery("submit", "--send", data, "--", "sh", "-c", script).strip()
        release.volery("wait", job)
        release.volery("fetch", job, "--to", tmp_path / "back")

        assert (tmp_path / "back/data").read_bytes() == data.read_bytes()
        assert list(s3.objects().values()).count(4 << 20) == 4
        assert back_up(release, "with-files")
        [backup] = release.volume_of("volery-backups").glob("*/*.backup")
        assert backup.stat().st_size > 18_000_000


def test_a_lost_volume_is_no_new_cluster_and_a_scheduled_backup_restores_it(tmp_path):
    with Release(tmp_path, "lost") as release:
        release.deploy({"backup": {"enabled": True, "keep": 2, "schedule": "0 0 29 2 *"}})
        release.connect()
        folder = release.volume_of("volery-backups") / "lost.volery"
        assert back_up(release, "first")
        [first] = folder.glob("*.backup")
        (folder / "2020-01-01T000000Z.backup.x.partial").touch()
        (folder / "mine.backup").touch()
        release.volery("run", "--", "echo", "kept")
        assert back_up(release, "second")
        assert back_up(release, "third")
        *kept, mine = sorted(file.name for file in folder.glob("[!.]*"))
        assert (len(kept), mine, first.exists()) == (2, "mine.backup", False)

        # Both the upgrade and the rollback run the Job that began the log again.
        release.lose_the_bus_volume()
        change = {"services": {"defaults": {"pod": {"labels": {"a": "b"}}}}}
        release.helm("upgrade", "volery", CHART, *release.flags(change))
        release.await_bootstrap()
        release.helm("rollback", "volery", "1")
        release.await_bootstrap()
        release.await_refusal_of_the_empty_log()
        assert not back_up(release, "of-nothing")
        assert sorted(file.name for file in folder.glob("2*")) == kept

        newest = f"/backups/lost.volery/{kept[-1]}"
        release.kubectl("exec", "deployment/volery-backups", "--", "volery", "restore", newest)
        release.kubectl("delete", "pod", "--selector", SERVICES)
        release.kubectl("rollout", "status", "deployment")

        release.connect()
        assert release.volery("logs", "1") == "kept\n"
        assert until(lambda: attempt(release.volery, "run", "--", "hostname"))


@contextlib.contextmanager
def small_volume(folder):
    """A volume of the class `small`, whose file system can be filled."""
    folder.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=400M,mode=777", "tmpfs", folder)
    spec = {
        "capacity": {"storage": "100Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "small",
        "hostPath": {"path": str(folder)},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "small"}}
    run("kubectl", "create", "--filename=-", stdin=json.dumps(volume | {"spec": spec}))
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


def test_the_bus_waits_out_a_full_volume_and_knows_its_memory_limit(tmp_path):
    with small_volume(tmp_path / "volume") as volume, Release(tmp_path, "filled") as release:

        def server():
            statuses = release.pods("nats")["volery-nats-0"]["status"]["containerStatuses"]
            return next(each for each in statuses if each["name"] == "nats")

        def inside(*command):
            return release.kubectl("exec", "volery-nats-0", "--container=nats", "--", *command)

        release.deploy({"nats": {"storage": {"className": "small"}}})
        release.connect()
        release.volery("run", "--", "echo", "before")
        pid = (volume / "bus" / "server-1.conf.pid").read_text()
        variables = dict(
            each.split("=", 1) for each in inside("cat", f"/proc/{pid}/environ").split("\0")[:-1]
        )
        assert int(variables["GOMEMLIMIT"]) == pytest.approx(0.9 * (2 << 30), rel=0.001)

        free = os.statvfs(volume)
        run("fallocate", "--length", free.f_bavail * free.f_frsize - (1 << 20), volume / "filler")
        until(lambda: not server()["ready"])
        [nats, _] = release.pods("nats")["volery-nats-0"]["spec"]["containers"]
        inside(*nats["livenessProbe"]["exec"]["command"])
        (volume / "filler").unlink()

        until(lambda: attempt(release.connect))
        assert until(lambda: attempt(release.volery, "run", "--", "echo", "after")) == "after\n"
        assert release.volery("logs", "1") == "before\n"
        assert server()["restartCount"] == 0

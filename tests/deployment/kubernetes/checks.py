"""The chart on a real Kubernetes node. kubernetes.sh runs these inside the sandbox."""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.deployment.browser import nodes_on_the_page
from tests.deployment.kubernetes.release import CHART, Release, run, until
from tests.support.snooping import Scene
from volery_services.bus.program import find_program

HOST = socket.gethostname()
DATA = {
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
}
SERVICES = "app.kubernetes.io/component in (detector,store,topology,dashboard)"
EXISTING = {"existingSecrets": dict.fromkeys(["service", "agent", "admin", "tls"], "mine")}


class Jobs:
    """Jobs that run until they are let go, and note each start and end on a shared volume."""

    def __init__(self, release):
        self._release = release
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data"},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Gi"}},
            },
        }
        release.kubectl("create", "--filename=-", stdin=json.dumps(claim))
        self._folder = volume_of(release, "data")

    def submit(self, *flags):
        script = """
            echo start $VOLERY_NODE >>/data/$VOLERY_JOB_ID
            until [ -e /data/$VOLERY_JOB_ID.go ]; do sleep 0.5; done
            echo end $VOLERY_NODE >>/data/$VOLERY_JOB_ID
            echo done
        """
        return self._release.volery("submit", *flags, "--", "sh", "-c", script).strip()

    def notes(self, job):
        file = self._folder / job
        return file.read_text().splitlines() if file.exists() else []

    def node_of(self, job, start=1):
        return until(lambda: self.notes(job)[start - 1 :])[0].removeprefix("start ")

    def let_go(self, job):
        (self._folder / f"{job}.go").touch()

    def finish(self, job):
        self.let_go(job)
        self._release.volery("wait", job)
        assert self._release.volery("logs", job) == "done\n"
        return self.notes(job)


def volume_of(release, claim):
    volume = until(lambda: release.get("pvc", claim)["spec"].get("volumeName"))
    return Path(release.get("pv", volume)["spec"]["hostPath"]["path"])


def processes(pods):
    """What changes if a pod is replaced or one of its containers restarts."""
    return {
        name: [container["containerID"] for container in pod["status"]["containerStatuses"]]
        for name, pod in pods.items()
    }


def secrets(release):
    items = release.get("secrets", "--selector=app.kubernetes.io/name=volery")["items"]
    return {secret["metadata"]["name"]: secret["data"] for secret in items}


def add_user(release, name):
    release.volery("connect", "-", home=name, stdin=release.volery("user", "add", name))


def attempt(action, *arguments, **options):
    """What it returns, or None if its command failed."""
    with contextlib.suppress(AssertionError):
        return action(*arguments, **options)


def evict(release, pod):
    """As `kubectl drain` does."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{release.namespace}/pods/{pod}/eviction"
    return release.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))


def next_chart(folder):
    """The chart's next version, with the control plane's image under that version's tag."""
    images = run("ctr", "--namespace=k8s.io", "images", "list", "--quiet").split()
    [image] = [name for name in images if name.endswith("/volery:test")]
    tags = [image, image.replace(":test", ":9.9.9")]
    run("ctr", "--namespace=k8s.io", "images", "tag", "--force", *tags)
    run("helm", "package", CHART, "--version=9.9.9", "--app-version=9.9.9", "-d", folder)
    return folder / "volery-9.9.9.tgz"


def test_nothing_is_lost_with_pods_or_in_an_upgrade(tmp_path):
    with Release(tmp_path, "faults") as release:
        jobs = Jobs(release)
        release.deploy({"agent": {"replicas": 2, **DATA}})
        release.connect()
        assert release.volery("run", "--", "echo", "first") == "first\n"
        add_user(release, "alice")

        # Each fills a node, so the third waits. The long grace is for a slow machine's sake.
        steady, moved = jobs.submit("--grace=5m"), jobs.submit("--grace=20s")
        home, lost = jobs.node_of(steady), jobs.node_of(moved)
        queued = jobs.submit()

        release.kubectl("delete", "pod", lost, *release.pods("scheduler"), "--grace-period=1")
        jobs.let_go(queued)  # Either may be first on the new node.
        refuge = jobs.node_of(moved, start=2)
        assert jobs.finish(moved) == [f"start {lost}", f"start {refuge}", f"end {refuge}"]
        assert jobs.finish(queued) == [f"start {refuge}", f"end {refuge}"]

        # This one has the shortest grace there is.
        young = jobs.submit()
        assert jobs.node_of(young) == refuge
        before, kept = processes(release.pods()), secrets(release)
        upgrade = {"image": {"tag": ""}, "settings": {"keep_jobs_count": 2_000_000}}
        release.deploy(upgrade, next_chart(tmp_path))
        until(lambda: len(release.pods()) == len(before))
        after = processes(release.pods())
        assert {name for name in after if after[name] == before.get(name)} == {home, refuge}
        assert secrets(release) == kept

        release.connect()
        assert jobs.finish(steady) == [f"start {home}", f"end {home}"]
        assert jobs.finish(young) == [f"start {refuge}", f"end {refuge}"]
        assert release.volery("logs", "1") == "first\n"
        assert release.volery("run", "--", "echo", "last", home="alice") == "last\n"
        assert [job["state"] for job in release.query("jobs")] == ["completed"] * 6


def test_a_release_from_install_to_reinstall(tmp_path):
    with Release(tmp_path, "plain") as release:
        jobs = Jobs(release)
        limits = {"limits": {"cpu": "1500m", "memory": "700Mi"}}
        release.deploy({"agent": {"resources": limits, "sharedMemory": "96Mi", **DATA}})
        assert "http://localhost:4780" in release.connect()
        assert "Volery ran a job" in release.helm("test", "volery", "--logs")

        [node] = release.query("nodes")
        assert nodes_on_the_page(release.volery("dashboard")) == [node["name"]]
        assert ([node["name"]], node["host"]) == (list(release.pods("agent")), HOST)
        assert node["cpus"] == 1.5
        assert 500 << 20 < node["memory_bytes"] <= 700 << 20
        assert "96M" in release.volery("run", "--", "df", "-h", "/dev/shm")

        for component, files in {
            "agent": "agent.json",
            **dict.fromkeys(["scheduler", "detector", "store", "topology"], "service.json"),
            "dashboard": "service.json",
        }.items():
            listing = "ls /etc/volery && test ! -e /var/run/secrets"
            found = release.kubectl("exec", *release.pods(component), "--", "sh", "-c", listing)
            assert found.split() == [files]
        with pytest.raises(AssertionError, match="Permission denied"):
            release.volery("run", "--", "cat", "/etc/volery/agent.json")

        running = processes(release.pods())
        add_user(release, "alice")
        assert release.volery("run", "--", "echo", "hi", home="alice") == "hi\n"
        assert processes(release.pods()) == running
        assert all(
            container["restartCount"] == 0
            for pod in release.pods().values()
            for container in pod["status"]["containerStatuses"]
        )

        # A pod that is replaced lets its job finish, and takes no other.
        job, endless = jobs.submit("--grace=5m"), jobs.submit("--grace=5m", "--cpus=0.2")
        old = jobs.node_of(job)
        assert jobs.node_of(endless) == old
        release.deploy({"agent": {"settings": {"node_health_command": "test $$ -gt 0"}}})
        until(lambda: "deletionTimestamp" in release.pods("agent")[old]["metadata"])
        until(lambda: "draining" in {node["state"] for node in release.query("nodes")})
        assert release.volery("run", "--cpus=0.1", "--", "hostname").strip() != old
        assert jobs.finish(job) == [f"start {old}", f"end {old}"]
        release.volery("drain", old, "--deadline=1s")
        until(lambda: old not in release.pods("agent"))
        [new] = release.pods("agent")
        assert jobs.finish(endless) == [f"start {old}", f"start {new}", f"end {new}"]

        release.deploy({"services": {"scheduler": {"replicas": 2}}})
        first, second = release.pods("scheduler")
        until(lambda: attempt(evict, release, first))
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(release, second)
        assert release.volery("run", "--", "echo", "led") == "led\n"

        with pytest.raises(AssertionError, match=r"nats\.replicas: this release has 1"):
            release.helm("upgrade", "volery", CHART, *release.flags({"nats": {"replicas": 3}}))

        # Under a new name, the same authority certifies the bus, so old credentials still hold.
        release.helm("uninstall", "volery", "--wait", "--cascade=foreground")
        address = {"type": "NodePort", "nodePort": 30747, "hosts": ["10.88.0.1"]}
        policy = {"busFrom": [{"ipBlock": {"cidr": "10.88.0.0/24"}}]}
        release.deploy({"nats": {"service": address}, "networkPolicy": policy})
        release.connect()
        assert release.volery("logs", job) == "done\n"
        alice = (tmp_path / "alice" / "client.json").read_text()
        release.volery("connect", "--url=tls://10.88.0.1:30747", "-", home="alice", stdin=alice)


def test_three_servers_and_a_root_daemon_set_with_gpus(tmp_path):
    offer = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "2"}}})
    run("kubectl", "patch", "node", HOST, "--subresource=status", "--patch", offer)
    with Release(tmp_path, "three", pod_security="baseline") as release:
        jobs = Jobs(release)
        agent = {"kind": "DaemonSet", "gpus": {"count": 2}, **DATA}
        release.deploy({"nats": {"replicas": 3}, "agent": agent})
        release.connect()
        add_user(release, "alice")
        accounts = {release.volery("run", "--", "id", "-u", home=h) for h in ("admin", "alice")}
        assert len(accounts - {"0\n"}) == 2
        for forbidden in ("cat /etc/volery/agent.json", "touch /var/lib/volery/volery.toml"):
            with pytest.raises(AssertionError, match="Permission denied"):
                release.volery("run", "--", *forbidden.split())
        assert (
            release.volery("run", "--gpus=2", "--", "printenv", "CUDA_VISIBLE_DEVICES") == "0,1\n"
        )

        job = jobs.submit("--grace=5m", "--cpus=0.5")
        node = jobs.node_of(job)
        for server in release.pods("nats"):
            if server.endswith("-1"):
                release.kubectl("delete", "pvc", f"home-{server}", "--wait=false")
            release.kubectl("delete", "pod", server, "--grace-period=1")
            release.kubectl("wait", "--for=create", "pod", server, "--timeout=4m")
            release.kubectl("wait", "--for=condition=Ready", "pod", server, "--timeout=4m")
        release.connect()
        assert jobs.finish(job) == [f"start {node}", f"end {node}"]
        assert release.volery("run", "--", "echo", "hi", home="alice") == "hi\n"


@pytest.mark.parametrize("level", ["baseline", "restricted"])
def test_users_take_turns_on_an_agent_and_find_nothing_of_each_others(tmp_path, level):
    with Release(tmp_path, f"turns-{level}", pod_security=level) as release:
        Jobs(release)
        release.deploy({"agent": DATA})
        release.connect()
        add_user(release, "alice")
        scene = Scene("/data/gate")
        hers = release.volery("submit", "--cpus=0.5", "--", *scene.command, home="alice").strip()
        own = until(lambda: release.volery("logs", hers)).strip()

        snoop = release.volery(
            "submit", "--cpus=0.5", "--", "sh", "-c", scene.attempts(own)
        ).strip()

        assert "taking one user at a time" in release.volery("why", snoop)
        assert "one user at a time, now alice" in release.volery("nodes")
        (volume_of(release, "data") / "gate").touch()
        for job in (hers, snoop):
            release.volery("wait", job)
        assert release.volery("logs", hers).split()[1:] == scene.undisturbed
        assert release.volery("logs", snoop) == "done\n"
        release.volery("run", "--", "touch", "/data/hers", home="alice")
        with pytest.raises(AssertionError, match="Permission denied"):
            release.volery("run", "--", "cat", "/etc/volery/agent.json", home="alice")


def test_a_backup_of_one_server_is_restored_onto_three(tmp_path):
    with Release(tmp_path, "restored") as release:
        release.deploy({})
        release.connect()
        add_user(release, "alice")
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


def test_a_lost_volume_does_not_pass_for_a_new_cluster(tmp_path):
    with Release(tmp_path, "lost") as release:
        release.deploy({})
        release.connect()
        release.volery("run", "--", "echo", "kept")
        kubectl, backup = "kubectl --namespace lost", tmp_path / "backup"
        run("sh", "-c", f"{kubectl} exec deployment/volery-store -- volery backup - >{backup}")

        release.kubectl("delete", "pvc", "--all", "--wait=false")
        release.kubectl("delete", "pod", *release.pods("nats"), *release.pods("scheduler"))
        release.helm("upgrade", "volery", CHART, *release.flags())
        logs = ("logs", "deployment/volery-scheduler")
        until(lambda: "has lost its store" in (attempt(release.kubectl, *logs) or ""))
        assert release.get("jobs")["items"] == []

        run("sh", "-c", f"{kubectl} exec -i deployment/volery-store -- volery restore - <{backup}")
        services = [f"deployment/volery-{name}" for name in ("detector", "store", "topology")]
        release.kubectl("delete", "pod", "--selector", SERVICES)
        for service in (*services, "deployment/volery-scheduler"):
            release.kubectl("rollout", "status", service)

        release.connect()
        assert release.volery("logs", "1") == "kept\n"
        assert until(lambda: attempt(release.volery, "run", "--", "hostname"))


def test_a_wrong_tag_is_mended_and_secrets_are_replaced_under_running_pods(tmp_path):
    with Release(tmp_path, "renewed") as release:
        release.helm("install", "volery", CHART, *release.flags({"image": {"tag": "typo"}}))
        until(lambda: release.pods("agent"))
        release.kubectl("delete", "statefulset", "volery-nats")
        release.deploy({})
        release.connect()
        add_user(release, "alice")
        until(lambda: len(release.pods()) == 7)
        before, old = processes(release.pods()), secrets(release)

        renewed = [f"volery-{name}" for name in ("admin", "agent", "service", "tls")]
        release.kubectl("delete", "secrets", *renewed)
        release.deploy({})

        assert sorted(name for name, new in secrets(release).items() if new != old[name]) == renewed
        until(lambda: not attempt(release.volery, "nodes"))
        until(lambda: attempt(release.connect))
        assert until(lambda: attempt(release.volery, "run", "--", "hostname", home="alice"))
        assert processes(release.pods()) == before


def make_secret(release, host, subject):
    """The Secret `mine`, of files in the folder that is returned."""
    folder = release.folder / "made"
    folder.mkdir()
    cert, key, ca = (folder / name for name in ("tls.crt", "tls.key", "ca.crt"))
    names = ["-subj", "/CN=bus", "-addext", f"subjectAltName={subject},IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-nodes", *names, "-keyout", key, "-out", cert)
    shutil.copy(cert, ca)
    (folder / "store.key").write_text(run("openssl", "rand", "-hex", "32"))
    supplied = [f"--cert={cert}", f"--key={key}", f"--ca={ca}", f"--advertise={host}"]
    release.volery("init", *supplied, "--shared-agent", "--admin=bob", home="made")
    release.kubectl("create", "secret", "generic", "mine", f"--from-file={folder}")
    return folder


def test_existing_secrets_and_an_encrypted_store(tmp_path):
    with Release(tmp_path, "secrets") as release:
        server = "volery-nats-0.secrets.svc"
        make_secret(release, server, f"DNS:{server}")

        release.deploy({"existingSecrets": EXISTING["existingSecrets"] | {"storeKey": "mine"}})
        release.connect()

        assert secrets(release) == {}
        assert release.volery("run", "--", "echo", "a-needle") == "a-needle\n"
        assert release.query("status", "1")["user"] == "bob"
        files = list(volume_of(release, "home-volery-nats-0").rglob("*.blk"))
        assert files
        assert not any(b"a-needle" in file.read_bytes() for file in files)


def test_an_existing_server(tmp_path):
    with Release(tmp_path, "outside") as release, contextlib.ExitStack() as stack:
        made = make_secret(release, "10.88.0.1", "IP:10.88.0.1")
        (made / "nats.conf").write_text(f"""
            listen: 10.88.0.1:4747
            jetstream {{ store_dir: "{made}/store", max_file_store: 100G }}
            tls {{ cert_file: "{made}/tls.crt", key_file: "{made}/tls.key" }}
            accounts {{ include "volery.conf" }}
        """)

        def start(*command):
            env = release.env | {"VOLERY_HOME": str(made)}
            process = stack.enter_context(subprocess.Popen(command, env=env))
            stack.callback(process.terminate)
            return process

        follow = ["follower", f"--accounts={made}/volery.conf"]
        release.volery(*follow, "--once", home="made")
        server = start(find_program(), "--config", made / "nats.conf")
        start("volery", *follow, f"--reload=kill -HUP {server.pid}")

        release.deploy({"nats": {"existingUrl": "tls://10.88.0.1:4747"}, **EXISTING})
        release.connect()
        add_user(release, "alice")

        assert release.pods("nats") == {}
        assert release.volery("run", "--", "echo", "hi", home="alice") == "hi\n"


def test_the_api_server_accepts_every_combination(tmp_path):
    anyone = [{"ipBlock": {"cidr": "0.0.0.0/0"}}]
    pod = {
        "annotations": {"a": "b"},
        "nodeSelector": {"a": "b"},
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "high",
    }
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    buses = [
        {},
        {"nats": {"replicas": 3, "storage": {"className": "fast"}, "pod": pod}},
        EXISTING,
        {"nats": {"existingUrl": "tls://a:4222,tls://b:4222,tls://c:4222"}, **EXISTING},
    ]
    agents = [
        {},
        {"sharedCredential": False},
        {"kind": "DaemonSet", "maxUnavailable": "25%", "resources": None, "pod": pod, **DATA},
        {"runAsRoot": True, "scratch": {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}},
        {"gpus": {"count": 8}, "runtimeClassName": "nvidia", "env": [{"name": "A", "value": "1"}]},
    ]
    networks = [
        {"networkPolicy": {"enabled": False}, "imagePullSecrets": [{"name": "pull"}]},
        {
            "nats": {"service": {"type": "LoadBalancer", "hosts": ["bus.example", "fd00::1"]}},
            "dashboard": {"service": {"type": "NodePort", "annotations": {"a": "b"}}},
            "networkPolicy": dict.fromkeys(["busFrom", "dashboardFrom", "agentsFrom"], anyone),
        },
    ]
    with (
        Release(tmp_path, "restricted") as restricted,
        Release(tmp_path, "baseline", pod_security="baseline") as baseline,
    ):
        for bus, agent, network in itertools.product(buses, agents, networks):
            dry_run(
                baseline if "runAsRoot" in agent else restricted, bus, {"agent": agent}, network
            )
        with pytest.raises(AssertionError, match="would violate PodSecurity"):
            dry_run(restricted, {"agent": {"runAsRoot": True}})


def dry_run(release, *values):
    """Helm's own dry run shows the API server nothing."""
    longest_name = "n" * 53
    manifests = release.helm("template", longest_name, CHART, *release.flags(*values))
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    release.kubectl("create", *strictly, "--filename=-", stdin=manifests)

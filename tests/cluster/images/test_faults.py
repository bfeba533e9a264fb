"""Whole jobs in images, while registries, schedulers, agents and nodes come and go."""

import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support import images
from tests.support.confinement import small_disk
from tests.support.files import complete, shell, tree
from tests.support.images import WITH_IMAGES, Layout, Registry, entry, layer
from tests.support.waiting import eventually


@pytest.fixture
def registry(tmp_path):
    images.require_tools()
    with Registry(tmp_path / "registry") as registry:
        yield registry


@pytest.fixture
def publish(registry, tmp_path):
    layout = Layout(tmp_path / "layout")

    def publish(*layers, **defaults):
        layout.image("built", *layers, **defaults)
        return registry.push(layout, "built", "team/tool:stable")

    return publish


def version(number):
    return images.busybox(), layer(entry("version", b"%d\n" % number))


@pytest.mark.slow
def test_a_sweep_runs_ffmpeg_on_nodes_that_lack_it(cluster, publish, tmp_path):
    image = publish((images.FETCHED / "ffmpeg.tar.gz").read_bytes(), Entrypoint=["ffmpeg"])
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", env=WITH_IMAGES)
    source = ("-v", "error", "-f", "lavfi", "-i", "testsrc=size={size}", "-frames:v", 1)
    flags = ("--image", image, "--grid", "size=32x16,64x48,80x20,16x16")

    done = cluster.cli("run", *flags, "--", *source, "frame-{size}.ppm")

    assert done.returncode == 0, done.stderr.decode()
    frames = {it.stem: it.read_bytes().split()[:3] for it in tmp_path.glob("volery-*/**/*.ppm")}
    assert frames == {
        f"frame-{size}": [b"P6", *size.encode().split(b"x")]
        for size in ("32x16", "64x48", "80x20", "16x16")
    }
    assert set(cluster.client.status(1).hosts) == {"a", "b"}
    assert shutil.which("ffmpeg") or cluster.cli("run", "--", "ffmpeg").returncode == 127


def test_a_gang_loses_a_node_and_resumes_in_the_same_image_under_a_new_scheduler(
    cluster, publish, tmp_path
):
    script = """state=$VOLERY_CHECKPOINT_DIR/state
        if [ -e $state ]; then cat $state /version > rank-$VOLERY_RANK; exit; fi
        echo "step 7 of rank $VOLERY_RANK in $(cat /version)" > $state
        volery checkpoint; exec sleep 200"""
    cluster.start_control_plane()
    cluster.start_nodes("a", "b", "c", env=WITH_IMAGES)
    cluster.wait_for_committee("a", "b", "c")
    client = cluster.client
    job = shell(client, script, image=publish(*version(1)), nodes=2)
    eventually(lambda: cluster.cli("fetch", job, "--checkpoint").returncode == 0)
    lost = cluster.running_on(job)

    publish(*version(2))
    cluster["scheduler"].kill()
    cluster["scheduler"].start()
    cluster.kill_node(lost)
    client.fetch(complete(client, job), tmp_path / "got")

    assert sorted(tree(tmp_path / "got").values()) == [
        b"step 7 of rank %d in 1\n1\n" % rank for rank in range(2)
    ]
    assert [lost in it.nodes for it in client.status(job).attempts] == [True, False]
    again = complete(client, shell(client, "cat /version", image=client.spec(job).image))
    assert cluster.output(again) == b"2\n"


def test_an_outage_of_the_registry_is_waited_out_but_not_for_ever(cluster, registry, publish):
    image = publish(*version(1))
    registry.stop()
    cluster.start_control_plane_as_one()
    cluster.start_nodes("patient", env=WITH_IMAGES)
    cluster.start_nodes("hasty", env=WITH_IMAGES | {"VOLERY_REGISTRY_WAIT": "0.5s"})
    client = cluster.client
    waits = shell(client, "cat /version", image=image, node="patient")
    gave_up = client.wait(shell(client, "true", image=image, node="hasty", requeues=1))
    eventually(lambda: "pulling its image: trying again" in client.status(waits).reason)

    registry.start()

    assert cluster.output(complete(client, waits)) == b"1\n"
    assert (gave_up.state, len(gave_up.attempts)) == ("failed", 2)
    assert "connection refused" in gave_up.reason


def test_a_job_pauses_when_its_lease_lapses_and_outlasts_its_agent(cluster, registry, publish):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", env=WITH_IMAGES)
    client, image = cluster.client, publish(*version(1))
    script = "echo $$; until [ -e /go ]; do sleep 0.1; done; volery checkpoint"
    job = shell(client, script, image=image, grace="5s")
    program = psutil.Process(int(eventually(lambda: cluster.output(job))))
    pulled = registry.requests("GET /v2/team/tool/blobs/")

    cluster["control"].signal(signal.SIGSTOP)
    cluster["a"].kill()
    eventually(lambda: program.status() == psutil.STATUS_STOPPED)
    cluster["a"].start()
    cluster["control"].signal(signal.SIGCONT)
    eventually(lambda: program.status() != psutil.STATUS_STOPPED)
    client.exec(job, ["touch", "/go"]).communicate()

    assert len(client.status(complete(client, job)).attempts) == 1
    complete(client, shell(client, "true", image=image))
    assert registry.requests("GET /v2/team/tool/blobs/") == pulled


def test_a_cancel_ends_a_pull_that_hangs_and_removes_its_login(cluster):
    images.require_tools()
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", env=WITH_IMAGES)
    cluster.cli("secret", "set", "LOGIN", stdin=b"alice:open-sesame")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        image = f"127.0.0.1:{silent.getsockname()[1]}/tool"
        job = cluster.client.submit(image=image, image_secret="LOGIN")
        with silent.accept()[0]:
            [puller] = [it for it in cluster.node_processes("a") if it.name() == "skopeo"]
            assert "sesame" not in repr((puller.cmdline(), puller.environ()))
            login = Path(puller.environ()["HOME"], "auth.json")
            assert login.exists()

            cluster.client.cancel(job)

            assert cluster.client.wait(job).state == "cancelled"
            eventually(lambda: not (puller.is_running() or login.exists()))


def test_an_image_that_the_disk_cannot_hold_leaves_its_reserve_free(cluster, publish):
    too_large = publish(images.busybox(), layer(entry("zeros", bytes(40 << 20))))
    cluster.start_control_plane_as_one()
    with small_disk(cluster.home / "nodes", "48m"):
        cluster.start_nodes("a", env=WITH_IMAGES | {"VOLERY_MIN_FREE_DISK": "16M"})
        status = cluster.client.wait(shell(cluster.client, "true", image=too_large, requeues=0))

        assert "besides `min_free_disk`" in status.reason
        complete(cluster.client, shell(cluster.client, "true", image=publish(*version(1))))
        cluster["a"].stop()

"""A node whose disk is small for the files that its tasks are sent."""

import os
import shutil
import threading

import pytest

from tests.support.confinement import small_disk
from tests.support.files import complete, shell
from tests.support.waiting import eventually

MIB = 1 << 20
MIN_FREE = 25 * MIB


@pytest.fixture
def disk(cluster):
    """Node `a` has a disk of 60 MiB, which must never have under 25 MiB free."""
    cluster.configure(node_health_interval=0.5, min_free_disk="25M")
    cluster.start_control_plane_as_one()
    with small_disk(cluster.home / "nodes", "60m") as folder:
        cluster.start_nodes("a", cpus=8)
        yield folder


@pytest.fixture
def least_free(disk):
    seen, is_over = [shutil.disk_usage(disk).free], threading.Event()

    def watch():
        while not is_over.wait(0.005):
            seen[0] = min(seen[0], shutil.disk_usage(disk).free)

    (thread := threading.Thread(target=watch)).start()
    yield lambda: seen[0]
    is_over.set()
    thread.join()


def data(folder, megabytes):
    (path := folder / "data").write_bytes(os.urandom(int(megabytes * MIB)))
    return path


def until(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def test_tasks_wait_for_room_and_say_so_and_old_files_give_way(cluster, least_free, tmp_path):
    client, script = cluster.client, f"{until(tmp_path / 'go')}; test -s data"
    jobs = [shell(client, script, send=data(tmp_path, 6.5)) for _ in range(7)]
    jobs.append(shell(client, script, send=data(tmp_path, 10), array="1-12"))
    eventually(lambda: any("of room on the disk" in client.status(job).reason for job in jobs))
    (tmp_path / "go").touch()

    for job in jobs:
        assert {it.attempt for it in client.status(complete(client, job)).attempts} == {1}
    assert least_free() >= MIN_FREE


@pytest.mark.slow
def test_only_what_can_never_fit_fails_and_names_the_node(cluster, least_free, tmp_path):
    client = cluster.client
    too_large = shell(client, "true", send=data(tmp_path, 40), requeues=0)
    gang = shell(client, "true", send=data(tmp_path, 20), ranks=2, requeues=0)
    fits_once = shell(client, "test -s data", send=data(tmp_path, 25))

    for job in (too_large, gang):
        assert "node a could not run it: the task's files take" in client.wait(job).reason
    complete(client, fits_once)
    assert least_free() >= MIN_FREE


@pytest.mark.slow
def test_a_node_frees_its_cache_before_it_calls_itself_full(cluster, disk, tmp_path):
    complete(cluster.client, shell(cluster.client, "true", send=data(tmp_path, 15)))
    eventually(lambda: not list(disk.glob("*/keepers/*/scratch/data")))

    (disk / "another program's").write_bytes(bytes(25 * MIB))

    eventually(lambda: shutil.disk_usage(disk).free > MIN_FREE)
    complete(cluster.client, shell(cluster.client, "true"))


@pytest.mark.slow
def test_a_checkpoint_with_no_room_for_a_copy_is_stored_directly(cluster, least_free):
    script = """
    cd "$VOLERY_CHECKPOINT_DIR"
    [ -e state ] && exec wc -c state
    head -c 20M /dev/urandom > state; volery checkpoint; exit 1
    """
    job = complete(cluster.client, shell(cluster.client, script, retries=1))

    assert cluster.output(job) == b"%d state\n" % (20 * MIB)
    assert least_free() >= MIN_FREE

"""Checkpoints in the store and in a shared folder, on a real cluster."""

import os
import sys

import pytest

from tests.files.kit import complete, stored, tree
from tests.support.waiting import eventually

PRELUDE = """
import os, pathlib, sys, time
from volery import task
state = pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"], "state")
attempt, rank = int(os.environ["VOLERY_ATTEMPT"]), int(os.environ["VOLERY_RANK"])
here = pathlib.Path(sys.argv[1])
def commit(text):
    state.write_text(text.ljust(600_000))
    task.checkpoint()
def wait_for(name):
    while not (here / name).exists():
        time.sleep(0.02)
if attempt > 1:
    sys.exit(print(rank, state.read_text().strip() if state.exists() else "nothing"))
"""


@pytest.fixture(params=["store", "folder"])
def place(request, tmp_path):
    (folder := tmp_path / "checkpoints").mkdir()
    return {"checkpoint_dir": folder} if request.param == "folder" else {}


def submit(cluster, folder, first_attempt, **fields):
    """Later attempts print what they were given."""
    return cluster.client.submit([sys.executable, "-c", PRELUDE + first_attempt, folder], **fields)


def restored(cluster, job):
    return sorted(cluster.output(complete(cluster.client, job)).decode().splitlines())


def test_the_next_attempt_gets_the_last_commit_and_nothing_later(shared, tmp_path, place):
    script = "commit('1'); commit('2'); commit('3'); state.write_text('half'); sys.exit(1)"

    assert restored(shared, submit(shared, tmp_path, script, retries=1, **place)) == ["0 3"]
    eventually(lambda: not os.listdir(tmp_path / "checkpoints"))


@pytest.mark.parametrize(
    ("by", "expected"), [("all", ["0 0:1", "1 1:1"]), ("first", ["0 0:2", "1 0:2"])]
)
def test_a_checkpoint_counts_once_the_ranks_that_must_have_committed_it(
    shared, tmp_path, place, by, expected
):
    script = """
commit(f"{rank}:1")
if rank:
    (here / "committed").touch()
    wait_for("never")
commit("0:2")
wait_for("committed")
sys.exit(1)
"""
    job = submit(shared, tmp_path, script, ranks=2, retries=1, checkpoint_by=by, **place)

    assert restored(shared, job) == expected


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(shared, tmp_path, harm):
    script = "commit('1'); commit('2'); commit('3'); sys.exit(1)"
    job = submit(shared, tmp_path, script, checkpoint_dir=tmp_path)
    assert shared.client.wait(job).exit_code == 1
    _, newest = sorted(tmp_path.glob("volery-*/0/*"))

    if harm == "remove":
        newest.unlink()
    else:
        newest.write_bytes(newest.read_bytes()[:-1] + (b"x" if harm == "flip" else b""))
    shared.client.retry(job)

    assert restored(shared, job) == ["0 2"]


def test_a_node_that_has_not_mounted_the_share_costs_no_checkpoint(shared, tmp_path):
    (share := tmp_path / "share").mkdir()
    job = submit(shared, tmp_path, "commit('1'); sys.exit(1)", checkpoint_dir=share, requeues=0)
    shared.client.wait(job)
    share.rename(tmp_path / "unmounted")
    share.mkdir()
    shared.client.retry(job)
    assert "is it mounted?" in shared.client.wait(job).reason

    (tmp_path / "unmounted").replace(share)
    shared.client.retry(job)

    assert restored(shared, job) == ["0 1"]


def test_a_shared_folder_that_the_node_lacks_fails_the_job(shared, tmp_path):
    status = shared.client.wait(shared.client.submit(["true"], checkpoint_dir=tmp_path / "nope"))

    assert (status.state, f"no folder {tmp_path}/nope" in status.reason) == ("failed", True)
    assert tree(tmp_path) == {}


def test_old_checkpoints_give_way_within_a_small_quota_and_all_go_in_the_end(cluster, tmp_path):
    cluster.configure(file_quota="3M", keep_files="2s")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    script = "for _ in range(12): commit(os.urandom(300_000).hex())"

    complete(cluster.client, submit(cluster, tmp_path, script))

    eventually(lambda: not stored(cluster, "VOLERY_CHUNKS").messages)


def test_commits_go_on_counting_under_a_restarted_agent(cluster, tmp_path):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    script = "commit('1'); (here / 'first').touch(); wait_for('gone'); commit('2'); sys.exit(1)"
    job = submit(cluster, tmp_path, script, retries=1, grace="5m", checkpoint_dir=tmp_path)
    eventually((tmp_path / "first").exists)

    cluster["a"].kill()
    (tmp_path / "gone").touch()
    cluster["a"].start()

    assert restored(cluster, job) == ["0 2"]

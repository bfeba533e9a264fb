"""Checkpoints in the store and in a shared folder, on a real cluster."""

import sys

import pytest

from tests.support.checkpoints import latest_checkpoint
from tests.support.files import complete, stored, tree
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


def latest(cluster, job):
    return latest_checkpoint(cluster.client, job).get("state", b"").decode().strip()


def test_the_next_attempt_gets_the_last_commit_and_nothing_later(shared, tmp_path, place):
    script = "commit('1'); commit('2'); commit('3'); state.write_text('half'); sys.exit(1)"

    assert restored(shared, submit(shared, tmp_path, script, retries=1, **place)) == ["0 3"]
    eventually(lambda: len(tree(tmp_path / "checkpoints")) == bool(place))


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
    script = "commit('1'); commit('2'); wait_for('go'); commit('3'); sys.exit(1)"
    job = submit(shared, tmp_path, script, checkpoint_dir=tmp_path)
    eventually(lambda: latest(shared, job) == "2")
    (tmp_path / "go").touch()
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


@pytest.mark.slow
def test_old_checkpoints_give_way_within_a_small_quota_and_all_go_in_the_end(cluster, tmp_path):
    cluster.configure(file_quota="3M", keep_files="2s")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    script = "for _ in range(12): commit(os.urandom(300_000).hex())"

    complete(cluster.client, submit(cluster, tmp_path, script))

    eventually(lambda: not stored(cluster, "VOLERY_CHUNKS").messages)


@pytest.mark.slow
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


RESULT = """
import os, pathlib, sys, time
from volery import task
state = pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"], "state")
results = pathlib.Path(sys.argv[1] and os.environ[sys.argv[1]])
if not state.exists():
    (results / "models").mkdir()
    (results / "models/best.pt").write_text("best " + os.environ["VOLERY_RANK"])
    state.write_text("1")
    task.checkpoint()
    (results / "models/best.pt").write_text("after the commit")
    print("committed")
    time.sleep(600)
(results / "last.pt").write_text(str(os.listdir(state.parent)))
"""


def evict(cluster, job, lines=1):
    eventually(lambda: cluster.output(job).count(b"committed") == lines)
    nodes = cluster.client.status(job).attempts[-1].nodes
    cluster.client.drain(nodes[0], deadline=0)
    eventually(lambda: cluster.client.status(job).attempts[0].ended_at)
    cluster.client.resume(nodes[0])


@pytest.mark.parametrize("variable", ["VOLERY_RESULTS_DIR", ""], ids=["results", "start folder"])
def test_results_are_restored_with_the_checkpoint(shared, tmp_path, place, variable):
    (sent := tmp_path / "sent").write_text("stays behind")
    job = shared.client.submit([sys.executable, "-c", RESULT, variable], send=sent, **place)
    evict(shared, job)

    shared.client.fetch(complete(shared.client, job), tmp_path / "out")

    assert tree(tmp_path / "out") == {"models/best.pt": b"best 0", "last.pt": b"['state']"}
    assert [it.from_checkpoint for it in shared.client.status(job).attempts] == [False, True]


def test_rank_0s_results_go_to_no_other_rank_and_the_loss_of_theirs_is_told(shared, tmp_path):
    command = [sys.executable, "-c", RESULT, "VOLERY_RESULTS_DIR"]
    evict(shared, job := shared.client.submit(command, ranks=2, checkpoint_by="first"), lines=2)

    shared.client.fetch(complete(shared.client, job), tmp_path / "out")

    assert sorted(tree(tmp_path / "out")) == ["last.pt", "last.pt.rank-1", "models/best.pt"]
    assert "with rank 0's results only" in shared.client.status(job).reason


def test_the_latest_checkpoint_is_fetched_while_the_job_runs_and_after(shared, tmp_path, place):
    script = "commit('1'); commit('2'); wait_for('go'); commit('3')"
    job = submit(shared, tmp_path, script, **place)
    eventually(lambda: latest(shared, job) == "2")

    during = shared.cli("fetch", job, "--checkpoint", cwd=tmp_path)
    assert during.stdout == b"volery-checkpoint-%d\n" % job
    assert tree(tmp_path / f"volery-checkpoint-{job}") == {"state": b"2".ljust(600_000)}

    (tmp_path / "go").touch()
    shared.client.fetch(complete(shared.client, job), tmp_path / "last", checkpoint=True)
    assert tree(tmp_path / "last") == {"state": b"3".ljust(600_000)}


def test_each_tasks_checkpoint_outlasts_its_failure_until_it_is_discarded(shared, tmp_path):
    script = "echo {task} > $VOLERY_CHECKPOINT_DIR/step; volery checkpoint; exit 1"
    job = shared.client.submit(["sh", "-c", script], array="1-2")
    assert shared.client.wait(job).state == "failed"

    shared.client.fetch(job, tmp_path / "out", checkpoint=True)
    assert tree(tmp_path / "out") == {"1/step": b"1\n", "2/step": b"2\n"}

    shared.client.discard(job)
    assert b"discarded" in shared.cli("fetch", job, "--checkpoint").stderr


@pytest.mark.slow
def test_a_gang_in_which_only_rank_0_commits_is_told_so_and_fails(shared, tmp_path):
    script = """
while True:
    rank or commit("mine")
    time.sleep(0.2)
"""
    status = shared.client.wait(submit(shared, tmp_path, script, ranks=2))

    assert (status.state, "--checkpoint-by first" in status.reason) == ("failed", True)


@pytest.mark.slow
def test_with_the_head_away_commits_go_on_and_a_later_agent_ships_the_last(cluster, tmp_path):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", cpus=4)
    script = """
(here / f"began-{rank}").touch()
wait_for("away")
for step in range(1, 42 + rank):
    commit(f"{rank}:{step}")
(here / f"done-{rank}").touch()
sys.exit(1)
"""
    jobs = {}
    for name, fields in {
        "alone": {},
        "folder": {"checkpoint_dir": tmp_path},
        "gang": {"ranks": 2},
    }.items():
        (folder := tmp_path / name).mkdir()
        jobs[name] = submit(cluster, folder, script, retries=1, grace="10m", **fields)
    eventually(lambda: len(list(tmp_path.glob("*/began-*"))) == 4)

    for service in ("control", "bus"):
        cluster[service].kill()
    for name in jobs:
        (tmp_path / name / "away").touch()
    eventually(lambda: len(list(tmp_path.glob("*/done-*"))) == 4)
    outboxes = list(cluster.home.glob("nodes/*/keepers/*/checkpoint-outbox"))
    assert {outbox.stat().st_mode & 0o777 for outbox in outboxes} == {0o700}
    assert sorted(len(list(outbox.iterdir())) for outbox in outboxes) == [2, 2, 7, 7]
    assert len(list(tmp_path.glob("volery-*/0/*"))) == 2
    cluster["a"].kill()
    cluster.start_control_plane_as_one()
    cluster["a"].start()

    assert {name: restored(cluster, job) for name, job in jobs.items()} == {
        "alone": ["0 0:41"],
        "folder": ["0 0:41"],
        "gang": ["0 0:41", "1 1:41"],
    }


@pytest.mark.slow
def test_a_commit_that_the_store_refuses_shows_in_status_the_next_call_and_the_end(
    cluster, tmp_path
):
    cluster.configure(file_quota="1M")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    script = """
commit(os.urandom(1_000_000).hex())
wait_for("seen")
try:
    task.checkpoint()
except Exception as error:
    print(error)
"""
    job = submit(cluster, tmp_path, script)
    eventually(lambda: "checkpoint 1 was not stored: no room" in cluster.client.status(job).reason)
    (tmp_path / "seen").touch()

    assert "checkpoint 2 was not stored: no room" in cluster.client.wait(job).reason
    assert cluster.output(job).startswith(b"checkpoint 1 was not stored: no room")

"""Which files come back as results, and that those nobody asked for never fail a task."""

import os
import random

import pytest

from tests.support.files import complete, lay_out, refusal, shell, tree
from tests.support.waiting import eventually
from volery.client.asynchronous import AsyncClient, connection_of
from volery.files.link import StoreLink
from volery.files.packing import everything_in, pack, without_attributes
from volery.messages import verbs
from volery.messages.files import Keep

LINKS = (
    "mkdir -p out/run; touch out/run/m.pt; ln -s run out/latest; ln -s . out/a; ln -s sent best.pt"
)
WRITE = "mkdir outputs; echo w > outputs/model.pt; echo l > a.log; echo more >> sent"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := lay_out(tmp_path / "here", {"sent": "", "untouched": ""}))
    return folder


def results(client, job, here):
    client.wait(job)
    client.fetch(job, folder := here.parent / f"results-{job}")
    return sorted(tree(folder))


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (WRITE, {}, ["a.log", "outputs/model.pt", "sent"]),
        ("touch a; mkdir $VOLERY_RESULTS_DIR/plots", {}, ["a", "plots"]),
        ("mkdir ../outputs; touch ../outputs/best.pt", {}, ["above-start-folder/outputs/best.pt"]),
        ("echo > out; echo; echo >&2; volery checkpoint", {"ranks": 1, "launch": "first"}, ["out"]),
        (WRITE, {"results": "outputs"}, ["outputs/model.pt"]),
        (WRITE, {"results": ["**/*.pt", "untouched"]}, ["outputs/model.pt", "untouched"]),
        (WRITE, {"no_results": True}, []),
        ("touch $VOLERY_RESULTS_DIR/own", {"output": "logs/out"}, ["logs/out", "own"]),
        ("touch a $VOLERY_RESULTS_DIR/a", {"results": "a"}, ["a", "a.from-start-folder"]),
        ("mkdir .cache e __pycache__; touch .cache/a e/pyvenv.cfg __pycache__/a", {}, [".cache/a"]),
        (
            LINKS,
            {"results": ["**/*.pt", "out"]},
            ["best.pt", "out/a", "out/latest", "out/run/m.pt"],
        ),
        (LINKS, {"results": ["out/latest", "out/*"]}, ["out/a", "out/latest/m.pt", "out/run/m.pt"]),
        (LINKS, {"results": "o*/r*"}, ["out/run/m.pt"]),
        (
            "mkdir -p $(yes d | head -n 1200 | tr -d '\\n' | sed 's,d,d/,g'); touch a.pt",
            {"results": "**/*.pt"},
            ["a.pt"],
        ),
        ("touch 'a[1]' a1", {"results": "{line}", "each_line": ["a[1]"]}, ["0/a[1]"]),
        ("mkdir in; mv untouched in; rm sent; mkfifo pipe", {}, ["in/untouched"]),
        ("rm -r $PWD", {}, []),
    ],
)
def test_what_comes_back_from_among_sent_files(shared, here, script, fields, expected):
    job = complete(shared.client, shell(shared.client, script, send=".", **fields))

    assert results(shared.client, job, here) == expected
    assert shared.client.status(job).reason == "exited with code 0"


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("echo > best.pt", "best.pt (1 B) was not stored: it left other results"),
        ("touch $VOLERY_CHECKPOINT_DIR/state", "never committed"),
    ],
)
def test_files_that_do_not_come_back_are_named(shared, here, script, note):
    job = shell(shared.client, f"{script}; touch $VOLERY_RESULTS_DIR/own", send=".")

    assert results(shared.client, complete(shared.client, job), here) == ["own"]
    assert note in shared.client.status(job).reason


def test_sent_files_that_were_moved_stay_moved_when_the_task_resumes(shared, here):
    lay_out(here, {"todo/a": "", "todo/b": "", "old/deep/c": ""})
    first = "mv todo/a done; rm -r old; volery checkpoint; exit 1"
    job = shell(
        shared.client, f"[ -e done ] || {{ {first}; }}; find * -type f", send=".", retries=1
    )

    listed = shared.output(complete(shared.client, job)).split()
    assert listed == [b"done", b"sent", b"todo/b", b"untouched"]


def test_a_folder_that_stays_gives_back_only_what_is_named(shared, here):
    client, script = shared.client, "echo > out-{task}; echo > $VOLERY_SCRATCH/temporary"

    assert results(client, shell(client, script, array="1"), here) == []
    named = shell(client, script, array="1-2", results="out-{task}")
    assert results(client, named, here) == ["1/out-1", "2/out-2"]


def test_short_tasks_that_fall_back_to_scratch_each_keep_their_own_files(shared, here):
    script = "[ $(({} % 10)) != 0 ] || echo > made-{}"
    job = shell(shared.client, script, array="1-300", submit_dir="/on/a/laptop")

    expected = [f"{n}/made-{n}" for n in range(10, 301, 10)]
    assert results(shared.client, job, here) == sorted(expected)


def test_run_says_when_the_node_lacks_its_folder_and_fetches_the_files(shared, here):
    (gone := here / "gone").mkdir()
    shared.client.drain("a"), shared.client.drain("b")
    command = ("run", "--name", "lacking", "--", "sh", "-c", "echo w > model.pt")
    run = shared.start("run", *command, prefix=("env", "-C", str(gone)))
    try:
        eventually(lambda: "lacking" in (job.name for job in shared.client.jobs()))
        gone.rename(here / "moved")
    finally:
        shared.client.resume("a"), shared.client.resume("b")

    assert run.process.wait(60) == 0
    assert "started in an empty scratch folder" in run.log.read_text()
    assert list(tree(here / "moved").values()) == [b"w\n"]


def test_a_named_result_that_is_missing_fails_the_task_and_loses_nothing(shared, here):
    job = shell(shared.client, WRITE, send=".", results="output")

    assert results(shared.client, job, here) == ["a.log", "outputs/model.pt", "sent"]
    status = shared.client.status(job)
    assert (status.state, "it made no output," in status.reason) == ("failed", True)


@pytest.mark.parametrize("fields", [{"results": "../x"}, {"results": "/x"}, {"results": ""}])
def test_results_lie_inside_the_start_folder(shared, fields):
    assert "inside the folder" in refusal(shell, shared.client, "true", **fields).message


def test_an_output_file_that_would_be_deleted_is_refused(shared, here):
    status = shared.client.wait(shell(shared.client, "true", send=".", output="../out"))

    assert (status.state, "would be deleted" in status.reason) == ("failed", True)


def test_a_file_over_the_quota_is_named_and_the_others_come_back(shared, here):
    job = shell(shared.client, "truncate -s 5T huge; echo > small", send=".")

    assert results(shared.client, complete(shared.client, job), here) == ["small"]
    assert "huge (5 TiB) was not stored" in shared.client.status(job).reason


def test_unasked_results_give_way_to_the_quota_and_to_results_that_are_asked_for(cluster, here):
    cluster.configure(file_quota="3M")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    client, noise = cluster.client, "head -c {} /dev/urandom >".format

    unasked = shell(client, f"{noise('9M')} big; {noise('900K')} small", send=".")
    assert results(client, complete(client, unasked), here) == ["small"]
    assert "big (9 MiB) was not stored: no room" in client.status(unasked).reason

    commit = f"{noise('1500K')} download; volery checkpoint"
    asked = shell(client, f"{commit}; {noise('2500K')} $VOLERY_RESULTS_DIR/model", send=".")
    assert results(client, complete(client, asked), here) == ["model"]


async def test_new_times_and_modes_upload_no_contents_again(shared, here):
    lay_out(here, {"data": random.Random(7).randbytes(2_000_000)})
    first = complete(shared.client, shell(shared.client, "true", send=".", key="touched"))
    os.utime(here / "data", (5, 5))
    (here / "data").chmod(0o640)
    contents = await pack(without_attributes(everything_in(here)))

    async with AsyncClient(shared.home / "client.json", timeout_s=90) as client:
        link = await StoreLink.over(connection_of(client))
        offer = link.request(Keep, chunks=contents.chunks)
        assert (await link.ask(verbs.KEEP, offer)).chunks == []

    assert shell(shared.client, "true", send=".", key="touched") == first
    again = complete(shared.client, shell(shared.client, "stat -c '%a %Y' data", send="."))
    assert shared.output(again) == b"640 5\n"

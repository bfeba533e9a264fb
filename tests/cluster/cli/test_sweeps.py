"""Arrays, lists of lines and dependencies, from the command line to real processes."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.cluster import VOLERY
from tests.support.waiting import eventually
from volery import VoleryError


def submit(cluster, *arguments):
    done = cluster.cli("submit", *arguments)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def test_each_line_reaches_its_task_as_text_however_the_list_was_saved(shared):
    lines = ["$(touch hacked); 'a b'", "  -n {} é", "*"]
    done = subprocess.run(
        [*VOLERY, "run", "--each-line", "-", "--", "sh", "-c", 'echo "$0|$VOLERY_ENTRY"', "<{}>"],
        input=("\ufeff" + "\r\n\r\n".join(lines)).encode(),
        env=shared.env,
        cwd=shared.folder,
        capture_output=True,
    )

    assert done.stdout.decode().splitlines() == [f"<{line}>|{line}" for line in lines]


def test_a_long_list_goes_through_the_store_and_tasks_can_be_cancelled(shared, tmp_path):
    (lines := tmp_path / "list").write_text("".join(f"{n:099}\n" for n in range(200_000)))
    gate = shared.client.submit(["sleep", "1000"])
    job = submit(shared, "--each-line", lines, "--after-any", gate, "--", "echo", "{}")
    assert shared.cli("cancel", job, "--tasks", "1-123455,123457-199998").returncode == 0
    shared.client.cancel(gate)

    tasks = shared.client.wait(job).tasks
    assert (tasks["completed"], tasks["cancelled"]) == (3, 199_997)
    assert shared.output(job) == b"%099d\n" * 3 % (0, 123_456, 199_999)


def test_status_groups_failures_and_retry_runs_only_those(shared, tmp_path):
    script = "echo $0 >> ran; [ -e fixed ] || case $0 in bad*) exit 3;; worse) exit 4;; esac"
    lines = ["good", "bad-1", "worse", "bad-\x1b[2J"]
    job = shared.client.submit(["sh", "-c", script, "{}"], each_line=lines, cwd=tmp_path)
    shared.client.wait(job)

    shown = shared.cli("status", job).stdout.decode()
    assert "2 failed: exited with code 3\n  task 1  bad-1\n  task 3  bad-\\x1b[2J\n" in shown
    assert "1 failed: exited with code 4\n  task 2  worse\n" in shown
    assert "CPU TIME  PEAK MEMORY" in shown

    (tmp_path / "fixed").touch()
    assert shared.cli("retry", job).returncode == 0
    assert shared.client.wait(job).tasks["completed"] == 4
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(lines + lines[1:])


def test_a_percent_sign_limits_how_many_run_at_once(shared, tmp_path):
    alone = "mkdir lock && sleep 0.1 && rmdir lock"
    job = submit(shared, "--array", "1-4%1", "--cwd", tmp_path, "--", "sh", "-c", alone)

    assert shared.client.wait(job).tasks["completed"] == 4


def test_plan_needs_no_command_and_submits_nothing(shared):
    before = shared.client.submit(["true"])
    fits = json.loads(shared.cli("plan", "--json", "--cpus", "0.001").stdout)
    too_wide = shared.cli("plan", "--gpus", 1)

    assert fits["starts_on"]
    assert b"GPU" in too_wide.stdout
    assert shared.client.submit(["true"]) == before + 1


def test_parents_may_be_joined_by_spaces_or_commas_or_be_none(shared):
    first, second, third = gates = [shared.client.submit(["sleep", "1000"]) for _ in range(3)]
    job = submit(shared, "--after", "", "--after-any", f"{first} {second},{third} ", "--", "true")

    assert shared.client.status(job).reason == f"waiting for job {first}, {second}, {third}"
    for gate in gates:
        shared.client.cancel(gate)
    assert shared.client.wait(job).state == "completed"


def test_wait_draws_a_bar_only_on_a_terminal(shared):
    job = shared.client.submit(["sh", "-c", "[ {} = 0 ] || sleep 1000"], array="0-1")
    ours, theirs = pty.openpty()
    env = shared.env | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*VOLERY, "wait", str(job)], env=env, stderr=theirs):
        os.close(theirs)
        drawn = bytearray()
        eventually(lambda: drawn.extend(os.read(ours, 4096)) or b"1 running, 1 completed" in drawn)
        shared.client.cancel(job)
    os.close(ours)

    assert shared.cli("wait", job).stderr.startswith(b"volery: job")


def test_labels_name_the_task_and_rank_of_each_line(shared):
    script = "printf half; sleep 0.1; printf ' whole\nno newline'"
    done = shared.cli("run", "--label", "--array", "3,5", "--ranks", 2, "--", "sh", "-c", script)

    assert sorted(done.stdout.decode().splitlines()) == [
        f"[{task}.{rank}] {line}"
        for task in (3, 5)
        for rank in (0, 1)
        for line in ("half whole", "no newline")
    ]


def test_run_says_when_its_key_gives_an_earlier_job(shared):
    first = shared.cli("run", "--key", "rerun", "--", "echo", "first")
    second = shared.cli("run", "--key", "rerun", "--", "echo", "first")
    other = shared.cli("run", "--key", "rerun", "--", "echo", "second")

    assert first.stdout == second.stdout == b"first\n"
    assert b"key was used" not in first.stderr
    assert b"key was used" in second.stderr
    assert (other.returncode, other.stdout) == (1, b"")
    assert b"differs in command" in other.stderr


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"each_line": []}, "there are no lines"),
        ({"each_line": 5}, "each_line: expected"),
        ({"each_line": ["a"], "array": "0-1"}, "cannot be combined"),
        ({"send": ["no such file"]}, "no such file"),
    ],
)
def test_bad_inputs_are_refused(shared, fields, cause):
    with pytest.raises(VoleryError, match=cause):
        shared.client.submit(["true"], **fields)


def test_run_sends_files_and_brings_the_results_back(shared, tmp_path):
    (tmp_path / "data.txt").write_text("payload")
    script = 'tr a-z A-Z < data.txt > "$VOLERY_RESULTS_DIR/loud"; echo $VOLERY_JOB_ID; rm data.txt'
    done = shared.cli("run", "--send", "data.txt", "--", "sh", "-c", script, cwd=tmp_path)

    assert (tmp_path / f"volery-results-{int(done.stdout)}/loud").read_text() == "PAYLOAD"
    assert (tmp_path / "data.txt").exists()

"""All that a job wrote is kept, however it wrote it and however it ended."""

import lzma
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.files import complete, shell
from tests.support.waiting import eventually


def test_what_python_printed_is_in_the_log_while_it_runs_and_after_it_is_killed(shared):
    program = "import time; print('a line'); time.sleep(600)"
    job = shell(shared.client, f'{sys.executable} -c "{program}" && true')

    eventually(lambda: shared.output(job) == b"a line\n")
    shared.client.cancel(job)


def test_so_it_is_after_a_stop_if_the_script_has_replaced_pythonpath(shared, here):
    program = "import time; print('a line'); open('printed', 'w'); time.sleep(600)"
    job = shell(shared.client, f'PYTHONPATH=src {sys.executable} -c "{program}" && true')
    eventually((here / "printed").exists)

    shared.client.wait(shared.client.cancel(job).id)

    assert shared.output(job) == b"a line\n"


def test_a_python_that_writes_to_its_own_pipe_or_file_keeps_its_buffer(sh):
    ask = "python3 -c 'import sys; print(sys.stdout.line_buffering)'"

    assert (
        sh(f'volery run -- sh -c "{ask}; {ask} | cat; {ask} > f; cat f"').stdout
        == "True\nFalse\nFalse\n"
    )


def test_a_large_print_is_whole_after_a_pause(shared, here):
    """With PYTHONUNBUFFERED, Python would drop the rest of a write that a stop interrupts."""
    program = "import os; open('pid', 'w').write(str(os.getpid())); print('x' * 999_999)"
    reader = "head -c 1 > /dev/null; touch begun; until [ -e go ]; do sleep 0.05; done; wc -c"
    job = shell(shared.client, f'{sys.executable} -c "{program}" | ({reader})')
    eventually((here / "begun").exists)
    writer = psutil.Process(int((here / "pid").read_text()))
    writer.send_signal(signal.SIGSTOP)
    eventually(lambda: writer.status() == psutil.STATUS_STOPPED)
    writer.send_signal(signal.SIGCONT)
    (here / "go").touch()

    assert shared.output(complete(shared.client, job)) == b"999999\n"


def test_an_output_file_has_everything_and_its_folders_are_made(shared, here):
    script = (
        "echo 1; echo 2 > /dev/stderr; echo 3 > /dev/stdout; echo 4 | tee /dev/stderr; seq 99999"
    )
    complete(shared.client, shell(shared.client, script, array="0-19", output="logs/{task}/out"))

    expected = "1\n2\n3\n4\n4\n" + "".join(f"{n}\n" for n in range(1, 100_000))
    assert [path.read_text() == expected for path in here.glob("logs/*/out")] == [True] * 20


def test_an_output_file_gets_what_is_said_after_the_term(shared, here):
    script = (
        "trap 'echo last words; exit' TERM; echo ready; while :; do sleep 0.1 & wait $! || :; done"
    )
    job = shell(shared.client, script, output="out")
    eventually(lambda: (here / "out").exists() and (here / "out").read_text())

    shared.client.wait(shared.client.cancel(job).id)

    assert (here / "out").read_text().endswith("\nlast words\n")


def test_an_output_file_that_cannot_take_it_all_fails_the_task(shared, here):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", here]).returncode:
        pytest.skip("a small disk needs root")
    try:
        job = shell(shared.client, "head -c 9000 /dev/zero", output=here / "out")
        status = shared.client.wait(job)
    finally:
        subprocess.run(["umount", "-l", here], check=True)

    assert (status.state, status.reason.endswith("No space left on device")) == ("failed", True)


def test_a_process_that_is_left_gets_time_to_finish(shared, here):
    compress = "import lzma, sys, time; data = sys.stdin.buffer.read(); time.sleep(1); "
    compress += "open('out.xz', 'wb').write(lzma.compress(data))"
    job = shared.client.submit(
        ["bash", "-c", f'seq 3 > >({sys.executable} -c "{compress}")'], kill_wait=60
    )

    assert shared.client.wait(job).reason == "exited with code 0"
    assert lzma.decompress((here / "out.xz").read_bytes()) == b"1\n2\n3\n"


@pytest.mark.parametrize("flags", ["--kill-wait 0", "--kill-wait 1 --output out"])
@pytest.mark.slow
def test_one_that_is_killed_is_named(sh, flags):
    script = "sleep 600 & until [ $(cat /proc/$!/comm) = sleep ]; do :; done"
    single = sh(f"volery run {flags} -- sh -c '{script}'")
    array = sh(f"volery run {flags} --array 1-3 -- sh -c '[ {{}} = 1 ] && exit; {script}'")

    note = "what it had left running was killed (sleep)\n"
    assert (single.returncode, single.stderr.endswith(f"exited with code 0; {note}")) == (0, True)
    assert array.stderr.endswith(f"all 3 tasks completed; in 2 of them, {note}")


def test_a_task_that_is_evicted_while_its_helper_finishes_runs_again(shared, here):
    script = "[ $VOLERY_ATTEMPT = 2 ] || { sleep 600 & echo $$ > pid.new; mv pid.new pid; }"
    job = shell(shared.client, script, kill_wait=600)
    eventually((here / "pid").exists)
    eventually(lambda: not os.path.exists(f"/proc/{int((here / 'pid').read_text())}"))

    shared.client.drain(node := shared.running_on(job), deadline=0)
    status = shared.client.wait(job)
    shared.client.resume(node)

    assert (status.reason, len(status.attempts)) == ("exited with code 0", 2)


@pytest.mark.parametrize(
    ("first", "redirection", "expected"),
    [
        ("seq 3", "| cat", "1\n2\n3\n4\n5\n"),
        ("echo other", "> out; cat out", "1\n2\n3\n4\n5\n"),
        ("echo other", "| cat", "other\n1\n2\n3\n4\n5\n"),
        ("seq 9", "| cat", "".join(f"{n}\n" for n in (*range(1, 10), *range(1, 6)))),
        ("echo 1; volery checkpoint", "> out; cat out", "1\n1\n2\n3\n4\n5\n"),
    ],
)
@pytest.mark.slow
def test_a_rerun_does_not_repeat_its_output(sh, first, redirection, expected):
    job = f"[ $VOLERY_ATTEMPT = 2 ] && exec seq 5; {first}; exit 1"

    done = sh(f"volery run --retries 1 -- sh -c '{job}' {redirection}")

    assert done.stdout == expected
    assert ("two attempts" in done.stderr) == (redirection == "| cat" and first != "seq 3")


@pytest.mark.parametrize(
    ("flags", "first", "code"),
    [("", "seq 3", 0), ("", "echo other", 1), ("--array 1", "seq 3", 1), ("--array 1", "true", 0)],
)
@pytest.mark.slow
def test_run_fails_if_its_pipe_got_two_attempts(sh, flags, first, code):
    job = f"[ $VOLERY_ATTEMPT = 2 ] && exec seq 5; {first}; exit 1"

    assert sh(f"volery run {flags} --retries 1 -- sh -c '{job}'").returncode == code

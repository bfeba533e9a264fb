"""Standard input on its way from `volery run` to the job."""

import socket
import subprocess

import pytest

from tests.support.cluster import VOLERY


def running(cluster, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([*VOLERY, "run", *arguments], env=cluster.env, bufsize=0, **pipes)


def test_an_open_pipe_delays_nothing_and_its_lines_arrive_as_they_come(shared):
    with running(shared, "--", "sh", "-c", "echo started; read a; echo $a; read b; echo $b") as run:
        assert run.stdout.readline() == b"started\n"
        for line in (b"one\n", b"two\n"):
            run.stdin.write(line)
            assert run.stdout.readline() == line
        assert run.wait(60) == 0


@pytest.mark.parametrize("given", ["seq 300000 | {}", "seq 300000 > in; {} < in"])
def test_a_rerun_gets_all_of_the_input(sh, given):
    job = "[ $VOLERY_ATTEMPT = 2 ] && exec wc -l; head -c 1000000 > /dev/null; exit 1"

    assert sh(given.format(f"volery run --retries 1 -- sh -c '{job}'")).stdout == "300000\n"


def test_each_task_of_an_array_and_only_rank_0_of_a_gang_gets_it(sh):
    assert sh("seq 50000 | volery run --array 1-12 -- wc -l").stdout == "50000\n" * 12
    gang = sh("seq 5 | volery run --ranks 2 --label -- wc -l")
    assert sorted(gang.stdout.splitlines()) == ["[0.0] 5", "[0.1] 0"]


def test_a_socket_keeps_what_the_job_did_not_read(sh):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"one\ntwo\n")
        assert sh("volery run -- sh -c 'read a; echo $a'", stdin=theirs).stdout == "one\n"
        assert theirs.recv(100) == b"two\n"


@pytest.mark.parametrize("given", ["<&-", "0> /dev/null", "< /dev/null"])
def test_input_that_is_closed_or_empty_is_no_input(sh, given):
    assert sh(f"volery run -- wc -c {given}").stdout == "0\n"


def test_lines_for_an_array_are_not_its_input_too(sh):
    assert sh("seq 2 > in; volery run --each-line - -- sh -c 'wc -c' < in").stdout == "0\n0\n"


def test_submit_says_that_it_passes_no_input_on_and_leaves_it_there(sh):
    done = sh("echo unread | (volery submit -- true > /dev/null; cat)")

    assert done.stdout == "unread\n"
    assert "does not get this standard input" in done.stderr


@pytest.mark.slow
def test_the_input_goes_on_through_a_restart_of_the_agent_and_the_store(cluster):
    cluster.start_control_plane()
    cluster.start_nodes("a")
    with running(cluster, "--grace", "5m", "--", "cat") as run:
        for name in ("a", "store", "a"):
            run.stdin.write(b"before\n")
            assert run.stdout.readline() == b"before\n"
            cluster[name].kill()
            cluster[name].start()
        assert run.communicate(b"the end\n", timeout=120)[0] == b"the end\n"
    assert (run.returncode, len(cluster.client.status(1).attempts)) == (0, 1)


@pytest.mark.slow
def test_input_that_the_client_no_longer_has_fails_only_a_job_that_reads_it(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import volery.messages.stdin as it; it.CLIENT_GONE_S = 8"
    )
    cluster.start_bus()
    cluster.start(
        "control", "serve", "scheduler", "detector", "store", env={"PYTHONPATH": tmp_path}
    )
    cluster.start_nodes("a", cpus=2)
    client = cluster.client
    idle = client.submit(
        ["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"], stdin=True
    )
    with running(cluster, "--", "sh", "-c", "read first; echo $first; wc -l") as run:
        run.stdin.write(b"half\n")
        assert run.stdout.readline() == b"half\n"
        run.kill()

    status = client.wait(idle + 1)
    (tmp_path / "go").touch()

    assert (status.state, "standard input" in status.reason) == ("failed", True)
    assert cluster.output(status.id) == b"half\n"
    assert client.wait(idle).state == "completed"

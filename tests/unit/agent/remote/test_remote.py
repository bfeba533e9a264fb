"""The two ends of a remote start, as processes on loopback."""

import socket
import subprocess

import pytest

from volery.messages.protocol import Gang, Peer
from volery.wire import encode
from volery_services.agent.node.ports import PortReservations
from volery_services.agent.pool.environment import bare_python

SERVER, CLIENT = "127.0.0.2", "127.0.0.1"


@pytest.fixture
def command(tmp_path):
    """Gives the command line of either end."""
    with PortReservations() as claims:
        port = claims.pick(SERVER)

        def command(end, *arguments, secret="s3cret"):
            peers = [Peer("n", "h", address, port) for address in (CLIENT, SERVER)]
            gang = Gang(rank=int(end == "server"), peers=peers, secret=secret, links=[], grace_s=60)
            (path := tmp_path / end).write_bytes(encode(gang))
            return [*bare_python(f"remote.{end}"), path, *arguments]

        command.port = port
        yield command


@pytest.fixture
def server(command):
    with subprocess.Popen(command("server"), env={"WHERE": "there"}) as process:
        yield process
        process.kill()


def test_a_shell_there_runs_the_words_with_our_streams_and_exit_code(server, command):
    data = bytes(range(256)) * 4000
    rsh = command("client", "-x", SERVER, "cat;", "echo", "$WHERE", ">&2;", "exit", "7")
    done = subprocess.run(rsh, input=data, capture_output=True)

    assert (done.returncode, done.stdout, done.stderr) == (7, data, b"there\n")


def test_another_attempts_secret_starts_nothing(server, command, tmp_path):
    rsh = command("client", SERVER, f"touch {tmp_path}/started", secret="other")
    done = subprocess.run(rsh, input=b"", capture_output=True)

    assert done.returncode == 255
    assert b"it is not a rank of this attempt" in done.stderr
    assert not (tmp_path / "started").exists()


def test_the_server_reads_no_command_from_a_caller_that_fails_the_greeting(server, command):
    assert subprocess.run(command("client", SERVER, "true"), input=b"").returncode == 0
    with socket.create_connection((SERVER, command.port)) as caller, caller.makefile("rb") as reply:
        caller.sendall(bytes(16 + 32))

        assert len(reply.read()) == 16 + 32


def test_a_host_outside_the_job_is_refused_and_our_own_needs_no_server(command):
    outside = subprocess.run(command("client", "127.0.0.3", "true"), capture_output=True)

    assert (outside.returncode, b"not in the job's host file" in outside.stderr) == (255, True)
    assert subprocess.check_output(command("client", CLIENT, "echo", "here")) == b"here\n"


def test_input_that_the_command_never_reads_does_not_cost_its_exit_code(server, command):
    for _ in range(5):
        rsh = command("client", SERVER, "echo", "said")
        done = subprocess.run(rsh, input=bytes(1 << 22), capture_output=True)

        assert (done.returncode, done.stdout, done.stderr) == (0, b"said\n", b"")


@pytest.mark.parametrize("host", [SERVER, CLIENT])
def test_options_are_read_as_ssh_reads_them(server, command, host):
    rsh = command("client", "-o", "BatchMode=yes", "-qn", "-p22", host, "wc", "-c")

    assert subprocess.check_output(rsh, input=b"the caller's") == b"0\n"


def test_the_server_listens_on_its_nodes_address_alone(server, command):
    assert subprocess.run(command("client", SERVER, "true"), input=b"").returncode == 0

    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((CLIENT, command.port))


def test_after_term_the_server_stays_until_its_commands_have_ended(server, command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("client", SERVER, "echo up; cat"), **pipes) as rsh:
        assert rsh.stdout.readline() == b"up\n"
        server.terminate()

        assert rsh.communicate(b"still heard")[0] == b"still heard"
    assert (rsh.returncode, server.wait(60)) == (0, 0)

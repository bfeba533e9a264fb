"""The real mpirun and torchrun, across hosts of `with-racks.sh` that share no scratch folders.

torchrun is tried if it is on the PATH.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.support import processes
from tests.support.cluster import Cluster
from tests.support.paths import ROOT
from tests.support.waiting import eventually

EXAMPLES = ROOT / "examples"
HOSTS = ("a1", "b1")
MPIRUN = ("mpirun", "--allow-run-as-root")
BECOME_A_MACHINE = 'mount -t tmpfs tmpfs "$0" && hostname "$1" && shift && exec "$@"'
BURN = "import time\nwhile time.process_time() < 0.5: pass"
# It takes longer to leave than mpirun would allow.
SAVE = """
import os, signal, time
def on_term(*_):
    time.sleep(3)
    os.write(1, b"saved\\n")
    os._exit(0)
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\\n"))
signal.signal(signal.SIGTERM, on_term)
os.write(1, b"up\\n")
while True:
    signal.pause()
"""

pytestmark = pytest.mark.skipif(
    "rack-a" not in dict(socket.if_nameindex()).values(), reason="run by test_beds.py"
)
needs_mpi = pytest.mark.skipif(not shutil.which("mpicc"), reason="Open MPI is not installed")
needs_torch = pytest.mark.skipif(not shutil.which("torchrun"), reason="PyTorch is not installed")


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    """Node `head` is beside the bus, and so reaches it over loopback."""
    with Cluster(tmp_path_factory.mktemp("launchers")) as cluster:
        cluster.cli(
            "init", "--listen=0.0.0.0", "--alias=10.77.0.1", "--shared-agent"
        ).check_returncode()
        cluster.start_bus()
        cluster.start("control", "serve", "scheduler", "detector", "store", "topology")
        (nodes := cluster.home / "nodes").mkdir()
        for host in HOSTS:
            # Namespaces often share the machine's name. Open MPI 5 hangs if they do.
            name = socket.gethostname() if host == "a1" and not shutil.which("prte") else host
            apart = ("unshare", "--uts", "sh", "-c", BECOME_A_MACHINE, str(nodes), name)
            prefix = ("ip", "netns", "exec", host, *apart)
            url = {"VOLERY_URL": f"nats://10.77.0.1:{cluster.port}"}
            cluster.start_node(host, "--gpus", 2, cpus=2, env=url, prefix=prefix)
        cluster.start_nodes("head", cpus=2)
        for host in HOSTS:
            cluster[host].wait_for_log("joined")
        yield cluster


def run(bed, *arguments):
    done = bed.cli("run", *arguments)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@needs_mpi
def test_mpirun_starts_a_sent_program_on_every_node(bed):
    subprocess.run(["mpicc", "-o", bed.folder / "pi", EXAMPLES / "mpi/pi.c"], check=True)

    said = run(bed, "--nodes=3", "--cpus=2", "--launch=first", "--send=pi", "--", *MPIRUN, "./pi")

    nodes = re.findall(r"process \d of 6 on (\w+): pi = 3.14159265\n", said)
    assert sorted(nodes) == sorted(2 * [*HOSTS, "head"])


@needs_mpi
def test_its_processes_are_accounted_to_the_job(bed):
    job = bed.client.submit([*MPIRUN, sys.executable, "-c", BURN], nodes=3, launch="first")

    [attempt] = bed.client.wait(job).attempts
    assert attempt.state == "completed"
    assert attempt.cpu_s >= 1.5


@needs_mpi
@pytest.mark.parametrize("ending", ["cancel", "kill mpirun"])
def test_they_die_with_the_job(bed, ending):
    stubborn = 'trap "" TERM HUP; setsid sleep 1000 & echo $!; wait'
    command = ["sh", "-c", 'echo $$; exec "$@"', "sh", *MPIRUN, "sh", "-c", stubborn]
    job = bed.client.submit(command, nodes=3, launch="first", kill_wait=1)
    eventually(lambda: len(bed.output(job).split()) == 4)
    mpirun, *sleepers = map(int, bed.output(job).split())

    bed.client.cancel(job) if ending == "cancel" else os.kill(mpirun, signal.SIGKILL)

    assert bed.client.wait(job).state == ("cancelled" if ending == "cancel" else "failed")
    assert not any(map(processes.is_alive, sleepers))


@pytest.mark.parametrize(
    ("launcher", "launch"),
    [
        pytest.param(MPIRUN, "first", marks=needs_mpi),
        pytest.param(("torchrun", "--no-python"), "each", marks=needs_torch),
    ],
)
def test_each_is_warned_once_and_has_its_time_to_leave(bed, launcher, launch):
    command = [*launcher, sys.executable, "-c", SAVE]
    for warn_after_s in (5, 15, 45):  # Until they have set their handlers before it comes.
        limits = {"time": "1h", "warn_signal": "USR1", "warn_before": 3600 - warn_after_s}
        due_at = time.monotonic() + warn_after_s
        job = bed.client.submit(command, nodes=3, launch=launch, kill_wait=200, **limits)
        while bed.output(job).count(b"up") < 3 and time.monotonic() < due_at:
            time.sleep(0.1)
        if time.monotonic() < due_at:
            break
        bed.client.cancel(job)
        bed.client.wait(job)
    eventually(lambda: bed.output(job).count(b"warned") >= 3)

    bed.client.cancel(job)

    bed.client.wait(job)
    assert sorted(bed.output(job).split()) == sorted(3 * [b"up", b"warned", b"saved"])


@needs_torch
@pytest.mark.parametrize(("flag", "workers"), [("--nodes=3", 3), ("--nodes=2 --gpus=2", 4)])
def test_torchrun_needs_no_flags(bed, flag, workers):
    said = run(bed, *flag.split(), "--", "torchrun", EXAMPLES / "torchrun/train.py")

    found = re.findall(rf"worker (\d) of {workers}: y = 3.000 x \+ 2.000", said)
    assert sorted(map(int, found)) == list(range(workers))

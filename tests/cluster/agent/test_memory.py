"""An agent in a cgroup with a memory limit, which it cannot divide, as in a container."""

import os
import signal
import sys

import psutil
import pytest

from tests.support import processes
from tests.support.cluster import Cluster
from tests.support.files import complete, shell
from tests.support.waiting import eventually
from volery.limits import MIB
from volery_services.agent.guard.core import SUSPECT_FILE
from volery_services.agent.node import capacity

pytestmark = pytest.mark.slow

LIMIT = 1024 * MIB
FOR_EVER = "held = []\nwhile True: held.append(b'x' * (8 << 20))"
AT_ONCE = "import mmap; mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
HUGE_PAGES = """
import mmap
held = mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE)
held.madvise(mmap.MADV_HUGEPAGE)
for at in range(0, len(held), 2 << 20): held[at] = 1
"""
HOLDING = """
import os, sys, time
held = b"x" * (int(sys.argv[1]) << 20)
children = [pid for _ in range(int(sys.argv[2])) if (pid := os.fork()) or time.sleep(600)]
print("holding", flush=True)
while not os.path.exists(sys.argv[3]): time.sleep(0.05)
for pid in children: os.kill(pid, 9)
"""
LEAKING = "import time\nheld = []\nwhile True: held.append(b'x' * (8 << 20)); time.sleep(0.05)"


class Container:
    def __init__(self, cluster, cgroup):
        self.cluster, self.cgroup, self.client = cluster, cgroup, cluster.client
        self._gates = 0

    def start(self):
        enter = f'echo $$ > {self.cgroup}/cgroup.procs; mount -t tmpfs shm /dev/shm; exec "$@"'
        env = {"VOLERY_CGROUP": "off", "VOLERY_CLEAN": "/dev/shm"}
        prefix = ("unshare", "--mount", "sh", "-ec", enter, "sh")
        self.cluster.start_nodes("a", cpus=4, env=env, prefix=prefix)

    def processes(self):
        pids = set(map(int, (self.cgroup / "cgroup.procs").read_text().split()))
        return [it for it in psutil.Process().children(recursive=True) if it.pid in pids]

    @property
    def guard(self):
        def running():
            children = self.cluster["a"].process.children()
            return [it for it in children if "guard.main" in str(it.as_dict(["cmdline"]))]

        return eventually(running)[0]

    @property
    def kernel_kills(self):
        return int((self.cgroup / "memory.oom_control").read_text().split()[-1])

    def python(self, code, *arguments, **fields):
        return self.client.submit(
            [sys.executable, "-S", "-c", code, *map(str, arguments)], **fields
        )

    def hold(self, mebibytes, forks=0, **fields):
        """Start a job that holds memory. Return a function that ends it and gives its attempts."""
        self._gates += 1
        gate = self.cluster.folder / f"gate-{self._gates}"
        job = self.python(HOLDING, mebibytes, forks, gate, **fields)
        eventually(lambda: self.cluster.output(job))

        def finish():
            gate.touch()
            return self.client.status(complete(self.client, job)).attempts

        return finish


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    parent = capacity.own_cgroups().get("memory")
    if os.geteuid() or not (parent and os.access(parent, os.W_OK)):
        pytest.skip("needs root and cgroup v1")
    folder = tmp_path_factory.mktemp("memory")
    (cgroup := parent / f"volery-test-{os.urandom(4).hex()}").mkdir()
    (cgroup / "memory.limit_in_bytes").write_text(str(LIMIT))
    (cgroup / "memory.swappiness").write_text("0")
    try:
        with Cluster(folder) as cluster:
            cluster.start_control_plane_as_one()
            (container := Container(cluster, cgroup)).start()
            yield container
    finally:
        eventually(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


def assert_charged(status):
    assert (status.state, status.exit_code, len(status.attempts)) == ("failed", 137, 1)
    assert status.reason.startswith("out of memory: its peak was ")
    assert "when the node ran short" in status.reason


def test_a_job_can_use_all_that_the_node_offers(container):
    offered = container.cluster.node("a").memory_bytes

    assert offered == 800 * MIB
    assert len(container.hold(785, memory="800M")()) == 1


@pytest.mark.alone  # The guard races the kernel, so it must not wait for a CPU behind other tests.
@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-S", "-c", FOR_EVER],
        [sys.executable, "-S", "-c", AT_ONCE],
        [sys.executable, "-S", "-c", HUGE_PAGES],
        ["sh", "-c", f'for n in 1 2 3 4; do setsid {sys.executable} -Sc "{FOR_EVER}" & done; wait'],
        ["sh", "-c", "cat /dev/zero > /dev/shm/all"],
        ["sh", "-c", "fallocate -l 4G /dev/shm/all"],
    ],
    ids=["a loop", "one call", "huge pages", "four processes", "a file", "a file in one call"],
)
def test_the_culprit_dies_before_the_kernel_acts_and_a_larger_neighbour_lives(container, command):
    kills = container.kernel_kills
    finish = container.hold(500, forks=4, memory="560M")

    assert_charged(container.client.wait(container.client.submit(command)))

    assert len(container.hold(200, memory="230M")()) == 1  # Its memory is free again.
    assert len(finish()) == 1
    assert container.kernel_kills == kills


def test_a_job_that_fills_the_memory_with_closed_files_is_charged_and_they_are_cleaned(container):
    kills, finish = container.kernel_kills, container.hold(100)
    script = "while :; do head -c 2M /dev/zero > $(mktemp -p /dev/shm); done"

    assert_charged(container.client.wait(shell(container.client, script)))

    eventually(lambda: "that earlier ones left in memory" in container.cluster.node("a").reason)
    assert len(finish()) == 1
    assert len(container.hold(700)()) == 1
    assert container.kernel_kills == kills


def test_a_job_within_its_own_limit_is_charged_for_its_files(container):
    job = shell(container.client, "cat /dev/zero > /dev/shm/all", memory="64M")

    assert_charged(status := container.client.wait(job))
    assert "its limit is 64 MiB" in status.reason


def test_the_page_cache_is_no_overrun(container):
    script = "cd $VOLERY_SCRATCH; head -c 1200M /dev/zero > big; cat big > /dev/null; rm big"

    complete(container.client, shell(container.client, script))

    assert int((container.cgroup / "memory.max_usage_in_bytes").read_text()) > LIMIT - MIB


def test_a_guard_that_dies_is_replaced(container):
    (first := container.guard).kill()

    eventually(lambda: not processes.is_alive(first.pid) and container.guard != first)


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; exit $?', "sh"]], ids=["bare", "sh"])
def test_a_kill_by_the_kernel_is_named_too(container, wrapper):
    (guard := container.guard).suspend()
    try:
        job = container.client.submit([*wrapper, sys.executable, "-S", "-c", FOR_EVER])
        assert_charged(container.client.wait(job))
    finally:
        guard.resume()


@pytest.mark.parametrize("is_declared_dead", [False, True])
def test_if_the_container_is_killed_the_culprit_is_charged_and_nobody_else(
    container, is_declared_dead
):
    cluster, client = container.cluster, container.client
    cluster.start_nodes("b", "c", cpus=0.001)  # Only a committee lets the work of `a` be given up.
    cluster.wait_for_committee("a", "b", "c")
    grace = {"grace": "5s" if is_declared_dead else "200s"}
    finish = container.hold(50, requeues=1, **grace)
    culprit = container.python(LEAKING, **grace)
    eventually((cluster.home / "nodes/a" / SUSPECT_FILE).exists, every_s=0.01)

    processes.send(everything := container.processes(), signal.SIGSTOP)
    processes.kill_all(container.processes)
    if is_declared_dead:
        eventually(lambda: client.status(culprit).state == "queued")
    container.start()

    assert len(everything) > 4
    status = client.wait(culprit)
    assert (status.state, status.exit_code) == ("failed", 137)
    assert "when the node ran short" in status.reason
    assert "when the node ran short" in status.attempts[0].reason
    assert "another task ran the node out of memory" in finish()[0].reason
    for name in ("b", "c"):
        cluster[name].stop()

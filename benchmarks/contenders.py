"""Volery and its peers, each as one controller and two one-CPU nodes in processes of their own."""

import contextlib
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from pathlib import Path

from tests.support.cluster import Cluster

TRUE = ["/bin/true"]


@dataclass(frozen=True)
class Contender:
    """Each runs that many, and returns once all have succeeded."""

    commands: Callable[[int], None]
    functions: Callable[[int], None] | None = None


@contextlib.contextmanager
def volery(folder: Path) -> Iterator[Contender]:
    def commands(count: int) -> None:
        job = cluster.client.submit(TRUE, array=f"1-{count}" if count > 1 else None)
        status = cluster.client.wait(job)
        assert status.state == "completed", status.reason

    def functions(count: int) -> None:
        assert cluster.client.map(lambda _: 0, range(count)) == [0] * count

    with Cluster(folder) as cluster:
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        cluster.start_nodes("a", "b")
        yield Contender(commands, functions)
        cluster.services.clear()  # Their logs are of no interest here.


@contextlib.contextmanager
def hyperqueue(folder: Path) -> Iterator[Contender]:
    from hyperqueue import Client, Job

    class Progress(Exception):
        pass

    def escape_with(jobs: dict) -> None:
        raise Progress(*jobs.values())

    def commands(count: int) -> None:
        job = Job()
        for _ in range(count):
            job.program(TRUE, stdout=None, stderr=None)
        job_id = client.submit(job).id
        while True:
            try:  # Its own wait looks only once a second, which would be most of the time measured.
                client.connection.wait_for_jobs([job_id], escape_with)
            except Progress as progress:
                if (state := progress.args[0])["completed"]:
                    assert state["finished"] == count
                    return
            time.sleep(0.01 if count > 1 else 0.0002)

    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as processes:
        for name in ("server", "a", "b"):
            is_up = spawn.Event()
            process = spawn.Process(target=_serve_hyperqueue, args=(folder, name, is_up))
            process.start()
            processes.callback(process.kill)
            assert is_up.wait(60)
        client = Client(str(folder / "server"))
        yield Contender(commands)


def _serve_hyperqueue(folder: Path, name: str, is_up: Event) -> None:
    """Its package has only a local cluster, whose worker joins whatever server its folder names."""
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    (folder / name).mkdir()
    cluster = LocalCluster(str(folder / name))
    if name != "server":
        (link := folder / name / "hq-current").unlink()
        link.symlink_to((folder / "server" / "hq-current").resolve())
        cluster.start_worker(WorkerConfig(cores=1))
    is_up.set()
    time.sleep(3600)


@contextlib.contextmanager
def ray(folder: Path) -> Iterator[Contender]:
    # Without all of these, Ray calls its makers, a public name server and the clouds' metadata.
    assert not any(Path("/dev").glob("accel*"))
    assert not any(Path("/dev").glob("vfio/[0-9]*"))
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    import ray
    from ray import cluster_utils

    def repeat(function: Callable[[], int]) -> Callable[[int], None]:
        remote = ray.remote(function)

        def run(count: int) -> None:
            assert ray.get([remote.remote() for _ in range(count)]) == [0] * count

        return run

    cluster = cluster_utils.Cluster(shutdown_at_exit=False, enable_token_auth=False)
    local = {"node_ip_address": "127.0.0.1", "num_gpus": 0}
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, **local)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", logging_level="error")
        for _ in range(2):
            cluster.add_node(num_cpus=1, **local)
        yield Contender(repeat(lambda: subprocess.call(TRUE)), repeat(lambda: 0))
    finally:
        ray.shutdown()
        cluster.shutdown()


@contextlib.contextmanager
def bare_spawn(_: Path) -> Iterator[Contender]:
    """No scheduler: two processes that start one command after another."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        yield Contender(lambda count: pool.map(_spawn, [count // 2, count - count // 2]))


def _spawn(count: int) -> None:
    for _ in range(count):
        assert os.waitpid(os.posix_spawn(TRUE[0], TRUE, {}), 0)[1] == 0


CONTENDERS = {start.__name__: start for start in (volery, hyperqueue, ray, bare_spawn)}

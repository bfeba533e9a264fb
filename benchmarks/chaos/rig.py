"""The cluster under test: three servers, two of each service, and a proxy on every link."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.chaos.history import Death
from tests.support import processes
from tests.support.cluster import Cluster
from tests.support.network import Network
from tests.support.waiting import eventually
from volery import Client

ROLES = ("scheduler", "detector", "store", "topology")
SERVICES = tuple(f"{role}-{number}" for role in ROLES for number in (1, 2))
SERVERS = ("bus-1", "bus-2", "bus-3")
NODES = ("a", "b", "c", "d", "e")
CLIENT = "client"

_CPUS = 6.25  # The quarter is never enough for a job of the workload, and takes the bursts.
_DISK, _MIN_FREE_DISK = "96M", "32M"
_STARTS = 20
_PATIENCE_S = 180
_UP = {"started", "bus is listening"}


class Rig:
    def __init__(
        self, cluster: Cluster, network: Network, client: Client, disks: dict[str, Path]
    ) -> None:
        self.cluster = cluster
        self.network = network
        self.client = client
        self.disks = disks
        """Each node's small disk. Only root can mount them."""
        self.crashes: list[str] = []
        self.claims: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        """Held by the fault that is acting on a process or a link."""

    @classmethod
    @contextlib.contextmanager
    def running(cls, folder: Path) -> Iterator["Rig"]:
        with (
            contextlib.ExitStack() as mounts,
            contextlib.closing(Cluster(folder, servers=len(SERVERS))) as cluster,
            Network(cluster) as network,
        ):
            disks = {name: cluster.home / "nodes" / name for name in NODES if os.geteuid() == 0}
            for disk in disks.values():
                disk.mkdir(0o700, parents=True)
                subprocess.run(
                    ["mount", "-t", "tmpfs", "-o", f"size={_DISK}", "-", disk], check=True
                )
                mounts.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
            network.start_bus()
            for name in SERVICES:
                role = name.partition("-")[0]
                cluster.start(name, "serve", role, env={"VOLERY_URL": network.url_for(name)})
            for name in NODES:
                env = {"VOLERY_URL": network.url_for(name), "VOLERY_MIN_FREE_DISK": _MIN_FREE_DISK}
                cluster.start_node(name, "--label", f"node={name}", cpus=_CPUS, env=env)
            for name in NODES:
                cluster[name].wait_for_log("joined")
            credential = folder / "client.json"
            cluster.credential.model_copy(update={"url": network.url_for(CLIENT)}).write(credential)
            with Client(credential, timeout_s=_PATIENCE_S) as client:
                client.nodes()
                yield cls(cluster, network, client, disks)

    def revive(self, name: str) -> None:
        """Start a process again as a supervisor would: it exits if it finds no bus."""
        service = self.cluster[name]
        for _ in range(_STARTS):
            service.start()
            eventually(lambda: _UP & {*service.events()} or service.process.poll() is not None)
            if _UP & {*service.events()}:
                return
        raise RuntimeError(f"{name} will not start: {service.lines()[-1:]}")

    def revive_crashed(self) -> None:
        """Note and restart whatever has exited through no fault of ours."""
        for name, service in self.cluster.services.items():
            if service.process.poll() is not None and self.claims[name].acquire(blocking=False):
                try:
                    if service.process.poll() is not None:
                        self.crashes.append(f"{name} exited: {service.lines()[-1:]}")
                        self.revive(name)
                finally:
                    self.claims[name].release()

    def tracebacks(self) -> list[str]:
        logs = {name: service.log.read_text() for name, service in self.cluster.services.items()}
        return [f"{name} logged a traceback" for name, log in logs.items() if "Traceback" in log]

    def deaths(self) -> list[Death]:
        logs = (self.cluster[name].log for name in SERVICES if name.startswith("scheduler"))
        lines = (line for log in logs for line in log.read_text().splitlines())
        events = (json.loads(line) for line in lines if '"node is failed"' in line)
        return [
            Death(it["node"], datetime.fromisoformat(it["timestamp"]).timestamp()) for it in events
        ]

    def keepers(self, node: str) -> list[psutil.Process]:
        """The node's keepers, those that have a rank first."""
        found = {}
        for process in self.cluster.node_processes(node):
            with contextlib.suppress(psutil.Error):
                if any("keeper.main" in word for word in process.cmdline()):
                    found[process] = not process.children()
        return sorted(found, key=found.__getitem__)


def freeze_node(cluster: Cluster, node: str) -> list[psutil.Process]:
    """Stop all that runs on a node, and return it. What was paused already is left out."""
    frozen: list[psutil.Process] = []
    for _ in range(_STARTS):  # A process may fork between being listed and being stopped.
        running = [p for p in cluster.node_processes(node) if p not in frozen and _runs(p)]
        if not running:
            break
        processes.send(running, signal.SIGSTOP)
        frozen += running
    return frozen


def _runs(process: psutil.Process) -> bool:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return not processes.is_stopped(process.pid)
    return False

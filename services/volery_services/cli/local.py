"""A whole cluster on this machine: the bus, and each service as a child process."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import structlog

from volery.client import AsyncClient
from volery.errors import VoleryError
from volery.home import CLIENT_CREDENTIAL
from volery.runtime import clock, logs
from volery.runtime.processes import die_with_parent
from volery.spec import JobSpec
from volery.status import NodeState
from volery_services.agent import capacity
from volery_services.bus.config import addresses
from volery_services.bus.server import Server, configure
from volery_services.cli.serving import CONTROL_PLANE, first_failure, in_background
from volery_services.cli.settings import Settings

log = structlog.get_logger()

_WATCH_S = 0.05
_STOP_S = 30
_RESTART_AFTER_S = 5
_READY_S = 120


async def up(home: Path, port: int | None, nodes: int, cpus: float | None) -> None:
    Settings.load(home)  # A mistake is then told once, not by each child.
    credential = configure(home, port)
    share = cpus or max(1, math.floor(capacity.cpus() / max(nodes, 1)))
    control = [[service] for service in CONTROL_PLANE]
    async with _cluster(home, control, _agents(nodes, share), {}) as tasks:
        tasks.append(asyncio.create_task(_announce(home, credential.url, nodes)))
        try:
            await first_failure(tasks)
        finally:
            tasks[-1].cancel()


@contextlib.asynccontextmanager
async def temporary_cluster(home: Path, spec: JobSpec) -> AsyncIterator[None]:
    """A quiet cluster that is just big enough for this job."""
    quiet = {"VOLERY_LOG_LEVEL": os.environ.setdefault("VOLERY_LOG_LEVEL", "error")}
    os.environ.pop("VOLERY_URL", None)
    logs.configure()
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    configure(home, port)
    nodes = spec.nodes or spec.replicas or 1
    cpus = max(capacity.cpus(), round(spec.cpus * (spec.ranks or 1), 3))
    control = [["scheduler", "detector", "store"], *([["topology"]] if nodes > 1 else [])]
    async with _cluster(home, control, _agents(nodes, cpus), quiet):
        yield


@contextlib.asynccontextmanager
async def _cluster(
    home: Path, control: list[list[str]], agents: list[list[str]], env: Mapping[str, str]
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Yield the tasks that fail if the cluster does. Agents stop first, and the bus last."""
    env = {**os.environ, **env, "VOLERY_HOME": str(home)}
    async with contextlib.AsyncExitStack() as stack:
        tasks = []
        for number in range(1, len(addresses(home)) + 1):
            server = await stack.enter_async_context(Server.running(home, number))
            tasks.append(await stack.enter_async_context(in_background("bus", server.watch)))
        for commands, restarts in ((control, True), (agents, False)):
            children = await stack.enter_async_context(_Children(commands, env, restarts))
            tasks.append(await stack.enter_async_context(in_background("up", children.watch)))
        yield tasks


class _Children:
    """Processes that run `volery serve`. A dead node stays dead, as it would in a real cluster."""

    def __init__(self, commands: list[list[str]], env: Mapping[str, str], restarts: bool) -> None:
        self._env = env
        self._restarts = restarts
        self._running: dict[subprocess.Popen[bytes], tuple[list[str], float]] = {}
        for command in commands:
            self._start(command)

    async def __aenter__(self) -> "_Children":
        return self

    async def __aexit__(self, *_: object) -> None:
        for child in self._running:
            child.terminate()
            child.send_signal(signal.SIGCONT)
        give_up_at = clock.now() + _STOP_S
        for child in self._running:
            while child.poll() is None:
                if clock.now() > give_up_at:
                    child.kill()
                await asyncio.sleep(_WATCH_S / 5)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            for child in [child for child in self._running if child.poll() is not None]:
                command, started_at = self._running.pop(child)
                failed_at_once = (
                    child.returncode > 0 and clock.now() - started_at < _RESTART_AFTER_S
                )
                if failed_at_once:
                    raise VoleryError("unavailable", f"the {command[0]} could not start")
                log.warning("a process exited", process=command[0], code=child.returncode)
                if self._restarts:
                    self._start(command)

    def _start(self, command: list[str]) -> None:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "volery_services", "serve", *command],
            stdin=subprocess.DEVNULL,
            env=self._env,
            process_group=0,  # Ctrl-C reaches us alone, so that we can stop them in order.
            preexec_fn=die_with_parent(signal.SIGTERM),
        )
        self._running[child] = (command, clock.now())


def _agents(count: int, cpus: float) -> list[list[str]]:
    shares = ["--cpus", str(cpus), "--memory", f"{capacity.memory_bytes() // max(count, 1)}B"]
    names = (f"node-{number}" for number in range(1, count + 1))
    return [["agent", "--name", n, "--host", n, *shares, "--evict-on-exit"] for n in names]


async def _announce(home: Path, url: str, nodes: int) -> None:
    async with AsyncClient(home / CLIENT_CREDENTIAL, timeout_s=_READY_S) as client:
        absent = (NodeState.FAILED, NodeState.UNREACHABLE)
        while sum(node.state not in absent for node in await client.nodes()) < nodes:  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_S)
    log.info("the cluster is up; try `volery run -- hostname`", url=url, nodes=nodes)
    await asyncio.Future()

"""Starts the parts of a cluster in order, watches them, and stops them in the reverse order."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog
import uvloop

from volery.errors import VoleryError
from volery.runtime import clock, logs, service_health
from volery.runtime.child import Child
from volery.runtime.processes import stop_signals
from volery.runtime.service_health import ServiceHealth

log = structlog.get_logger()

_STOP_S = 30
_START_S = 5


class ChildCommand(NamedTuple):
    name: str
    argv: list[str]
    env: Mapping[str, str]
    """Environment variables for this process alone."""
    restarts: bool


class Supervisor(contextlib.AsyncExitStack):
    """On exit, it stops what was started last and waits for it, and then goes on backwards."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: list[asyncio.Task[None]] = []

    def start(
        self, name: str, *parts: Callable[[], Awaitable[None]], health: ServiceHealth | None = None
    ) -> None:
        """Run each part as a task with `name` in its log lines. They will be stopped together."""

        async def run(part: Callable[[], Awaitable[None]]) -> None:
            structlog.contextvars.bind_contextvars(service=name)
            service_health.current.set(health)
            await part()

        async def stop() -> None:
            if health:
                health.not_ready_reason = "it is stopping"
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        # In a task group, one failure would stop the others at once, and so out of order.
        tasks = [asyncio.create_task(run(part)) for part in parts]
        self._tasks += tasks
        self.push_async_callback(stop)

    async def start_bus(self, home: Path, number: int, health: ServiceHealth | None = None) -> None:
        """Start a nats-server, and return once it takes clients."""
        from volery_services.bus.server import Server

        server = await self.enter_async_context(Server.running(home, number))
        self.start("bus", server.watch, health=health)

    def start_processes(self, commands: list[ChildCommand], env: Mapping[str, str]) -> None:
        """Start child processes with the environment `env`. They will be stopped together."""
        self.start("up", *(partial(_keep_running, command, env) for command in commands))

    async def wait_for_any(self) -> None:
        """Return when any part returns, or raise its error."""
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()


async def _keep_running(command: ChildCommand, env: Mapping[str, str]) -> None:
    """Run the command until cancelled. Raise if it fails within its first few seconds."""
    while True:
        child, started_at = Child(command.argv, {**env, **command.env}, signal.SIGTERM), clock.now()
        try:
            code = await child.exit_code()
        finally:
            await child.stop(signal.SIGTERM, _STOP_S)
        if code > 0 and clock.now() - started_at < _START_S:
            raise VoleryError("unavailable", f"the {command.name} could not start")
        log.warning("a process exited", process=command.name, code=code)
        if not command.restarts:
            await asyncio.Future()  # Returning would stop the rest of the cluster.


def until_stopped(work: Coroutine[None, None, None]) -> None:
    """Run `work` until it ends. The first stop signal cancels it, and its clean-up is awaited."""

    async def main() -> None:
        task = asyncio.create_task(work)
        for number in stop_signals():
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    logs.configure()
    loop = uvloop.new_event_loop()
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(main())

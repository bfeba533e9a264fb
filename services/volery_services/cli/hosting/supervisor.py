"""Starts the parts of a cluster in order, watches them, and stops them in the reverse order."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from typing import NamedTuple

import structlog
import uvloop

from volery.errors import VoleryError
from volery.runtime import clock, logs, vitals
from volery.runtime.child import Child
from volery.runtime.processes import stop_signals
from volery.runtime.vitals import Vitals

log = structlog.get_logger()

_STOP_S = 30
_START_S = 5


class ServeCommand(NamedTuple):
    """A process that runs `volery serve`."""

    arguments: list[str]
    env: Mapping[str, str]
    restarts: bool


class Supervisor(contextlib.AsyncExitStack):
    """On leaving, it stops the part that started last and waits for it, then the one before."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: list[asyncio.Task[None]] = []

    def start(
        self, name: str, work: Callable[[], Awaitable[None]], health: Vitals | None = None
    ) -> None:
        """Run `work` in this process, with `name` in its log lines."""

        async def run() -> None:
            structlog.contextvars.bind_contextvars(service=name)
            vitals.current.set(health)
            await work()

        async def stop() -> None:
            if health:
                health.awaited = "it is stopping"
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        self._tasks.append(task := asyncio.create_task(run()))
        self.push_async_callback(stop)

    async def start_bus(self, home: Path, number: int, health: Vitals | None = None) -> None:
        """Start a nats-server, and return once it takes clients."""
        from volery_services.bus.server import Server

        server = await self.enter_async_context(Server.running(home, number))
        self.start("bus", server.watch, health)

    def start_processes(self, commands: list[ServeCommand]) -> None:
        """Start child processes, which are later stopped all at once."""

        async def run() -> None:
            async with asyncio.TaskGroup() as group:
                for command in commands:
                    group.create_task(_keep_running(command))
                await asyncio.Future()

        self.start("up", run)

    async def until_a_part_ends(self) -> None:
        """Return when any part returns, or raise its error."""
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()


async def _keep_running(command: ServeCommand) -> None:
    argv = [sys.executable, "-P", "-m", "volery_services", "serve", *command.arguments]
    while True:
        child, started_at = Child(argv, command.env, signal.SIGTERM), clock.now()
        try:
            code = await child.exit_code()
        finally:
            await child.stop(signal.SIGTERM, _STOP_S)
        if code > 0 and clock.now() - started_at < _START_S:
            raise VoleryError("unavailable", f"the {command.arguments[0]} could not start")
        log.warning("a process exited", process=command.arguments[0], code=code)
        if not command.restarts:
            return


def until_stopped(work: Coroutine[None, None, None]) -> None:
    """Run `work`. Ctrl-C and SIGTERM cancel it once, and then its clean-up is waited for."""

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

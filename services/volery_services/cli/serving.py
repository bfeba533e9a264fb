"""Runs several services in one process, and stops them in a safe order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from pathlib import Path

import structlog
import uvloop

from volery.bus import Bus
from volery.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery.runtime import logs
from volery.runtime.processes import stop_signals
from volery_services.cli.agent import NodeOptions, agent_runner
from volery_services.cli.settings import Settings

log = structlog.get_logger()

Runner = Callable[[Bus], Awaitable[None]]

CONTROL_PLANE = ("scheduler", "detector", "store", "topology")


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


async def serve(home: Path, services: set[str], node: NodeOptions, server: int) -> None:
    settings = Settings.load(home)
    # All imports come first: a slow one would stall the services that had already started.
    runners = {
        name: _runner(name, home, settings, node)
        for name in (*CONTROL_PLANE, "agent")
        if name in services
    }
    async with contextlib.AsyncExitStack() as stack:
        tasks = []
        if "bus" in services:
            from volery_services.bus.server import Server

            bus = await stack.enter_async_context(Server.running(home, server))
            tasks.append(await stack.enter_async_context(in_background("bus", bus.watch)))
        for name, runner in runners.items():
            credential = home / (AGENT_CREDENTIAL if name == "agent" else SERVICE_CREDENTIAL)
            connection = await Bus.connect(Credential.load(credential), name)
            await stack.enter_async_context(connection)
            work = partial(runner, connection)
            tasks.append(await stack.enter_async_context(in_background(name, work)))
            log.info("started", service=name)
        await first_failure(tasks)


@contextlib.asynccontextmanager
async def in_background(
    service: str, work: Callable[[], Awaitable[None]]
) -> AsyncIterator[asyncio.Task[None]]:
    """Unlike a task group's, these end one after another: the last to start is the first."""

    async def named() -> None:
        structlog.contextvars.bind_contextvars(service=service)
        await work()

    task = asyncio.create_task(named())
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def first_failure(tasks: list[asyncio.Task[None]]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def _runner(name: str, home: Path, settings: Settings, node: NodeOptions) -> Runner:
    match name:
        case "scheduler":
            from volery_services.scheduler import service as scheduler
            from volery_services.scheduler.policy import Policy
            from volery_services.scheduler.rules import Rules

            rules = Rules(
                timing=settings.timing,
                policy=Policy.parse(settings.policy),
                age_step_s=settings.age_step.total_seconds(),
                usage_half_life_s=settings.usage_half_life.total_seconds(),
                shares=settings.shares,
                keep_jobs_s=settings.keep_jobs.total_seconds(),
                keep_jobs_count=settings.keep_jobs_count,
                forget_nodes_s=settings.forget_nodes.total_seconds(),
                move_after_s=settings.move_after.total_seconds(),
            )
            return lambda bus: scheduler.run(bus, home, rules, settings.snapshot_after)
        case "detector":
            from volery_services.detector import service as detector

            return detector.run
        case "store":
            from volery_services.store import service as store
            from volery_services.store.catalogue import Terms

            terms = Terms(
                size=settings.file_store_size,
                quota=settings.file_quota,
                keep_s=settings.keep_files.total_seconds(),
                min_free_disk=settings.min_free_disk,
            )
            size, keep_s = int(settings.output_store_size), settings.keep_output.total_seconds()
            return lambda bus: store.run(bus, size, keep_s, terms, home / "bus")
        case "topology":
            from volery_services.topology import service as topology

            return topology.run
    return agent_runner(home, settings, node)

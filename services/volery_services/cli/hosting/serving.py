"""Runs several services in one process, and stops them in a safe order."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog
import uvloop

from volery.errors import VoleryError
from volery.runtime import logs, vitals
from volery.runtime.health import serving_health
from volery.runtime.listening import Address
from volery.runtime.processes import stop_signals
from volery.runtime.vitals import Vitals
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential, credential_file
from volery_services.cli.hosting.agent import NodeOptions, agent_runner
from volery_services.cli.hosting.settings import Settings

log = structlog.get_logger()

Runner = Callable[[Bus], Awaitable[None]]

CONTROL_PLANE = ("scheduler", "detector", "store", "topology")

_REDIAL_S = 0.2


class Listeners(NamedTuple):
    health: Address | None
    dashboard: Address
    dashboard_url: str | None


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


async def serve(
    home: Path, services: set[str], node: NodeOptions, server: int, listeners: Listeners
) -> None:
    settings = Settings.load(home)
    # All imports come first: a slow one would stall the services that had already started.
    runners = {
        name: _runner(name, home, settings, node, listeners)
        for name in (*CONTROL_PLANE, "dashboard", "agent")
        if name in services
    }
    health = {name: Vitals() for name in sorted(services)}
    async with contextlib.AsyncExitStack() as stack:
        if listeners.health:
            await stack.enter_async_context(serving_health(listeners.health, health))

        async def start(name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
            return await stack.enter_async_context(in_background(name, work, health[name]))

        tasks = []
        if "bus" in services:
            from volery_services.bus import checkup
            from volery_services.bus.server import Server

            bus = await stack.enter_async_context(Server.running(home, server))
            tasks.append(await start("bus", bus.watch))
            if listeners.health:
                tasks.append(await start("bus", partial(checkup.run, home, server)))
        for name, runner in runners.items():
            connection = await _connect(home, name, health[name] if listeners.health else None)
            await stack.enter_async_context(connection)
            tasks.append(await start(name, partial(_run_on, connection, runner)))
            log.info("started", service=name)
        await first_failure(tasks)


async def _connect(home: Path, name: str, probed: Vitals | None) -> Bus:
    """A service that is probed can say what it waits for, and so it waits for an absent bus."""
    credential = credential_file(AGENT_CREDENTIAL if name == "agent" else SERVICE_CREDENTIAL, home)
    while True:
        try:
            return await Bus.connect(Credential.load(credential), name)
        except VoleryError as error:
            if probed is None or error.code != "unavailable":
                raise
            if probed.awaited != error.message:
                log.warning("waiting for the bus", service=name, cause=error.message)
            probed.awaited = error.message
            await asyncio.sleep(_REDIAL_S)


async def _run_on(bus: Bus, runner: Runner) -> None:
    if reported := vitals.current.get():
        reported.bus, reported.awaited = bus, "it is starting"
    await runner(bus)


@contextlib.asynccontextmanager
async def in_background(
    service: str, work: Callable[[], Awaitable[None]], reported: Vitals | None = None
) -> AsyncIterator[asyncio.Task[None]]:
    """Unlike a task group's, these end one after another: the last to start is the first."""

    async def named() -> None:
        structlog.contextvars.bind_contextvars(service=service)
        vitals.current.set(reported)
        await work()

    task = asyncio.create_task(named())
    try:
        yield task
    finally:
        if reported:
            reported.awaited = "it is stopping"
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def first_failure(tasks: list[asyncio.Task[None]]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def _seconds(span: timedelta | None) -> float:
    return math.inf if span is None else span.total_seconds()


def _runner(
    name: str, home: Path, settings: Settings, node: NodeOptions, listeners: Listeners
) -> Runner:
    match name:
        case "scheduler":
            from volery_services.scheduler.shell import service as scheduler
            from volery_services.scheduler.state.policy import Policy
            from volery_services.scheduler.state.rules import Rules

            rules = Rules(
                timing=settings.timing,
                policy=Policy.parse(settings.policy),
                age_step_s=settings.age_step.total_seconds(),
                usage_half_life_s=settings.usage_half_life.total_seconds(),
                shares=settings.shares,
                keep_jobs_s=_seconds(settings.keep_jobs),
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
                keep_s=_seconds(settings.keep_files),
                min_free_disk=settings.min_free_disk,
            )
            size, keep_s = int(settings.output_store_size), _seconds(settings.keep_output)
            return lambda bus: store.run(bus, size, keep_s, terms, home / "bus")
        case "topology":
            from volery_services.topology import service as topology

            return topology.run
        case "dashboard":
            from volery_services.dashboard import service as dashboard

            return lambda bus: dashboard.run(bus, listeners.dashboard, listeners.dashboard_url)
    return agent_runner(home, settings, node)

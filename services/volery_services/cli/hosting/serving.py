"""`volery serve`: runs the named services in this process."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from volery.errors import VoleryError
from volery.runtime import service_health
from volery.runtime.listening import Address
from volery.runtime.service_health import ServiceHealth
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential, credential_file
from volery_services.cli.hosting.settings import NodeOptions, Settings
from volery_services.cli.hosting.supervisor import Supervisor

log = structlog.get_logger()

Runner = Callable[[Bus], Awaitable[None]]

CONTROL_PLANE = ("scheduler", "detector", "store", "topology")

_RECONNECT_DELAY_S = 0.2


class Listeners(NamedTuple):
    health: Address | None
    dashboard: Address
    dashboard_url: str | None


async def serve(
    home: Path, services: set[str], node: NodeOptions, server: int, listeners: Listeners
) -> None:
    """Run the services until one of them fails, or until cancelled."""
    settings = Settings.load(home)
    # All imports come first: a slow one would stall the services that had already started.
    runners = {
        name: _runner(name, home, settings, node, listeners)
        for name in (*CONTROL_PLANE, "dashboard", "agent")
        if name in services
    }
    health = {name: ServiceHealth() for name in sorted(services)}
    async with Supervisor() as supervisor:
        if listeners.health:
            from volery.runtime.health_server import serving_health

            await supervisor.enter_async_context(serving_health(listeners.health, health))
        if "bus" in services:
            await supervisor.start_bus(home, server, health["bus"])
            if listeners.health:
                from volery_services.bus import checkup

                supervisor.start("bus", partial(checkup.run, home, server), health=health["bus"])
        for name, runner in runners.items():
            probed = health[name] if listeners.health else None
            connection = await _connect(home, name, node, probed)
            await supervisor.enter_async_context(connection)
            supervisor.start(name, partial(_run_on, connection, runner), health=health[name])
            log.info("started", service=name)
        await supervisor.wait_for_any()


async def _connect(home: Path, name: str, node: NodeOptions, health: ServiceHealth | None) -> Bus:
    """Connect a service to the bus. If probes can report its `health`, wait for an absent bus."""
    credential = credential_file(AGENT_CREDENTIAL if name == "agent" else SERVICE_CREDENTIAL, home)
    while True:
        try:
            return await Bus.connect(Credential.load(credential), name)
        except VoleryError as error:
            if name == "agent" and error.code == "unavailable":
                from volery_services.cli.hosting.agent import must_start_without_bus

                if must_start_without_bus(home, node, login := Credential.load(credential)):
                    log.warning("starting without the bus", service=name, cause=error.message)
                    return Bus.connect_in_background(login, name)
            if health is None or error.code != "unavailable":
                raise
            if health.not_ready_reason != error.message:
                log.warning("waiting for the bus", service=name, cause=error.message)
            health.not_ready_reason = error.message
            await asyncio.sleep(_RECONNECT_DELAY_S)


async def _run_on(bus: Bus, runner: Runner) -> None:
    if health := service_health.current.get():
        health.bus, health.not_ready_reason = bus, "it is starting"
    await runner(bus)


def _seconds(span: timedelta | None) -> float:
    return math.inf if span is None else span.total_seconds()


def _runner(
    name: str, home: Path, settings: Settings, node: NodeOptions, listeners: Listeners
) -> Runner:
    """Import one service, and return the function that runs it with its settings."""
    match name:
        case "scheduler":
            from volery_services.scheduler.shell import service as scheduler
            from volery_services.scheduler.state.policy import Policy
            from volery_services.scheduler.state.rules import Rules

            rules = Rules(
                timing=settings.timing,
                max_outage_s=settings.max_outage.total_seconds(),
                policy=Policy.parse(settings.policy),
                age_step_s=settings.age_step.total_seconds(),
                usage_half_life_s=settings.usage_half_life.total_seconds(),
                shares=settings.shares,
                pools=settings.pools,
                keep_jobs_s=_seconds(settings.keep_jobs),
                keep_jobs_count=settings.keep_jobs_count,
                changes_bytes=settings.changes_size,
                audit_bytes=settings.audit_size,
                forget_nodes_s=settings.forget_nodes.total_seconds(),
                move_after_s=settings.move_after.total_seconds(),
            )
            return lambda bus: scheduler.run(bus, home, rules, settings.snapshot_after)
        case "detector":
            from volery_services.detector import service as detector

            return detector.run
        case "store":
            from volery_services.store import service as store
            from volery_services.store.catalogue import RetentionSettings

            terms = RetentionSettings(
                size=settings.file_store_size,
                quota=settings.file_quota,
                keep_s=_seconds(settings.keep_files),
                min_free_disk=settings.min_free_disk,
            )
            size, keep_s = int(settings.output_store_size), _seconds(settings.keep_output)
            return lambda bus: store.run(bus, size, keep_s, terms, settings.bucket)
        case "topology":
            from volery_services.topology import service as topology

            return topology.run
        case "dashboard":
            from volery_services.dashboard import service as dashboard

            return lambda bus: dashboard.run(bus, listeners.dashboard, listeners.dashboard_url)
    from volery_services.cli.hosting.agent import AgentLauncher

    return AgentLauncher(home, settings, node).run

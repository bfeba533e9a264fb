"""Runs the health checks of the node and of services' replicas, each under a keeper."""

import asyncio
import contextlib
import math
import shutil
from collections.abc import Callable
from pathlib import Path

import structlog

from volery.errors import VoleryError
from volery.messages.protocol import DETAIL_CHARACTERS, Cause
from volery.runtime import clock
from volery.units import Size
from volery_services.agent.keeper.launch import LaunchSpec
from volery_services.agent.launch import launch_specs
from volery_services.agent.node import unstored
from volery_services.agent.node.load import LoadMeter
from volery_services.agent.pool import environment, helper_commands
from volery_services.agent.pool.keeper_handle import KeeperHandle
from volery_services.agent.pool.keeper_pool import KeeperPool
from volery_services.agent.runner.context import NodeContext
from volery_services.agent.settings import AgentSettings
from volery_services.agent.streams import commands

log = structlog.get_logger()

_FAILED_CHECKS_TO_RESTART = 3
_SHORTEST_TIMEOUT_S = 10.0
_WHILE_STARTING_S = 0.5
_FREE_CACHE_S = 0.5


async def keep_checking(node: NodeContext) -> None:
    """Periodically check the node's health, and maintain its keeper pool and its disk."""
    settings, interval_s = node.settings, node.settings.health_interval_s
    disk = node.stager.disk
    disk.roots = lambda: filter(None, (settings.folder, node.work_folders.folder))
    freeing = unstored.keep_disk_free(
        disk.roots, settings.min_free_disk, lambda: node.pool.is_busy, disk.free_cache
    )
    for work in (freeing, _keep_cache_out_of_the_way(node)):
        node.group.create_task(work)
    checks, meter, was_refused = HealthChecks(node.pool, settings), LoadMeter(clock.now()), False
    while True:
        if (refusal := node.bus.refusal) and not was_refused:
            log.error("the bus refuses this node", cause=refusal.message)
        was_refused = refusal is not None
        node.pool.maintain()
        await _free_cache(node)
        load = await asyncio.to_thread(meter.sample, clock.now())
        problem = await checks.node_problem(node.work_folders.folder)
        problem = await node.pool.cleaner.problem() or problem
        if (fault := node.last_fault) and clock.now() - fault[1] < interval_s:
            problem = problem or fault[0]
        node.core.on_node_health(problem, load >= settings.overload_at, clock.now())
        node.core.on_cached(node.stager.cached, clock.now())
        node.wakeup.set()
        await asyncio.sleep(interval_s)


async def _keep_cache_out_of_the_way(node: NodeContext) -> None:
    """Evict the cache as tasks fill the disk, which they can do well within a health interval."""
    await node.stager.cache.remove_garbage()
    while True:
        await asyncio.sleep(_FREE_CACHE_S)
        await _free_cache(node)


async def _free_cache(node: NodeContext) -> None:
    for root in (disk := node.stager.disk).roots():
        with contextlib.suppress(OSError):
            await disk.free_cache(root, node.settings.min_free_disk)


class HealthChecks:
    def __init__(self, pool: KeeperPool, settings: AgentSettings) -> None:
        self._pool = pool
        self._settings = settings

    async def node_problem(self, work_folders: Path | None) -> str | None:
        """Return why the node should take no work, or None if it is healthy."""
        settings = self._settings
        try:
            disks = [settings.folder, *([work_folders.parent] if work_folders else [])]
            if min(shutil.disk_usage(folder).free for folder in disks) < settings.min_free_disk:
                return f"its disk is full: under {Size(settings.min_free_disk)} is free"
            if settings.health_command:
                command, interval_s = settings.health_command, settings.health_interval_s
                if failure := await self._run(command, None, interval_s):
                    return f"its health command {failure}"[:DETAIL_CHARACTERS]
        except OSError as error:
            return f"its checks cannot run: {error.strerror}"
        return None

    async def watch_replica(
        self,
        check: launch_specs.HealthCheck,
        keeper: KeeperHandle,
        rank: LaunchSpec,
        report: Callable[[bool], None],
    ) -> str:
        """Pass each check's result to `report`. Return the reason once a restart is due."""
        failures, starting_until = 0, clock.now() + check.start_s
        while True:
            is_starting = clock.now() < starting_until
            longest_s = _WHILE_STARTING_S if is_starting else math.inf
            await asyncio.sleep(min(check.interval_s, longest_s))
            try:
                if rank.container:
                    failure = await _run_in_container(check, keeper, rank)
                else:
                    failure = await self._run(check.command, rank, check.interval_s)
            except (OSError, VoleryError):
                continue  # A pause, or a fault of the node, says nothing about the replica.
            report(failure is None)
            if failure is None:
                failures, starting_until = 0, 0
            elif not is_starting and (failures := failures + 1) >= _FAILED_CHECKS_TO_RESTART:
                return f"its health command {failure}"[:DETAIL_CHARACTERS]

    async def _run(self, command: str, rank: LaunchSpec | None, interval_s: float) -> str | None:
        """Run a check in the environment of `rank`, or of the node. Return how it failed, if so."""
        timeout_s = max(interval_s, _SHORTEST_TIMEOUT_S)
        cwd = rank.cwd if rank else "/"
        env = rank.env if rank else {**environment.of_node(), "VOLERY_NODE": self._settings.name}
        spec = helper_commands.launch_spec(["/bin/sh", "-c", command], cwd, env, timeout_s)
        if rank:
            spec.ids, spec.sandbox, spec.mounts = rank.ids, rank.sandbox, rank.mounts
            spec.limits, spec.secrets = rank.limits, rank.secrets
        end, output = await helper_commands.run(self._pool, spec)
        if end.cause is Cause.TIME_LIMIT:
            return f"took over {timeout_s:g} s"
        return _failure(end.exit_code, output or end.detail)


async def _run_in_container(
    check: launch_specs.HealthCheck, keeper: KeeperHandle, rank: LaunchSpec
) -> str | None:
    """Run a check as `exec` would, since only that sees what the replica wrote over its image."""
    timeout_s = max(check.interval_s, _SHORTEST_TIMEOUT_S)
    if not (
        done := await commands.run(keeper, rank.id, ["/bin/sh", "-c", check.command], timeout_s)
    ):
        return f"took over {timeout_s:g} s"
    end, output = done
    if masker := rank.masker():  # The part that it holds back may be the start of a secret.
        output = masker.feed(output)
    return _failure(end.exit_code, output.decode(errors="replace") or end.detail)


def _failure(exit_code: int | None, message: str) -> str | None:
    if exit_code == 0:
        return None
    words = message.split()
    return f"exited with code {exit_code}" + (f": {' '.join(words)}" if words else "")

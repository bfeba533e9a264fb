"""Checks on the node and on replicas of services. Health commands run under keepers too."""

import asyncio
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from volery.messages.protocol import DETAIL_CHARACTERS, Cause
from volery.runtime import clock
from volery.units import Size
from volery_services.agent.launch import launch_specs
from volery_services.agent.pool import helper_commands
from volery_services.agent.pool.keeper_handle import Order
from volery_services.agent.pool.keeper_pool import Pool
from volery_services.agent.settings import AgentSettings

_FAILED_CHECKS_TO_RESTART = 3
_SHORTEST_TIMEOUT_S = 10.0
_WHILE_STARTING_S = 0.5


class Checks:
    def __init__(self, pool: Pool, settings: AgentSettings) -> None:
        self._pool = pool
        self._settings = settings

    async def node_problem(self, premises: Path | None) -> str | None:
        settings = self._settings
        try:
            disks = [settings.folder, *([premises.parent] if premises else [])]
            if min(shutil.disk_usage(folder).free for folder in disks) < settings.min_free_disk:
                return f"its disk is full: under {Size(settings.min_free_disk)} is free"
            if settings.health_command:
                command, interval_s = settings.health_command, settings.health_interval_s
                if complaint := await self._run(command, None, interval_s):
                    return f"its health command {complaint}"[:DETAIL_CHARACTERS]
        except OSError as error:
            return f"its checks cannot run: {error.strerror}"
        return None

    def is_overloaded(self) -> bool:
        return os.getloadavg()[0] / (os.cpu_count() or 1) >= self._settings.overload_at

    async def watch_replica(
        self, check: launch_specs.HealthCheck, beside: Order, tell: Callable[[bool], None]
    ) -> str:
        """Tell each result, and return with the complaint once the replica should be restarted."""
        failures, starting_until = 0, clock.now() + check.start_s
        while True:
            is_starting = clock.now() < starting_until
            await asyncio.sleep(
                min(check.interval_s, _WHILE_STARTING_S if is_starting else math.inf)
            )
            try:
                complaint = await self._run(check.command, beside, check.interval_s)
            except OSError:
                continue  # The node's trouble says nothing about the replica.
            tell(complaint is None)
            if complaint is None:
                failures, starting_until = 0, 0
            elif not is_starting and (failures := failures + 1) >= _FAILED_CHECKS_TO_RESTART:
                return f"its health command {complaint}"[:DETAIL_CHARACTERS]

    async def _run(self, command: str, beside: Order | None, interval_s: float) -> str | None:
        """None if the command succeeds, else what it did."""
        timeout_s = max(interval_s, _SHORTEST_TIMEOUT_S)
        errand = launch_specs.for_check(command, beside, timeout_s, self._settings)
        end, output = await helper_commands.run(self._pool, errand)
        said = (output or end.detail).split()
        if end.cause is Cause.TIME_LIMIT:
            return f"took over {timeout_s:g} s"
        if end.exit_code == 0:
            return None
        return f"exited with code {end.exit_code}" + (f": {' '.join(said)}" if said else "")

"""Finds a rank's processes without the help of its keeper, which has died or hangs."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Container, Iterable

import psutil

from volery_services.agent.isolation import cgroups
from volery_services.agent.keeper.protocol import MARKER
from volery_services.agent.pool.keeper_handle import KeeperHandle

_PASS_S = 0.02


async def kill_strays(keeper: KeeperHandle, live_keepers: Container[int]) -> None:
    """Kill the processes that a dead keeper has left, and return once they are all gone."""
    while True:
        suspects = await asyncio.to_thread(_orphans_of, keeper)
        if not (strays := [process for process in suspects if process.pid not in live_keepers]):
            return
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                stray.kill()
        await asyncio.to_thread(psutil.wait_procs, strays, _PASS_S)


def processes_of(keepers: Iterable[KeeperHandle]) -> dict[KeeperHandle, set[psutil.Process]]:
    """Return each keeper's rank's processes, found by cgroup, parent or `VOLERY_MARKER`."""
    specs = {keeper: spec for keeper in keepers if (spec := keeper.spec)}
    by_marker = {marker: it for it, spec in specs.items() for marker in spec.task_ids}
    by_pid = {pid: it for it, spec in specs.items() for pid in cgroups.members(spec.cgroup)}
    by_parent = {pid: it for it in specs if (pid := it.pid)}
    found: defaultdict[KeeperHandle, list[psutil.Process]] = defaultdict(list)
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            children[parent := process.ppid()].append(process)
            keeper = by_pid.get(process.pid) or by_parent.get(parent)
            if keeper := keeper or by_marker.get(process.environ().get(MARKER, "")):
                found[keeper].append(process)
    for processes in found.values():
        for process in processes:
            processes += children.pop(process.pid, ())
    # The keeper itself may still be in its rank's cgroup.
    return {it: {p for p in found[it] if p.pid != specs[it].keeper_pid} for it in found}


def _orphans_of(keeper: KeeperHandle) -> set[psutil.Process]:
    """Return the rank's processes, and all orphans that this agent has got as a subreaper."""
    found = processes_of([keeper]).get(keeper, set())
    for child in psutil.Process().children():
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(child.pid) != os.getsid(0):
                found.add(child)
    return found

"""Finds a rank's processes without its keeper, which has died or hangs."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterable

import psutil

from volery_services.agent.isolation import cgroups
from volery_services.agent.keeper.files import MARKER
from volery_services.agent.pool.keeper_handle import Slot

"""Set to a value that only one order has, so that its strays can be told from all else."""

_PASS_S = 0.02


async def kill_strays(slot: Slot, keepers: Container[int]) -> None:
    """Return once they are all gone. `keepers` are the children that are not strays."""
    while True:
        suspects = await asyncio.to_thread(_find, slot)
        if not (strays := [process for process in suspects if process.pid not in keepers]):
            return
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                stray.kill()
        await asyncio.to_thread(psutil.wait_procs, strays, _PASS_S)


def processes_of(slots: Collection[Slot]) -> dict[str, set[psutil.Process]]:
    """By order: those in its cgroup, below its keeper or with its marker, and their descendants."""
    orders = {slot.order["id"]: (slot.order, slot.keeper) for slot in slots if slot.order}
    marked = {marker: ids[0] for slot in slots if (ids := slot.ids) for marker in ids}
    members = {pid: key for key, (it, _) in orders.items() for pid in cgroups.members(it["cgroup"])}
    keepers = {keeper: key for key, (_, keeper) in orders.items() if keeper}
    found: defaultdict[str, set[psutil.Process]] = defaultdict(set)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            key = members.get(process.pid) or keepers.get(process.ppid())
            if (key := key or marked.get(process.environ().get(MARKER, ""), "")) in orders:
                found[key] |= {process, *process.children(recursive=True)}
    for key, processes in found.items():  # A keeper waits in its rank's cgroup.
        processes -= {process for process in processes if process.pid == orders[key][0]["keeper"]}
    return dict(found)


def suspend(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()


def _find(slot: Slot) -> set[psutil.Process]:
    """Also the orphans that came to us as subreaper. Those of an adopted keeper go to init."""
    found = set().union(*processes_of([slot]).values())
    for child in psutil.Process().children():
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(child.pid) != os.getsid(0):
                found.add(child)
    return found

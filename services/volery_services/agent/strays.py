"""Finds a rank's processes without its keeper, which has died or hangs."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Container, Iterable

import psutil

from volery_services.agent.orders import MARKER

_PASS_S = 0.02


async def kill_strays(marker: str, keepers: Container[int]) -> None:
    """Return once they are all gone. `keepers` are the children that are not strays."""
    while True:
        suspects = await asyncio.to_thread(_find, marker)
        if not (strays := [process for process in suspects if process.pid not in keepers]):
            return
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                stray.kill()
        await asyncio.to_thread(psutil.wait_procs, strays, _PASS_S)


def marked_with(markers: Container[str]) -> dict[str, set[psutil.Process]]:
    """The processes that carry each of the markers, and their descendants."""
    found: defaultdict[str, set[psutil.Process]] = defaultdict(set)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if (marker := process.environ().get(MARKER, "")) in markers:
                found[marker] |= {process, *process.children(recursive=True)}
    return dict(found)


def suspend(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()


def _find(marker: str) -> set[psutil.Process]:
    """The orphans that came to us as subreaper, and those that carry the rank's marker.

    The orphans of an adopted keeper go to init instead, so only the marker can show them to be
    descendants of this node's agent.
    """
    found = marked_with({marker}).get(marker, set())
    for child in psutil.Process().children():
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(child.pid) != os.getsid(0):
                found.add(child)
    return found

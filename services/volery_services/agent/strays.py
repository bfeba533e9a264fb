"""Kills what is left of a rank whose keeper has died."""

import asyncio
import contextlib
import os
from collections.abc import Container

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


def _find(marker: str) -> list[psutil.Process]:
    """The orphans that came to us as subreaper, and those that carry the rank's marker.

    The orphans of an adopted keeper go to init instead, so only the marker can show them to be
    descendants of this node's agent.
    """
    found, own_session = set(), os.getsid(0)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            process = psutil.Process(pid)
            is_orphan = process.ppid() == os.getpid() and os.getsid(pid) != own_session
            if is_orphan or process.environ().get(MARKER) == marker:
                found.add(process)
                found.update(() if is_orphan else process.children(recursive=True))
    return list(found)

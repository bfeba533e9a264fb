"""Counts Volery's own copies against a node's disks, so that they leave `min_free_disk` free."""

import asyncio
import contextlib
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from volery_services.agent.files.cache import Cache


class Disk:
    def __init__(self, cache: Cache, min_free: int) -> None:
        self._cache = cache
        self._floor = min_free + min_free // 8
        """Copies stop a little early, so that a task's first bytes do not fill the disk."""
        self._reserved: Counter[int] = Counter()
        self._deciding = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def room_if_any(self, folder: Path, size: int) -> AsyncIterator[bool]:
        """Reserve room in the folder if there is some now, and yield whether there was."""
        device = _device(folder)
        free = shutil.disk_usage(folder).free - self._floor - self._reserved[device]
        self._reserved[device] += (taken := size if size <= free else 0)
        try:
            yield size <= free
        finally:
            self._reserved[device] -= taken


def _device(folder: Path) -> int:
    return folder.stat().st_dev

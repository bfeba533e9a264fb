"""Tells the monitor how full a store is."""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from volery.messages import subjects
from volery.messages.overview import Use
from volery.transport.bus import Bus
from volery.wire import Message

LEVELS = subjects.internal("level")
LEVEL_EVERY_S = 2.0


class Level(Message):
    """How full a store is, as one process sees it."""

    store: str
    source: str
    use: Use


async def announce_level(bus: Bus, store: str, measure: Callable[[], Use | None]) -> None:
    """Until cancelled."""
    source = secrets.token_hex(4)
    while True:
        if use := measure():
            await bus.publish(LEVELS, Level(store=store, source=source, use=use))
        await asyncio.sleep(LEVEL_EVERY_S)


async def announce_disk(bus: Bus, folder: Path) -> None:
    """For the process that runs beside a nats-server, and so sees its disk."""

    def measure() -> Use | None:
        with contextlib.suppress(OSError):
            _, used, free = shutil.disk_usage(folder)
            return Use(used=used, total=used + free)
        return None

    await announce_level(bus, "disk", measure)

"""Publishes how full the stores and the bus's disk are, for the dashboard's monitor."""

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
_PUBLISH_EVERY_S = 2.0


class FillLevel(Message):
    """How full a store is. `source` is a random id of the process that measured it."""

    store: str
    source: str
    use: Use


async def announce_level(bus: Bus, store: str, measure: Callable[[], Use | None]) -> None:
    """Publish what `measure` returns every few seconds, until cancelled."""
    source = secrets.token_hex(4)
    while True:
        if use := measure():
            await bus.publish(LEVELS, FillLevel(store=store, source=source, use=use))
        await asyncio.sleep(_PUBLISH_EVERY_S)


async def announce_disk(bus: Bus, folder: Path) -> None:
    """Publish the use of the disk that holds `folder`, which is nats-server's, until cancelled."""

    def measure() -> Use | None:
        with contextlib.suppress(OSError):
            _, used, free = shutil.disk_usage(folder)
            return Use(used=used, total=used + free)
        return None

    await announce_level(bus, "disk", measure)

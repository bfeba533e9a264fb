"""The dashboard: the page, and the monitor whose figures and alerts it shows."""

import asyncio

from volery.bus import Bus
from volery.runtime import vitals
from volery.runtime.listening import Address, listen


async def run(bus: Bus, address: Address, url: str | None) -> None:
    with listen(address, "--dashboard"), vitals.ready_unless(lambda: None):
        await asyncio.Future()

"""Downloads snapshots from the topology service, once for a client or repeatedly for a service."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages.topology import PAGES, VERSIONS, NewVersion, Page, PageRequest
from volery.topology.measurements import Measurements
from volery.topology.snapshot import Topology
from volery.topology.table import DistanceTable
from volery.transport.bus import Bus
from volery.wire import decode

Ask = Callable[[PageRequest], Awaitable[Page]]

_MAX_ATTEMPTS = 3
_PAGE_TIMEOUT_S = 2.0


async def fetch(ask: Ask) -> Topology:
    """Get the newest snapshot. `ask` sends one request to the verb `topology`."""
    return Topology(await asyncio.to_thread(DistanceTable.of, await _fetch_measurements(ask)))


async def follow(bus: Bus, on_snapshot: Callable[[Topology], None]) -> None:
    """Call `on_snapshot` with each new snapshot until cancelled. An outage raises no error."""

    async def on_measurements(measurements: Measurements) -> None:
        on_snapshot(await asyncio.to_thread(_precomputed_topology, measurements))

    await follow_measurements(bus, on_measurements)


async def follow_measurements(
    bus: Bus, on_measurements: Callable[[Measurements], Awaitable[None]]
) -> None:
    # The leader repeats its announcement, so a missed one or a failed fetch needs no retry here.
    outdated, version = asyncio.Event(), None

    async def on_announcement(raw: Msg) -> None:
        if decode(NewVersion, raw.data).version != version:
            outdated.set()

    def ask(request: PageRequest) -> Awaitable[Page]:
        return bus.request(PAGES, request, Page, _PAGE_TIMEOUT_S)

    async with bus.subscribed(VERSIONS, on_announcement):
        while True:
            outdated.clear()
            measurements = None
            with contextlib.suppress(VoleryError):
                measurements = await _fetch_measurements(ask)
            if measurements and measurements.version != version:
                version = measurements.version
                await on_measurements(measurements)
            await outdated.wait()


async def _fetch_measurements(ask: Ask) -> Measurements:
    for _ in range(_MAX_ATTEMPTS):
        pages = [first := await ask(PageRequest())]
        try:
            for number in range(1, first.pages):
                pages.append(await ask(PageRequest(version=first.version, page=number)))
        except VoleryError as error:
            if error.code != "conflict":
                raise
        else:
            return await asyncio.to_thread(Measurements.from_pages, pages)
    raise VoleryError("unavailable", "the topology changes faster than it can be fetched")


def _precomputed_topology(measurements: Measurements) -> Topology:
    table = DistanceTable.of(measurements)
    _ = table.index, table.worst_case  # Compute these now, or they would block the event loop.
    return Topology(table)

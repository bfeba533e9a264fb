"""Runs the web server and the monitor together, and adds the route `/metrics`."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from volery.runtime import service_health
from volery.runtime.listening import Address, listen
from volery.transport.bus import Bus
from volery_services.dashboard.monitor.metrics import CONTENT_TYPE
from volery_services.dashboard.monitor.service import Monitor
from volery_services.dashboard.web import server


async def run(bus: Bus, address: Address, url: str | None) -> None:
    async def metrics(_request: Request) -> Response:
        return Response(monitor.metrics(), media_type=CONTENT_TYPE)

    monitor = Monitor(bus)
    with listen(address, "--dashboard") as listener, service_health.ready_unless(lambda: None):
        async with asyncio.TaskGroup() as group:
            group.create_task(monitor.run())
            await server.serve(bus, listener, url or address.url, [Route("/metrics", metrics)])

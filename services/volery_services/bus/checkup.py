"""Reports the health of this process's nats-server, by connecting to it as a client."""

import asyncio
import contextlib
from pathlib import Path

import nats.errors

from volery.errors import VoleryError
from volery.runtime import service_health
from volery.transport.bus import Bus, cancellable
from volery.transport.home import SERVICE_CREDENTIAL, Credential, credential_file

_POLL_S = 0.5
_ANSWER_S = 2.0


async def run(home: Path, number: int) -> None:
    """Report server `number` live while it answers pings, and ready while JetStream answers too."""
    credential = Credential.load(credential_file(SERVICE_CREDENTIAL, home))
    own = credential.model_copy(update={"url": credential.servers[number - 1]})
    problem: str | None = "it is starting"
    with service_health.ready_unless(lambda: problem):
        service_health.mark_alive("nats-server")
        async with await _connect(own) as bus:
            while True:
                problem = await _find_problem(bus)
                await asyncio.sleep(_POLL_S)


async def _connect(credential: Credential) -> Bus:
    while True:
        with contextlib.suppress(VoleryError):
            return await Bus.connect(credential, "checkup")
        await asyncio.sleep(_POLL_S)


async def _find_problem(bus: Bus) -> str | None:
    """Return what is wrong with the server, or None if nothing is."""
    if not bus.is_connected:
        return "nats-server does not answer"
    service_health.mark_alive("nats-server")
    try:
        with cancellable():
            await bus.connection.jetstream(timeout=_ANSWER_S).account_info()
    except (nats.errors.Error, OSError, VoleryError):
        return "JetStream does not answer"
    return None

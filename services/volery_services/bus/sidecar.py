"""Implements `volery follower`: the follower alone, beside a server that something else runs."""

import asyncio
import contextlib
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import structlog

from volery.runtime import service_health
from volery.runtime.health_server import serving_health
from volery.runtime.listening import Address
from volery_services.bus.config import AccountsFile, ServerFiles
from volery_services.bus.follower import BusFiles, Follower
from volery_services.bus.setup import locked

log = structlog.get_logger()

_COMMAND_S = 30
_RETRY_S = 2


@contextlib.contextmanager
def written(home: Path, number: int, accounts: Path | None) -> Iterator[BusFiles]:
    """Write the server's files from the cached logins, and yield them for `run` to keep current."""
    target = AccountsFile(home, accounts) if accounts else ServerFiles(home, number)
    with contextlib.nullcontext() if accounts else locked(home, number):
        target.write_all()
        yield target


async def run(home: Path, target: BusFiles, command: str | None, health: Address | None) -> None:
    service_health.current.set(reported := service_health.ServiceHealth())
    probes = serving_health(health, {"follower": reported}) if health else contextlib.nullcontext()
    async with probes:
        await _reload(command)
        log.info("following")
        await Follower(home, target, partial(_reload, command)).run()


async def _reload(command: str | None) -> None:
    """Run the reload command until it succeeds, since otherwise a revoked user would stay in."""
    failure = None
    with service_health.ready_unless(lambda: failure and f"the reload command failed: {failure}"):
        while command and (failure := await asyncio.to_thread(_run, command)):
            log.warning("the reload command failed", cause=failure)
            await asyncio.sleep(_RETRY_S)


def _run(command: str) -> str | None:
    try:
        code = subprocess.run(command, shell=True, timeout=_COMMAND_S).returncode
    except subprocess.TimeoutExpired:
        return f"it took over {_COMMAND_S} s"
    return f"exit code {code}" if code else None

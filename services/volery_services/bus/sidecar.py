"""The follower on its own, beside a nats-server that something else runs."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import structlog

from volery_services.bus.config import AccountsFile, ServerFiles
from volery_services.bus.follower import Follower
from volery_services.bus.setup import locked

log = structlog.get_logger()

_COMMAND_S = 30
_RETRY_S = 2


async def run(
    home: Path, number: int, accounts: Path | None, command: str | None, *, once: bool
) -> None:
    async def reload() -> None:
        """Again until it works, or a revoked user would stay in."""
        while command and (failure := await asyncio.to_thread(_run, command)):
            log.warning("the reload command failed", cause=failure)
            await asyncio.sleep(_RETRY_S)

    with contextlib.ExitStack() as stack:
        target: AccountsFile | ServerFiles
        if accounts:
            target = AccountsFile(home, accounts)
        else:
            target = ServerFiles(home, number)
            stack.enter_context(locked(home, number))
        target.write_all()
        if not once:
            await reload()
            log.info("following")
            await Follower(home, target, reload).run()


def _run(command: str) -> str | None:
    try:
        code = subprocess.run(command, shell=True, timeout=_COMMAND_S).returncode
    except subprocess.TimeoutExpired:
        return f"it took over {_COMMAND_S} s"
    return f"exit code {code}" if code else None

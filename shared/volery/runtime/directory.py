"""Following the scheduler's directory: the bus needs its logins, and the services its limits."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.directory_snapshot import (
    DirectoryChanged,
    DirectorySnapshot,
    ReadDirectory,
)
from volery.transport.bus import Bus

log = structlog.get_logger()

_ANSWER_S = 1.0
_POLL_S = 2.0


async def follow(bus: Bus, use: Callable[[DirectorySnapshot], None]) -> NoReturn:
    """Call `use` with the whole roll once a scheduler answers, and again after each change."""
    nudged, version = asyncio.Event(), None

    async def nudge(_: Msg) -> None:
        nudged.set()

    async with bus.subscribed(subjects.internal(DirectoryChanged.kind), nudge):
        while True:
            nudged.clear()
            try:
                roll = await _fetch(bus, version)
            except VoleryError as error:
                if error.code != "unavailable":
                    log.warning("cannot read the directory", cause=error.message)
            else:
                if roll.version != version:
                    version = roll.version
                    use(roll)
            with contextlib.suppress(TimeoutError):  # A nudge may be missed.
                async with asyncio.timeout(_POLL_S):
                    await nudged.wait()


async def _fetch(bus: Bus, known: str | None) -> DirectorySnapshot:
    async def page(start: int) -> DirectorySnapshot:
        question = ReadDirectory(known=known, start=start)
        return await bus.request(question.subject, question, DirectorySnapshot, _ANSWER_S)

    roll = await page(0)
    while roll.next_start is not None:
        more = await page(roll.next_start)
        if more.version != roll.version:
            raise VoleryError("unavailable", "it changed meanwhile, and a nudge will follow")
        whole = {
            "logins": roll.logins + more.logins,
            "rates": roll.rates | more.rates,
            "admins": roll.admins | more.admins,
        }
        roll = more.model_copy(update=whole)
    return roll

"""Following the scheduler's directory: the bus needs its logins, and the services its limits."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from volery import subjects
from volery.bus import Bus
from volery.errors import VoleryError
from volery.runtime.roll import Login, ReadRoll, Roll, RollChanged

__all__ = ["Login", "Roll", "follow"]

log = structlog.get_logger()

_ANSWER_S = 1.0
_POLL_S = 2.0


async def follow(bus: Bus, use: Callable[[Roll], None]) -> NoReturn:
    """Call `use` with the whole roll once a scheduler answers, and again after each change."""
    nudged, version = asyncio.Event(), None

    async def nudge(_: Msg) -> None:
        nudged.set()

    async with bus.subscribed(subjects.internal(RollChanged.kind), nudge):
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


async def _fetch(bus: Bus, known: str | None) -> Roll:
    async def page(start: int) -> Roll:
        question = ReadRoll(known=known, start=start)
        return await bus.request(question.subject, question, Roll, _ANSWER_S)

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

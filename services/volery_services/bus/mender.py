"""Reloads nats-server 2.9 again when a reload has broken it.

A request that crosses accounts during a reload can leave that server dropping every answer to
every user and node, until its next reload.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from volery import subjects
from volery.bus import Bus
from volery.errors import VoleryError
from volery.home import CLIENT_CREDENTIAL, Credential, credential_file

log = structlog.get_logger()

HAIL = "hail"

_SETTLE_S = 0.5
_ANSWER_S = 1.0
_HAILS = 3
_RELOADS = 10


class Mender:
    def __init__(self, home: Path, reload: Callable[[], Awaitable[None]]) -> None:
        self._home = home
        self._reload = reload
        self._is_due = asyncio.Event()
        self._is_due.set()  # There may have been a reload before we started.

    async def reload(self) -> None:
        await self._reload()
        self._is_due.set()

    async def run(self, bus: Bus) -> NoReturn:
        """`bus` is logged in as the services."""
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            with contextlib.suppress(VoleryError):  # No bus, or no login to try it with.
                await self._mend(bus)

    async def _mend(self, bus: Bus) -> None:
        for _ in range(_RELOADS):
            await asyncio.sleep(_SETTLE_S)
            if not bus.has_old_server:
                return
            admin = Credential.read(credential_file(CLIENT_CREDENTIAL, self._home))
            if not await drops_answers(bus, admin.at(bus.credential.url)):
                return
            log.warning("the bus drops answers since its last reload, so it reloads again")
            await self._reload()


async def drops_answers(bus: Bus, user: Credential) -> bool:
    """Whether this user's requests reach `bus`, and none of its answers gets back."""
    subject, heard = subjects.api(user.user, HAIL), 0

    async def answer(request: Msg) -> None:
        nonlocal heard
        heard += 1
        await bus.reply(request, b"")

    async with bus.subscribed(subject, answer), await Bus.connect(user, "follower") as outside:
        for _ in range(_HAILS):
            with contextlib.suppress(VoleryError):
                await outside.exchange(subject, b"", _ANSWER_S)
                return False
    return heard > 0

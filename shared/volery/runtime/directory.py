"""Keeps a service's copy of the scheduler's directory current, for logins, admins and rates."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.directory_snapshot import DirectoryChanged, DirectorySnapshot, ReadDirectory
from volery.transport.bus import Bus

log = structlog.get_logger()

_REPLY_TIMEOUT_S = 1.0
_POLL_S = 2.0


async def follow(bus: Bus, on_snapshot: Callable[[DirectorySnapshot], None]) -> NoReturn:
    """Call `on_snapshot` with the whole directory now and after each change, until cancelled."""
    changed, version = asyncio.Event(), None

    async def on_change(_: Msg) -> None:
        changed.set()

    async with bus.subscribed(subjects.internal(DirectoryChanged.kind), on_change):
        while True:
            changed.clear()
            try:
                snapshot = await _fetch(bus, version)
            except VoleryError as error:
                if error.code != "unavailable":
                    log.warning("cannot read the directory", cause=error.message)
            else:
                if snapshot.version != version:
                    version = snapshot.version
                    on_snapshot(snapshot)
            with contextlib.suppress(TimeoutError):  # Poll too, since a notification can be lost.
                async with asyncio.timeout(_POLL_S):
                    await changed.wait()


async def _fetch(bus: Bus, known: str | None) -> DirectorySnapshot:
    async def page(start: int) -> DirectorySnapshot:
        question = ReadDirectory(known=known, start=start)
        return await bus.request(question.subject, question, DirectorySnapshot, _REPLY_TIMEOUT_S)

    snapshot = await page(0)
    while snapshot.next_start is not None:
        more = await page(snapshot.next_start)
        if more.version != snapshot.version:
            raise VoleryError("unavailable", "the directory changed while it was being read")
        merged = {
            "logins": snapshot.logins + more.logins,
            "rates": snapshot.rates | more.rates,
            "admins": snapshot.admins | more.admins,
        }
        snapshot = more.model_copy(update=merged)
    return snapshot

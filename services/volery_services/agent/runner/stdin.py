"""Fetches a rank's standard input from the store, a chunk whenever its keeper wants one."""

import asyncio
import contextlib

from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.messages import verbs
from volery.messages.stdin import AskInput
from volery_services.agent.keeper import files
from volery_services.agent.pool.keeper_handle import Slot, open_privately

_RETRY_S = 1.0


class InputFeeder:
    def __init__(self, slot: Slot, token: str, rank: int) -> None:
        self._slot = slot
        self._token = token
        self._rank = rank
        self._wanted: int | None = None
        self._changed = asyncio.Event()

    def on_status(self, wanted: int | None) -> None:
        if wanted is not None and wanted != self._wanted:
            self._wanted = wanted
            self._changed.set()

    async def run(self, link: StoreLink) -> None:
        """Run until cancelled. Through an outage or a full disk, the rank waits for its input."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            while not await self._feed(link, self._wanted or 0):
                pass

    async def _feed(self, link: StoreLink, offset: int) -> bool:
        request = AskInput(token=self._token, rank=self._rank, offset=offset)
        with contextlib.suppress(VoleryError, OSError):
            chunk = (await link.ask(verbs.READ_INPUT, request)).chunk
            if not chunk or (chunk.state == "open" and not chunk.data):
                return False
            with open(self._slot.folder / files.INPUT, "wb", opener=open_privately) as file:  # noqa: ASYNC230
                file.write(chunk.data)
            self._slot.send(files.FEED, (offset, chunk.state))
            return True
        await asyncio.sleep(_RETRY_S)
        return False

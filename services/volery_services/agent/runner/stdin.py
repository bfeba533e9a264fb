"""Fetches a rank's standard input from the store, one chunk each time its keeper asks."""

import asyncio
import contextlib

from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.messages import verbs
from volery.messages.protocol import Assignment
from volery.messages.stdin import HOLD_S, AskInput
from volery_services.agent.files.stager import Stager
from volery_services.agent.keeper import protocol
from volery_services.agent.pool.keeper_handle import KeeperHandle, open_privately

_RETRY_S = 1.0


class InputFeeder:
    def __init__(self, keeper: KeeperHandle, task: Assignment) -> None:
        self._keeper = keeper
        self._task = task
        self._wanted: int | None = None
        self._changed = asyncio.Event()

    def on_status(self, wanted: int | None) -> None:
        if wanted is not None and wanted != self._wanted:
            self._wanted = wanted
            self._changed.set()

    async def run(self, stager: Stager) -> None:
        """Feed the keeper until cancelled. During an outage or on a full disk, the rank waits."""
        link = await stager.link(self._task)
        while True:
            await self._changed.wait()
            self._changed.clear()
            while not await self._feed(link, self._wanted or 0):
                pass

    async def _feed(self, link: StoreLink, offset: int) -> bool:
        request = AskInput(token=self._task.token, rank=self._task.rank, offset=offset)
        with contextlib.suppress(VoleryError, OSError):
            chunk = (await link.ask(verbs.READ_INPUT, request, wait_s=HOLD_S)).chunk
            if not chunk or (chunk.state == "open" and not chunk.data):
                return False
            with open(self._keeper.folder / protocol.INPUT, "wb", opener=open_privately) as file:  # noqa: ASYNC230
                file.write(chunk.data)
            self._keeper.send(protocol.FEED, (offset, chunk.state))
            return True
        await asyncio.sleep(_RETRY_S)
        return False

"""Takes the store's leadership, so that a restore can write to its streams while the store runs.

A store that has lost its leadership stands by, and reloads its catalogue when it leads again.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Self

from volery.errors import VoleryError
from volery.runtime import clock
from volery.runtime.election import RENEW_S, TAKEOVER_S, LeaderRecord
from volery.runtime.leadership import register_of, subject_of
from volery.runtime.streams import Conflict
from volery.transport.bus import Bus
from volery.wire import decode, encode
from volery_services.backup.streams import with_retries

_ROLE = "store"


class StoreLease:
    def __init__(self, bus: Bus) -> None:
        self._stream = register_of(bus, _ROLE)
        self._name = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(8)}"
        self._renewing = asyncio.Lock()
        self._term = 0
        self._exclusive_at = 0.0

    @classmethod
    @contextlib.asynccontextmanager
    async def taken(cls, bus: Bus) -> AsyncIterator[Self]:
        lease = cls(bus)
        await with_retries(lease._stream.create)
        renewing = asyncio.create_task(lease._keep_renewing())
        try:
            yield lease
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])
            with contextlib.suppress(VoleryError):  # A store then takes over a little later.
                await lease._write(None)

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Enter once no store can be writing. Raise `unavailable` if one led during the block."""
        await with_retries(self._renew)
        term = self._term
        await asyncio.sleep(self._exclusive_at - clock.now())
        yield
        await with_retries(self._renew)
        if self._term != term:
            raise VoleryError("unavailable", "a store became leader again during the restore")

    async def _keep_renewing(self) -> None:
        while True:
            with contextlib.suppress(VoleryError):
                await self._renew()
            await asyncio.sleep(RENEW_S)

    async def _renew(self) -> None:
        async with self._renewing:
            await self._write(self._name)

    async def _write(self, holder: str | None) -> None:
        """Overwrite the leader record with `holder`. None releases it, if it is ours."""
        last = await self._stream.last(subject_of(_ROLE))
        revision = last.sequence if last else (await self._stream.bounds()).stop - 1
        before = decode(LeaderRecord, last.data).holder if last else None
        if before != self._name:
            if holder is None:
                return
            self._term += 1
        try:
            record = encode(LeaderRecord(holder=holder))
            await self._stream.append(subject_of(_ROLE), record, after=revision)
        except Conflict:
            raise VoleryError("unavailable", "a running store remains the leader") from None
        finally:
            # Even a write that timed out may have deposed a store that still acts as the leader.
            if before not in (None, self._name):
                self._exclusive_at = clock.now() + TAKEOVER_S

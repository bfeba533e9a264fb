"""Counts Volery's own copies against a node's disks, so that they leave `min_free_disk` free.

A rank reserves room before it writes. If there is none, it gives up all that it has, and waits
until all that it needs fits at once. So no two waiting ranks hold each other up. Only a gang's
rank holds room while it waits, for its peers, and `room.verdict` breaks those cycles.
"""

import asyncio
import contextlib
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from volery.files.blobs import off_loop, working_in
from volery.runtime import clock
from volery.units import Size
from volery_services.agent.files import room
from volery_services.agent.files.cache import Cache
from volery_services.agent.files.room import Verdict
from volery_services.agent.node import capacity

_POLL_S = 0.25
_MEASURE_S, _REST_PER_MEASURING_S = 1.0, 20
_PATIENCE_S = {Verdict.NEVER_FITS: 0.9, Verdict.GIVES_WAY: 10.0}
"""How long a verdict must stand. Files move while they are measured, and a gang may soon start."""


class NoRoomError(Exception):
    """The room is not there now, and `Disk.wait` can wait for it."""


class GaveUpError(Exception):
    def __init__(self, verdict: Verdict, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


class Need(NamedTuple):
    folder: Path
    """A folder on the file system in question, which outlasts the wait."""
    size: int


@dataclass(eq=False)
class Claim:
    """The room that one rank needs before it can start. A cache entry goes by its key."""

    rank: str
    folder: Path
    gang: room.Gang | None = None
    needs: dict[str, Need] = field(default_factory=dict)
    """All that it has asked for so far, written or not."""

    @property
    def size(self) -> int:
        return sum(need.size for need in self.needs.values())


@dataclass
class _Waiter:
    outcome: asyncio.Future[None]
    verdict: Verdict = Verdict.WAITS
    since: float = 0


class Disk:
    def __init__(self, cache: Cache, min_free: int) -> None:
        self.roots: Callable[[], Iterable[Path]] = tuple
        """Returns the folders that hold the node's `keepers` and `cache` folders."""
        self.unstarted: set[Claim] = set()
        """The claims of gangs' ranks that have not been launched."""
        self._cache = cache
        self._min_free = min_free
        self._reserved: dict[Claim, dict[str, Need]] = {}
        self._waiters: dict[Claim, _Waiter] = {}
        self._deciding = asyncio.Lock()
        self._polling: asyncio.Task[None] | None = None

    async def take(self, claim: Claim, needs: Mapping[str, Need]) -> None:
        """Reserve the room until it is `written`, or raise `NoRoomError`. Waiters come first."""
        held = self._reserved.get(claim, {})
        if more := {n: it for n, it in needs.items() if n not in held or held[n].size < it.size}:
            claim.needs.update(more)
            async with self._deciding:
                await self._serve_waiters()
                if not await self._grant(claim, more):
                    raise NoRoomError

    def written(self, claim: Claim, name: str | None = None) -> None:
        """End one of the claim's reservations, or all, as the disk now shows what they took."""
        if name:
            self._reserved.get(claim, {}).pop(name, None)
        else:
            self._reserved.pop(claim, None)

    async def wait(self, claim: Claim) -> None:
        """Wait until all the claim's needs are reserved. Raise `GaveUpError` if that is no use."""
        self._waiters[claim] = waiter = _Waiter(asyncio.get_running_loop().create_future())
        if not self._polling or self._polling.done():
            with working_in(None):
                self._polling = asyncio.create_task(self._poll())
        try:
            await waiter.outcome
        finally:
            del self._waiters[claim]

    @contextlib.asynccontextmanager
    async def room_if_any(self, folder: Path, size: int) -> AsyncIterator[bool]:
        """Reserve room in the folder if there is some now, and yield whether there was."""
        claim = Claim("", folder)
        try:
            async with self._deciding:
                has_room = await self._grant(claim, {str(folder): Need(folder, size)})
            yield has_room
        finally:
            self.written(claim)

    def free_or_cached(self, folder: Path) -> int:
        """Return the bytes that are free on the folder's disk, or that unused cache takes."""
        return shutil.disk_usage(folder).free + self._cache.unused_bytes(_device(folder))

    async def free_cache(self, folder: Path, least_free: int) -> None:
        """Evict unused cache entries from the folder's disk, if less than `least_free` is free."""
        if (free := shutil.disk_usage(folder).free) < least_free:
            async with self._deciding:
                await self._cache.evict(_device(folder), least_free + least_free // 8 - free)

    async def _grant(self, claim: Claim, needs: Mapping[str, Need]) -> bool:
        """Reserve the room if evicting unused cache entries makes enough, and evict those."""
        before = self._reserved.get(claim, {})
        self._reserved[claim] = {**before, **needs}
        is_granted = False
        try:
            short = self._shortfalls(needs)
            if all(size <= self._cache.unused_bytes(disk, claim.needs) for disk, size in short):
                for key in needs:
                    self._cache.pin(key, claim.rank)
                for device, size in short:
                    await self._cache.evict(device, size)
                is_granted = not (short and self._shortfalls(needs))
                if not is_granted:
                    self._cache.release(claim.rank)
        finally:
            if not is_granted:
                self._reserved.pop(claim, None)
                self._reserved.update({claim: before} if before else {})
        return is_granted

    def _shortfalls(self, needs: Mapping[str, Need]) -> list[tuple[int, int]]:
        """Return each disk of `needs` that lacks room for all reservations, and what it lacks."""
        reserved = {name: it for each in self._reserved.values() for name, it in each.items()}
        totals = _by_device(it for name, it in reserved.items() if name not in self._cache)
        own = _by_device(it for name, it in needs.items() if name not in self._cache)
        lacking = (
            (device, totals[device].size - self._usable(need)) for device, need in own.items()
        )
        return [(device, size) for device, size in lacking if size > 0]

    def _usable(self, need: Need) -> int:
        return room.usable(shutil.disk_usage(need.folder).free, self._min_free, need.size)

    async def _serve_waiters(self) -> None:
        """Give room to each waiting rank that fits, the longest waiting first."""
        for claim, waiter in list(self._waiters.items()):
            with contextlib.suppress(OSError):  # `_judge` reports a disk that cannot be read.
                if not waiter.outcome.done() and await self._grant(claim, claim.needs):
                    if waiter.outcome.done():  # It was cancelled meanwhile.
                        self.written(claim)
                        self._cache.release(claim.rank)
                    else:
                        waiter.outcome.set_result(None)

    async def _poll(self) -> None:
        """Serve the waiters as room comes free, which any process on the machine may cause."""
        measure_at = 0.0
        while self._waiters:
            async with self._deciding:
                await self._serve_waiters()
            if self._waiters and (began_at := clock.now()) >= measure_at:
                sizes = await off_loop(capacity.sizes_below, self._own_folders())
                for claim, waiter in self._waiters.items():
                    if not waiter.outcome.done():
                        self._judge(claim, waiter, sizes)
                took_s = clock.now() - began_at
                measure_at = clock.now() + max(_MEASURE_S, _REST_PER_MEASURING_S * took_s)
            await asyncio.sleep(_POLL_S)

    def _own_folders(self) -> list[Path]:
        return [root / name for root in self.roots() for name in ("keepers", "cache")]

    def _judge(self, claim: Claim, waiter: _Waiter, sizes: Mapping[Path, capacity.Usage]) -> None:
        try:
            verdict, detail = self._verdict(claim, sizes)
        except OSError as error:
            return waiter.outcome.set_exception(error)
        if verdict is not waiter.verdict:
            waiter.verdict, waiter.since = verdict, clock.now()
        elif verdict is not Verdict.WAITS and clock.now() - waiter.since >= _PATIENCE_S[verdict]:
            waiter.outcome.set_exception(GaveUpError(verdict, detail))
        return None

    def _verdict(self, claim: Claim, sizes: Mapping[Path, capacity.Usage]) -> tuple[Verdict, str]:
        for device, need in _by_device(claim.needs.values()).items():
            here = {path: it.size for path, it in sizes.items() if it.device == device}
            gangs: Counter[room.Gang] = Counter()
            for other in self.unstarted - {claim}:
                pinned = self._cache.pinned_bytes(device, other.rank, claim.needs)
                if other.gang:
                    gangs[other.gang] += here.get(other.folder, 0) + pinned
            most = self._usable(need) + sum(here.values())
            match room.verdict(need.size, most, claim.gang, gangs):
                case Verdict.NEVER_FITS:
                    left = Size(max(most - (gangs[claim.gang] if claim.gang else 0), 0))
                    cause = f"its disk has {left} for them, besides `min_free_disk`"
                    return (
                        Verdict.NEVER_FITS,
                        f"the task's files take {Size(need.size)}, and {cause}",
                    )
                case Verdict.GIVES_WAY:
                    return Verdict.GIVES_WAY, "an earlier gang needs the room on its disk"
        return Verdict.WAITS, ""


def _device(folder: Path) -> int:
    return os.stat(folder).st_dev


def _by_device(needs: Iterable[Need]) -> dict[int, Need]:
    """Add up the needs on each file system. A folder that has just been removed needs nothing."""
    totals: dict[int, Need] = {}
    for need in needs:
        with contextlib.suppress(FileNotFoundError):
            earlier = totals.get(device := _device(need.folder))
            totals[device] = need._replace(size=need.size + (earlier.size if earlier else 0))
    return totals

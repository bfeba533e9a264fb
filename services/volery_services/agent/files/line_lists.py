"""Finds a task's line in a stored list, keeping only the few chunks that were read last."""

import asyncio
import weakref
from collections import OrderedDict
from dataclasses import dataclass

from volery.files import lines
from volery.files.link import StoreLink
from volery.files.listing import damaged
from volery.files.transfer import Download
from volery.messages.files import BlobKind

_LISTS_KEPT = 8


@dataclass
class _Reader:
    download: Download
    guide: lines.Guide
    number: int = 0
    entries: tuple[str, ...] = ()


class Entries:
    def __init__(self) -> None:
        self._readers: OrderedDict[tuple[str, str], _Reader] = OrderedDict()
        self._turns = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    async def line(self, link: StoreLink, user: str, digest: str, task: int) -> str:
        async with self._turns.setdefault(key := (user, digest), asyncio.Lock()):
            if not (reader := self._readers.pop(key, None)):
                download = await Download.open(link, BlobKind.SENT, digest, digest)
                reader = _Reader(download, lines.Guide(await download.chunk(0)))
            self._readers[key] = reader
            if len(self._readers) > _LISTS_KEPT:
                self._readers.popitem(last=False)
            number, place = reader.guide.find(task)
            if number != reader.number:
                chunk = await reader.download.through(link).chunk(number)
                reader.number, reader.entries = number, tuple(lines.split(chunk))
            if place >= len(reader.entries):
                raise damaged(f"it has no line {task}")
            return reader.entries[place]

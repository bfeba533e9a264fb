"""Wakes a task when a file in a folder is written, so that a quiet rank costs no polling."""

import asyncio
import contextlib
import ctypes
import os
import struct
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

_IN_MODIFY, _IN_ONESHOT = 0x2, 0x80000000
_EVENT = struct.Struct("iIII")
_READ_BYTES = 1 << 16
_WATCHED_S = 30.0
"""How long to wait even with a watch, since the kernel drops events when it has too many."""
_UNWATCHED_S = 1.0


class FolderWatch:
    """Uses inotify. Where a user has run out of its instances or watches, this polls."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor = -1
        self._written: dict[int, asyncio.Event] = {}

    @contextlib.contextmanager
    def watching(self, folder: Path) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yield a function that waits for the first write since the block began, or a while."""
        if self._descriptor < 0:
            self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor >= 0:
                asyncio.get_running_loop().add_reader(self._descriptor, self._read)
        mask = ctypes.c_uint32(_IN_MODIFY | _IN_ONESHOT)
        watch = self._libc.inotify_add_watch(self._descriptor, bytes(folder), mask)
        if watch < 0:
            yield partial(asyncio.sleep, _UNWATCHED_S)
            return
        self._written[watch] = written = asyncio.Event()
        try:
            yield partial(_wait_for, written)
        finally:
            if self._written.pop(watch, None):
                self._libc.inotify_rm_watch(self._descriptor, watch)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            events, offset = os.read(self._descriptor, _READ_BYTES), 0
            while offset < len(events):
                watch, _, _, name_bytes = _EVENT.unpack_from(events, offset)
                offset += _EVENT.size + name_bytes
                if written := self._written.pop(watch, None):
                    written.set()


async def _wait_for(written: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_WATCHED_S):
            await written.wait()

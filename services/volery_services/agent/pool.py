"""Starts keepers, reuses them, retires idle ones, and finds those of an earlier agent."""

import asyncio
import contextlib
import os
import secrets
import stat
import subprocess
from pathlib import Path

from volery.files.unpacking import remove
from volery.protocol import Cause, RankEnd
from volery.runtime import clock
from volery_services.agent import layout
from volery_services.agent.keeper import files
from volery_services.agent.programs import bare_python
from volery_services.agent.slot import Slot
from volery_services.agent.strays import kill_strays

_IDLE_S = 30
_PRIVATE_FOLDER = stat.S_IFDIR | 0o700
_KEPT_BETWEEN_RANKS = {files.SOCKET, layout.TASK_SOCKET, *layout.FOLDERS.values()}


class Pool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._idle: dict[Slot, float] = {}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        folder.mkdir(exist_ok=True)

    def inherit(self) -> list[Slot]:
        """The slots that an earlier agent left behind, whether or not their keepers live."""
        slots = [Slot(folder) for folder in sorted(self._folder.iterdir())]
        for slot in slots:
            slot.read_order()
            with contextlib.suppress(ConnectionRefusedError, FileNotFoundError):
                slot.connect()
            with contextlib.suppress(OSError):  # On a full disk, its task must do without.
                slot.listen_for_tasks()
        return slots

    def take(self) -> Slot:
        while self._idle:
            slot, _ = self._idle.popitem()
            if slot.is_alive():
                return slot
            self._retire(slot)
        return self._start_keeper()

    async def release(self, slot: Slot) -> None:
        """Clear up after a rank whose processes are all gone."""
        is_clean = await _clear(slot.folder)
        slot.order = None
        if is_clean and slot.is_reusable:
            self._idle[slot] = clock.now()
        else:
            self._retire(slot)

    async def end_of(self, slot: Slot, status: dict[str, object] | None) -> RankEnd:
        """The end in a keeper's last status. Without one, first kill what it left running."""
        if status is None:
            if slot.order:
                await kill_strays(slot.order["id"], self._children)
            return RankEnd(cause=Cause.LOST, detail="the task's keeper died")
        end = RankEnd.model_validate(status["end"])
        if end.cause is Cause.LOST:
            return end.model_copy(update={"detail": "its agent was away for too long"})
        return end

    def tend(self) -> None:
        """Keep one keeper warm and no more, and collect the dead."""
        for slot, since in list(self._idle.items())[:-1]:
            if clock.now() - since > _IDLE_S:
                del self._idle[slot]
                self._retire(slot)
        for pid in [pid for pid, child in self._children.items() if child.poll() is not None]:
            del self._children[pid]
        if not self._idle:
            with contextlib.suppress(OSError):
                self._idle[self._start_keeper()] = clock.now()

    def close(self) -> None:
        while self._idle:
            self._retire(self._idle.popitem()[0])

    def _start_keeper(self) -> Slot:
        slot = Slot(self._folder / secrets.token_hex(4))
        try:
            for name in layout.FOLDERS.values():
                (slot.folder / name).mkdir(mode=0o700, parents=True)
            slot.listen_for_tasks()
            with slot.listen() as listener:
                child = subprocess.Popen(
                    [*bare_python("keeper.main"), str(slot.folder), str(listener.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    cwd="/",
                    env={},
                    start_new_session=True,
                )
        except OSError:
            self._retire(slot)
            raise
        self._children[child.pid] = child
        slot.is_reusable = True
        return slot

    def _retire(self, slot: Slot) -> None:
        slot.close()
        remove(slot.folder)


async def _clear(folder: Path) -> bool:
    """Remove the rank's files and renew its folders. The usual case needs no thread."""
    try:
        present = set(os.listdir(folder))
        for name in present - _KEPT_BETWEEN_RANKS:
            try:
                os.unlink(f"{folder}/{name}")
            except IsADirectoryError:
                await asyncio.to_thread(remove, folder / name)
        for name in layout.FOLDERS.values():
            path = f"{folder}/{name}"
            if name not in present or os.lstat(path).st_mode != _PRIVATE_FOLDER or os.listdir(path):
                await asyncio.to_thread(remove, Path(path))
                os.mkdir(path, mode=0o700)
    except OSError:
        return False
    return layout.TASK_SOCKET in present

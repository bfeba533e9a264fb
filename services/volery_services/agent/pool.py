"""Starts keepers, reuses them, retires idle ones, and finds those of an earlier agent."""

import asyncio
import contextlib
import os
import secrets
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import volery_services
from volery.protocol import Cause, RankEnd
from volery.runtime import clock
from volery_services.agent.keeper import files
from volery_services.agent.orders import MARKER, SCRATCH
from volery_services.agent.slot import Slot
from volery_services.agent.strays import kill_strays

_IDLE_S = 30
_KEEPER = (
    "import sys; sys.path.append(sys.argv[3]); "
    "from volery_services.agent.keeper.main import main; main()"
)
_PACKAGES = str(Path(volery_services.__file__).parent.parent)
_FORCE_REMOVE = 'find "$0" -type d ! -perm -700 -exec chmod u+rwx {} ";"; rm -rf "$0"'
_KEPT_BETWEEN_RANKS = {files.SOCKET, SCRATCH}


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
                await kill_strays(slot.order["env"][MARKER], self._children)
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
            (slot.folder / SCRATCH).mkdir(mode=0o700, parents=True)
            with slot.listen() as listener:
                arguments = (str(slot.folder), str(listener.fileno()), _PACKAGES)
                child = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-X", "utf8", "-c", _KEEPER, *arguments],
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
        slot.disconnect()
        _remove(slot.folder)


async def _clear(folder: Path) -> bool:
    """Remove the rank's files and renew the scratch folder. The usual case needs no thread."""
    scratch = folder / SCRATCH
    try:
        for name in set(os.listdir(folder)) - _KEPT_BETWEEN_RANKS:
            os.unlink(folder / name)
        if scratch.lstat().st_mode != stat.S_IFDIR | 0o700 or os.listdir(scratch):
            await asyncio.to_thread(_remove, scratch)
            scratch.mkdir(mode=0o700)
    except OSError:
        return False
    return True


def _remove(path: Path) -> None:
    """Remove whatever a task has left at `path`, following no link."""
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # A link, read-only folders, or a very deep tree.
        with contextlib.suppress(OSError):
            subprocess.run(["sh", "-c", _FORCE_REMOVE, path], stderr=subprocess.DEVNULL)

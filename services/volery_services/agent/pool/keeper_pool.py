"""Starts keepers, reuses them, retires idle ones, and finds those of an earlier agent."""

import asyncio
import contextlib
import os
import secrets
import subprocess
from collections.abc import Coroutine, Iterable
from pathlib import Path

import psutil

from volery.files.unpacking import remove
from volery.messages.protocol import Cause, RankEnd
from volery.runtime import clock
from volery.units import Size
from volery_services.agent.isolation import cgroups, tmpdir
from volery_services.agent.isolation.tenancy import ATTEMPTS, Premises
from volery_services.agent.keeper import files
from volery_services.agent.keeper.batch import is_pristine
from volery_services.agent.keeper.bounds import has_residue
from volery_services.agent.pool import environment, layout
from volery_services.agent.pool.cleaner import Cleaner
from volery_services.agent.pool.keeper_handle import Order, Slot
from volery_services.agent.pool.programs import bare_python
from volery_services.agent.pool.strays import kill_strays

_IDLE_S = 30
_EXIT_S = 0.5
_IDLE_FOR_OTHERS = 8
_NEARLY = 0.9  # The kernel refuses the charge that would pass the limit.
_KEPT_BETWEEN_RANKS = {
    files.SOCKET,
    layout.TASK_SOCKET,
    layout.PYTHON_STARTUP,
    layout.USER,
    *layout.REUSED,
}


class Pool:
    def __init__(self, folder: Path, premises: Premises, groups: cgroups.Cgroups) -> None:
        self._folder = folder
        self._premises = premises
        self._cgroups = groups
        self.terms = premises.terms
        self.cleaner = Cleaner(premises)
        self._taken: set[Slot] = set()
        self._exited: set[Slot] = set()
        self._last_user: str | None = None
        self._idle: dict[Slot, float] = {}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._removals: set[asyncio.Task[None]] = set()
        folder.mkdir(exist_ok=True)

    @property
    def is_busy(self) -> bool:
        """Whether any rank's folders are in use, or have yet to be cleared."""
        return bool(self._taken or self._removals)

    def inherit(self) -> list[Slot]:
        """The slots that an earlier agent left behind, whether or not their keepers live."""
        places = filter(None, (self._folder, self._premises.keepers))
        slots = [Slot(folder) for place in places for folder in sorted(place.glob("*"))]
        for slot in slots:
            slot.read_order()
            self._taken.add(slot)
            with contextlib.suppress(OSError):
                slot.user = (slot.folder / layout.USER).read_text()
            if slot.order:
                self.cleaner.adopt(slot)
            with contextlib.suppress(ConnectionRefusedError, FileNotFoundError):
                slot.connect()
                slot.keeper = _keeper_of(slot)
            with contextlib.suppress(OSError):  # On a full disk, its task must do without.
                slot.listen_for_tasks()
        return slots

    def take(self, user: str | None = None) -> Slot:
        """With a `user`, one for a tenant. No folder ever passes from one user to another."""
        if user and user != self._last_user and self.terms.takes_turns_under_one_account:
            self._last_user = user
            for slot in [slot for slot in self._idle if slot.user]:
                del self._idle[slot]
                self._retire(slot)
        self._taken.add(slot := self._idle_or_new(user))
        return slot

    def _idle_or_new(self, user: str | None) -> Slot:
        while slot := next((slot for slot in reversed(self._idle) if slot.user == user), None):
            del self._idle[slot]
            if slot.is_alive():
                return slot
            self._retire(slot)
        if len(self._idle) >= _IDLE_FOR_OTHERS:
            del self._idle[oldest := next(iter(self._idle))]
            self._retire(oldest)
        return self._start_keeper(user)

    async def release(self, slot: Slot) -> None:
        """Clear up after a rank whose processes are all gone."""
        self.cleaner.leave(slot)
        is_clean = await _clear(slot.folder)
        had_shared_folder, slot.order = _attempt_folders([slot]), None
        self._taken.discard(slot)
        self._exited.discard(slot)
        if had_shared_folder:
            self._remove_attempt_folders()
        if is_clean and slot.is_reusable and not has_residue(slot.cgroup):
            self._idle[slot] = clock.now()
        else:
            self._retire(slot)

    async def see_to_end(self, slot: Slot) -> RankEnd:
        while (status := await slot.next_status()) and not status["end"]:
            pass
        return await self.end_of(slot, status)

    async def end_of(self, slot: Slot, status: dict[str, object] | None) -> RankEnd:
        """The end in a keeper's last status. Without one, first kill what it left running."""
        if status is None and slot.order:
            await kill_strays(slot, self._children)
        self.cleaner.on_exit(slot)
        self._exited.add(slot)  # Its shared memory need not wait until its files are stored.
        if status is None:
            if slot.order and cgroups.has_killed(slot.order["cgroup"]):  # It had yet to step out.
                return _out_of_memory(slot.order, RankEnd(cause=Cause.OUT_OF_MEMORY))
            return RankEnd(cause=Cause.LOST, detail="the task's keeper died")
        end = RankEnd.model_validate(status["end"])
        if end.cause not in (Cause.EXIT, Cause.UNSTARTABLE):
            slot.is_reusable = False  # Its cgroup may have counted a kill, which is this rank's.
        if end.cause is Cause.OUT_OF_MEMORY and slot.order:
            return _out_of_memory(slot.order, end)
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
        self._cgroups.sweep()
        self._remove_attempt_folders()
        for slot in self._taken:
            tmpdir.refresh_link(slot.folder)
        if not self._idle:
            with contextlib.suppress(OSError):
                self._idle[self._start_keeper(None)] = clock.now()

    async def close(self) -> None:
        """Idle keepers are waited for, so that their cgroups can go."""
        leaving = [self._children[s.keeper] for s in self._idle if s.keeper in self._children]
        while self._idle:
            self._retire(self._idle.popitem()[0])
        await asyncio.gather(*self._removals)
        self.cleaner.close()
        give_up_at = clock.now() + _EXIT_S
        while any(child.poll() is None for child in leaving) and clock.now() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self._cgroups.sweep()

    def _start_keeper(self, user: str | None) -> Slot:
        slot = Slot((self._premises.open() if user else self._folder) / secrets.token_hex(4), user)
        try:
            slot.folder.mkdir(mode=0o700, parents=True)
            for name in layout.REUSED:
                (slot.folder / name).mkdir(mode=0o700)
            if user:
                (slot.folder / layout.USER).write_text(user)
            environment.install_python_startup(slot.folder)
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
            self._children[child.pid] = child
            slot.cgroup = self._cgroups.make(child.pid, slot.folder.name)
            if user:
                slot.folder.chmod(0o711)
        except OSError:
            self._retire(slot)
            raise
        slot.keeper, slot.is_reusable = child.pid, True
        return slot

    def _retire(self, slot: Slot) -> None:
        """A tenant's folders take a thread: its other jobs may have filled them since."""
        tmpdir.remove_link(slot.folder)
        if slot.user and slot.keeper:
            self._in_background(_take_down(slot))
        else:
            remove(slot.folder)
            slot.close()

    def _remove_attempt_folders(self) -> None:
        for folder in self._premises.unmount_attempts(_attempt_folders(self._taken - self._exited)):
            self._in_background(asyncio.to_thread(remove, folder))

    def _in_background(self, removal: Coroutine[None, None, None]) -> None:
        self._removals.add(task := asyncio.create_task(removal))
        task.add_done_callback(self._removals.discard)


def _attempt_folders(slots: Iterable[Slot]) -> set[Path]:
    """The folders that the slots' ranks share with others of their attempts."""
    mounts = (mount for slot in slots if slot.order for mount in slot.order.get("mounts") or ())
    parents = (Path(source).parent for _, source, _ in mounts if source)
    return {parent for parent in parents if parent.parent.name == ATTEMPTS}


def _keeper_of(slot: Slot) -> int:
    """Its children may be signalled, so an old number is not taken on trust."""
    with contextlib.suppress(psutil.Error):
        if slot.order and str(slot.folder) in psutil.Process(slot.order["keeper"]).cmdline():
            return int(slot.order["keeper"])
    return 0


async def _take_down(slot: Slot) -> None:
    with contextlib.closing(slot):  # Last, or the keeper would leave word there meanwhile.
        await asyncio.to_thread(remove, slot.folder)


def _out_of_memory(order: Order, end: RankEnd) -> RankEnd:
    limit = order["limits"][1]
    peak = end.peak_memory_bytes or limit
    news: dict[str, object] = {"peak_memory_bytes": peak, "exit_code": 137}
    if limit and peak >= _NEARLY * limit:
        news["detail"] = f"out of memory: its peak was {Size(peak)}, and its limit is {Size(limit)}"
    else:
        news["detail"] = f"out of memory: its peak was {Size(peak)} when the node ran short"
        if limit:  # It kept to what it had reserved, so the fault is the node's.
            news["cause"] = Cause.LOST
    return end.model_copy(update=news)


async def _clear(folder: Path) -> bool:
    """Remove the rank's files and renew its folders. The usual case needs no thread."""
    try:
        present = set(os.listdir(folder))
        for name in present - _KEPT_BETWEEN_RANKS:
            try:
                os.unlink(f"{folder}/{name}")
            except IsADirectoryError:
                await asyncio.to_thread(remove, folder / name)
        for name in layout.REUSED:
            path = f"{folder}/{name}"
            if name not in present or not is_pristine(path):
                await asyncio.to_thread(remove, Path(path))
                os.mkdir(path, mode=0o700)
    except OSError:
        return False
    return layout.TASK_SOCKET in present

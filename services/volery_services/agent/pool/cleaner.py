"""Removes what jobs leave in the folders that they all share, and makes users take turns.

It cleans only the folders that the setting `clean` names, and only while no job runs, since
nothing tells which of two jobs a file belongs to.
"""

import asyncio
import contextlib
import errno
import os
import socket
import time
from pathlib import Path
from typing import NamedTuple

from volery.errors import VoleryError
from volery.units import Size
from volery_services.agent.isolation.tenancy import Premises
from volery_services.agent.pool import leftovers
from volery_services.agent.pool.keeper_handle import Slot

_TOLERATED_BYTES = 16 << 20


class _Running(NamedTuple):
    user: str | None
    """None for a rank that an agent of release 0.1.0 started."""
    since: float


class Cleaner:
    def __init__(self, premises: Premises) -> None:
        self._terms = terms = premises.terms
        self._premises = premises
        self._running: dict[Slot, _Running] = {}
        self._one_has_left = asyncio.Event()
        self._removal: asyncio.Task[None] | None = None
        self._user: str | None = None
        self._first_turn_at: float | None = None
        self._turn_ended_at: dict[str, float] = {}
        self._locks = contextlib.ExitStack()
        for folder in filter(os.path.isdir, terms.cleaned):
            self._lock(folder)

    def close(self) -> None:
        self._locks.close()

    async def enter(self, slot: Slot) -> None:
        """Wait until the slot's rank may start. Raises `OSError` if leftovers cannot be removed."""
        if not self._terms.cleaned:
            return
        has_cleaned = False
        while True:
            if self._removal:
                await asyncio.shield(self._removal)
            elif self._must_wait(slot.user):
                self._one_has_left.clear()
                await self._one_has_left.wait()
            elif self._running or (has_cleaned and slot.user == self._user):
                self._running[slot] = _Running(slot.user, time.time())
                return
            else:
                has_cleaned = True
                self._clean(slot.user)

    def adopt(self, slot: Slot) -> None:
        if self._terms.cleaned:
            self._running[slot] = _Running(slot.user, 0)

    def on_exit(self, slot: Slot) -> None:
        """The rank's processes are gone. Its results may yet be read from its start folder."""
        if slot in self._running and slot.order:
            start = slot.order["cwd"]
            if Path(start).is_relative_to(slot.folder) or not self._terms.cleaned_above(start):
                self.leave(slot)

    def keeps_others_out(self, slot: Slot) -> bool:
        """Whether other users cannot have the node until this exited rank's files are stored."""
        if self._terms.takes_turns_under_one_account:
            return slot.user is not None
        return self._terms.takes_turns and slot in self._running

    def leave(self, slot: Slot) -> None:
        if self._running.pop(slot, None):
            self._one_has_left.set()

    async def problem(self) -> str | None:
        """Clean up if no job runs. Otherwise say whether the node should let its jobs end first.

        Jobs that overlap could keep the node from ever being cleaned. So it takes no more of them
        while much memory is held by files that are older than all that run.
        """
        if not self._terms.cleaned:
            return None
        if self._running:
            oldest = min(running.since for running in self._running.values())
            size = await asyncio.to_thread(leftovers.bytes_in_memory, self._terms, oldest)
            if size > _TOLERATED_BYTES and self._running:
                return (
                    f"it lets its jobs end, to free {Size(size)} that earlier ones left in memory"
                )
            return None
        try:
            if not self._removal:
                self._clean(self._user)
            if self._removal:
                await asyncio.shield(self._removal)
        except OSError as error:
            return f"it cannot clean up: {error.strerror}"
        return None

    def _must_wait(self, user: str | None) -> bool:
        """The scheduler sends one user at a time, but the last one's ranks may still be ending."""
        others = (it.user not in (user, None) for it in self._running.values())
        return self._terms.takes_turns and any(others)

    def _clean(self, user: str | None) -> None:
        """Begin a removal if there is anything to remove. The usual case needs no thread."""
        found, exposed_since = leftovers.find(self._terms), self._begin_turn(user)

        def remove() -> None:
            if user and exposed_since:
                self._premises.discard_cache_if_changed(user, exposed_since)
            if remaining := leftovers.remove_all(found):
                raise OSError(errno.EBUSY, f"{remaining[0]!r:.100} cannot be removed")

        async def remove_in_thread() -> None:
            try:
                await asyncio.to_thread(remove)
            finally:
                self._removal = None

        if found.paths or found.segments or exposed_since:
            self._removal = asyncio.create_task(remove_in_thread())

    def _begin_turn(self, user: str | None) -> float | None:
        """Return since when other users' jobs could have changed the modes of the user's files."""
        if user == self._user or user is None:
            return None
        previous, self._user, now = self._user, user, time.time()
        if previous is None:
            self._first_turn_at = now
            return None
        self._turn_ended_at[previous] = now
        since = self._turn_ended_at.get(user, self._first_turn_at)
        return since if self._terms.takes_turns_under_one_account else None

    def _lock(self, folder: str) -> None:
        """Two agents that cleaned one folder would delete the files of each other's jobs."""
        status, lock = Path(folder).stat(), self._locks.enter_context(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(f"\0volery-clean-{status.st_dev}-{status.st_ino}")
        except OSError:
            self.close()
            message = f"another agent on this machine cleans {folder}; take it out of `clean`"
            raise VoleryError("conflict", message) from None

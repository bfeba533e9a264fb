"""Tells the scheduler of a rank that has exited and whose files are not stored yet."""

import asyncio
import contextlib
import shutil
from collections.abc import Iterator
from functools import partial

from volery.messages.protocol import RankEnd, Storing
from volery.runtime import clock
from volery_services.agent.files.saving import fitted
from volery_services.agent.files.storing import STORE_IS_AWAY
from volery_services.agent.pool.keeper_handle import Slot
from volery_services.agent.runner.context import Site

_QUIET_S = 1.5
"""Most files are stored sooner than this, and those ranks need only one report."""


class WaitingFiles:
    def __init__(self, site: Site, key: str, slot: Slot, end: RankEnd) -> None:
        self._site = site
        self._key = key
        self._slot = slot
        self._end = end
        self._timer: asyncio.TimerHandle | None = None
        self._has_waited = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Free the rank's resources if what is done within this takes long."""
        sending = partial(self.tell, "they are being sent", is_held_up=False)
        self._timer = asyncio.get_running_loop().call_later(_QUIET_S, sending)
        try:
            yield
        finally:
            self._timer.cancel()

    def tell(self, why: str, *, has_results: bool = False, is_held_up: bool = True) -> None:
        if self._timer:
            self._timer.cancel()
        end = self._end.model_copy(update={"has_results": has_results})
        storing = Storing(end=end, why=fitted(why), is_held_up=is_held_up)
        self._site.core.on_storing(self._key, storing, clock.now())
        self._site.wake()

    def store_is_away(self) -> None:
        self.tell(STORE_IS_AWAY)

    @property
    def is_evicted(self) -> bool:
        return self._site.core.is_evicting

    def may_wait_for_room(self) -> bool:
        """Return False if the task cannot complete anyway, or if other work would pay for the wait.

        The disk counts only at the start, so that another job's use of it cannot end a wait.
        """
        site = self._site
        if site.pool.cleaner.keeps_others_out(self._slot) or not site.core.may_wait(self._key):
            return False
        free = shutil.disk_usage(self._slot.folder).free
        self._has_waited = self._has_waited or free >= 2 * site.settings.min_free_disk
        return self._has_waited

"""Tells the scheduler of a rank that has exited and whose files are not stored yet."""

import asyncio
import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from volery.protocol import RankEnd, Storing
from volery.runtime import clock
from volery_services.agent.files.saving import fitted
from volery_services.agent.files.storing import STORE_IS_AWAY
from volery_services.agent.site import Site

_QUIET_S = 1.5
"""Most files are stored sooner than this, and those ranks need only one report."""


class WaitingFiles:
    def __init__(self, site: Site, key: str, folder: Path, end: RankEnd) -> None:
        self._site = site
        self._key = key
        self._folder = folder
        self._end = end
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Free the rank's resources if what is done within this takes long."""
        self._timer = asyncio.get_running_loop().call_later(
            _QUIET_S, self.tell, "they are being sent"
        )
        try:
            yield
        finally:
            self._timer.cancel()

    def tell(self, why: str, *, has_results: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        end = self._end.model_copy(update={"has_results": has_results})
        self._site.core.on_storing(self._key, Storing(end=end, why=fitted(why)), clock.now())
        self._site.wake()

    def store_is_away(self) -> None:
        self.tell(STORE_IS_AWAY)

    def may_wait_for_room(self) -> bool:
        """Not once the task is cancelled, nor at the cost of the node's other work."""
        has_disk = shutil.disk_usage(self._folder).free >= 2 * self._site.settings.min_free_disk
        return has_disk and self._site.core.may_wait(self._key)

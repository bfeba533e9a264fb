"""Which node may write a rank's output."""

from collections import OrderedDict

from volery.bus import Bus
from volery.runtime.custody import Grant, Vouch
from volery_services.store.asking import ask_scheduler

_RANKS_KEPT = 100_000


class Writers:
    """A rank never changes its node, so the scheduler is asked once, and is not needed after."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._vouched: OrderedDict[tuple[str, str, int], None] = OrderedDict()

    async def check(self, node: str, token: str, rank: int) -> None:
        if (key := (node, token, rank)) not in self._vouched:
            await ask_scheduler(self._bus, Vouch(node=node, token=token, rank=rank), Grant)
        self._vouched[key] = None
        self._vouched.move_to_end(key)
        if len(self._vouched) > _RANKS_KEPT:
            self._vouched.popitem(last=False)

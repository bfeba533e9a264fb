"""How much each user may keep in the store: their `storage` limit, or else `file_quota`."""

from collections import OrderedDict

from volery.messages import store_queries
from volery.runtime import clock
from volery.transport.bus import Bus
from volery_services.store.asking import ask_scheduler

_FRESH_S = 2.0


class Quotas:
    """The scheduler's answer holds for a moment, so that it is not asked for each chunk."""

    def __init__(self, bus: Bus, default: int) -> None:
        self._bus = bus
        self._default = default
        self._known: OrderedDict[str, tuple[int, float]] = OrderedDict()

    async def of(self, user: str) -> int:
        while self._known and clock.now() - next(iter(self._known.values()))[1] > _FRESH_S:
            self._known.popitem(last=False)
        if not (known := self._known.get(user)):
            known = self._known[user] = (await self.of_all([user]))[0], clock.now()
        return known[0]

    async def of_all(self, users: list[str]) -> list[int]:
        answer = await ask_scheduler(
            self._bus, store_queries.FindQuotas(users=users), store_queries.Quotas
        )
        return [self._default if size is None else size for size in answer.sizes]

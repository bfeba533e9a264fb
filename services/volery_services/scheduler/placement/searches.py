"""Choosing close hosts without holding up other scheduling.

A search among few hosts runs at once. A larger one is handed to the shell, which runs it aside on
the offers of that moment, so whoever takes its result must check that it still fits.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from volery.topology.selection import Demand, Offer, Selection, Shortfall, select
from volery.topology.snapshot import Topology

_MOST_OFFERS_INLINE = 100
_RESULT_KEPT_S = 1.0


@dataclass(frozen=True)
class Search:
    key: Hashable
    topology: Topology
    offers: list[Offer]
    demand: Demand

    def run(self) -> Selection | Shortfall:
        return select(self.topology._table, self.offers, self.demand)


class Searches:
    def __init__(self, topology: Topology | None = None, *, all_inline: bool = False) -> None:
        self.topology = topology or Topology.empty()
        self.finished = 0
        self._all_inline = all_inline
        self._due: list[Search] = []
        self._under_way: set[Hashable] = set()
        self._results: dict[Hashable, tuple[Selection | Shortfall, float]] = {}
        self._shortfalls: dict[Hashable, Shortfall] = {}

    def begin(self, key: Hashable, offers: list[Offer], demand: Demand, now: float) -> None:
        search = Search(key, self.topology, offers, demand)
        if key in self._under_way:
            return
        if self._all_inline or len(offers) <= _MOST_OFFERS_INLINE:
            self.finish(search, search.run(), now)
        else:
            self._under_way.add(key)
            self._due.append(search)

    def take(self, key: Hashable) -> Selection | Shortfall | None:
        """A selection is given once. A shortfall stands a while, which bounds the searching."""
        result, _ = self._results.get(key, (None, 0))
        if isinstance(result, Selection):
            del self._results[key]
        return result

    def finish(self, search: Search, result: Selection | Shortfall, now: float) -> None:
        self.finished += 1
        self._under_way.discard(search.key)
        self._results[search.key] = (result, now)
        self._shortfalls.pop(search.key, None)
        if isinstance(result, Shortfall):
            self._shortfalls[search.key] = result

    def last_shortfall(self, key: Hashable) -> Shortfall | None:
        return self._shortfalls.get(key)

    def take_due(self) -> list[Search]:
        due, self._due = self._due, []
        return due

    def expire(self, now: float) -> None:
        live = self._results.keys() | self._under_way
        self._shortfalls = {key: s for key, s in self._shortfalls.items() if key in live}
        self._results = {k: r for k, r in self._results.items() if now - r[1] < _RESULT_KEPT_S}

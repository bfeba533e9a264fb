"""Runs the searches for close hosts without holding up other scheduling.

A search among few hosts runs at once. The shell runs a larger one in a thread, on the offers of
that moment, so whoever takes its result must check that it still fits.
"""

from dataclasses import dataclass
from typing import Self

import structlog

from volery.topology.selection import HostOffer, HostRequest, Selection, Shortfall, select
from volery.topology.snapshot import Topology
from volery_services.scheduler.state.requirements import Requirements

log = structlog.get_logger()

Key = tuple[Requirements, str]
"""The string names the search's purpose, so that searches among different offers stay apart."""

_MOST_OFFERS_INLINE = 100
_RESULT_KEPT_S = 1.0
_RETRY_PAUSES_S = (1, 2, 4, 8, 16, 300)
"""The pauses after consecutive failures of a search. The last one repeats."""
_FAILURE_KEPT_S = 10.0
"""A failure is forgotten if no job has wanted a retry for this long after one was due."""


class SearchFailure(Shortfall):
    """The search raised an exception."""


@dataclass(frozen=True)
class Search:
    key: Key
    topology: Topology
    offers: list[HostOffer]
    demand: HostRequest

    def run(self) -> Selection | Shortfall:
        try:
            return select(self.topology._table, self.offers, self.demand)
        except Exception as error:  # One job's search must not stop the scheduler.
            log.exception("a search for hosts failed", hosts=len(self.offers), demand=self.demand)
            return SearchFailure(f"the search for its hosts failed ({error!r:.200})")


class Searches:
    def __init__(self) -> None:
        self.topology = Topology.empty()
        self.finished = 0
        self._is_dry = False
        self._due: list[Search] = []
        self._under_way: set[Key] = set()
        self._results: dict[Key, tuple[Selection | Shortfall, float]] = {}
        """Each result, and the time at which it expires."""
        self._shortfalls: dict[Key, tuple[Shortfall, int, float]] = {}
        """The last shortfall, the number of failures in a row, and when to forget both."""

    def dry_copy(self) -> Self:
        """Return a copy that runs every search at once, except those that are backing off."""
        dry = type(self)()
        dry.topology, dry._is_dry = self.topology, True
        dry._shortfalls = {key: last for key, last in self._shortfalls.items() if last[1]}
        dry._results = {key: self._results[key] for key in dry._shortfalls if key in self._results}
        return dry

    def begin(self, key: Key, offers: list[HostOffer], demand: HostRequest, now: float) -> None:
        search = Search(key, self.topology, offers, demand)
        if key in self._under_way:
            return
        if self._is_dry or len(offers) <= _MOST_OFFERS_INLINE:
            self.finish(search, search.run(), now)
        else:
            self._under_way.add(key)
            self._due.append(search)

    def take(self, key: Key) -> Selection | Shortfall | None:
        """Return a selection once, or a shortfall until it expires, which limits new searches."""
        result, _ = self._results.get(key, (None, 0))
        if isinstance(result, Selection):
            del self._results[key]
        return result

    def finish(self, search: Search, result: Selection | Shortfall, now: float) -> None:
        """Keep the result for `take`. A failure is kept longer each time, to delay its retry."""
        self.finished += 1
        self._under_way.discard(key := search.key)
        _, failures, _ = self._shortfalls.pop(key, (None, 0, 0))
        expires_at = now + _RESULT_KEPT_S
        if isinstance(result, SearchFailure):
            expires_at = now + (pause_s := _RETRY_PAUSES_S[min(failures, len(_RETRY_PAUSES_S) - 1)])
            result = SearchFailure(f"{result.reason}; it is tried again after {pause_s} s")
            self._shortfalls[key] = (result, failures + 1, expires_at + _FAILURE_KEPT_S)
        elif isinstance(result, Shortfall):
            self._shortfalls[key] = (result, 0, now)
        self._results[key] = (result, expires_at)

    def last_shortfall(self, key: Key) -> Shortfall | None:
        return self._shortfalls[key][0] if key in self._shortfalls else None

    def take_due(self) -> list[Search]:
        """Return the searches that the shell must run and then pass to `finish`."""
        due, self._due = self._due, []
        return due

    def expire(self, now: float) -> None:
        live = self._results.keys() | self._under_way
        self._shortfalls = {k: s for k, s in self._shortfalls.items() if k in live or now < s[2]}
        self._results = {key: result for key, result in self._results.items() if now < result[1]}

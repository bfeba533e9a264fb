"""Feeds: append-only lists of rows, compressed in pages. They hold job changes and the audit.

Each row has a number, which is its time in microseconds, raised if need be so that no two are
equal. So a number is both a cursor and a time, and keeps rising after a restore.
"""

import bisect
import heapq
import operator
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from volery.runtime.fairness import fair_share
from volery_services.scheduler.state.tasks import Packed

Row = list[Any]
"""A row as it is read: its number, and then what was appended."""

NUMBERS_PER_S = 1_000_000

_PAGE_BYTES = 1 << 15
_TRIM_TO = 0.95
_REWINDS_KEPT = 100
_NUMBER = operator.itemgetter(0)


class ChangeRow(NamedTuple):
    """What a feed of changes stores of each. Rows are stored by position, so add fields last."""

    id: int | None
    name: str
    key: str | None
    tags: dict[str, str]
    state: str
    reason: str
    exit_code: int | None = None
    error: str | None = None
    seq: int | None = None


@dataclass(slots=True)
class Page:
    last: int
    """The number of its last row."""
    rows: Packed
    """Rows as JSON, each followed by a comma. All pages but a feed's open one are compressed."""


@dataclass(slots=True)
class Feed:
    pages: list[Page] = field(default_factory=list)
    open: Page = field(default_factory=lambda: Page(0, bytearray()))
    size: int = 0
    """The bytes of `pages`."""
    dropped: int = 0
    """The number of the last row that was dropped for room."""

    def after(self, number: int) -> Iterator[Row]:
        first = bisect.bisect_right(self.pages, number, key=operator.attrgetter("last"))
        for index in range(first, len(self.pages)):
            yield from _rows_after(zlib.decompress(self.pages[index].rows), number)
        if self.open.rows and self.open.last > number:
            yield from _rows_after(bytes(self.open.rows), number)


@dataclass(slots=True)
class Feeds:
    """Feeds that share one numbering and one size, so that no writer pushes out another's rows."""

    by_name: dict[str, Feed] = field(default_factory=dict)
    last: int = 0
    rewinds: list[tuple[int, int]] = field(default_factory=list)
    """For each restore, the numbers between which it has undone all rows."""

    def append(self, name: str, at: float, *values: object) -> None:
        feed = self.by_name.get(name) or self.by_name.setdefault(name, Feed())
        page = feed.open
        page.last = self.last = max(self.last + 1, int(at * NUMBERS_PER_S))
        page.rows += to_json((page.last, *values)) + b","
        if len(page.rows) >= _PAGE_BYTES:
            feed.pages.append(Page(page.last, bytearray(zlib.compress(page.rows, 1))))
            feed.size += len(feed.pages[-1].rows)
            page.rows = bytearray()

    def after(self, names: Iterable[str], number: int) -> Iterator[Row]:
        """Yield the rows of these feeds that follow `number`, oldest first."""
        return heapq.merge(*(feed.after(number) for feed in self._named(names)), key=_NUMBER)

    def last_dropped(self, names: Iterable[str]) -> int:
        return max((feed.dropped for feed in self._named(names)), default=0)

    def was_undone(self, number: int) -> bool:
        """Return whether a reader who has come this far has seen rows that no longer exist."""
        return number > self.last or any(start < number < end for start, end in self.rewinds)

    def on_restored(self, at: float) -> None:
        start, self.last = self.last, max(self.last + 1, int(at * NUMBERS_PER_S))
        self.rewinds = [*self.rewinds, (start, self.last)][-_REWINDS_KEPT:]

    def excess(self, max_bytes: int) -> dict[str, int]:
        """Return up to which number to drop the rows of each feed that is over its fair share."""
        sizes = [feed.size for feed in self.by_name.values()]
        if sum(sizes) <= max_bytes:
            return {}
        share, through = fair_share(sizes, _TRIM_TO * max_bytes), {}
        for name, feed in self.by_name.items():
            size = feed.size
            for page in feed.pages:
                if size <= share:
                    break
                through[name], size = page.last, size - len(page.rows)
        return through

    def drop(self, name: str, through: int) -> None:
        feed = self.by_name[name]
        count = bisect.bisect_right(feed.pages, through, key=operator.attrgetter("last"))
        feed.size -= sum(len(page.rows) for page in feed.pages[:count])
        feed.pages, feed.dropped = feed.pages[count:], through

    def _named(self, names: Iterable[str]) -> list[Feed]:
        return [self.by_name[name] for name in names if name in self.by_name]


def _rows_after(text: bytes, number: int) -> list[Row]:
    rows: list[Row] = from_json(b"[%b]" % text[:-1])
    return rows[bisect.bisect_right(rows, number, key=_NUMBER) :]

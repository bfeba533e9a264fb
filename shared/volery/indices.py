"""The set of an array's task indices, in Slurm's range syntax, stored as ranges."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable
from typing import Self

from volery import limits

_RANGE = re.compile(r"(\d{1,18})(?:\s*-\s*(\d{1,18})(?:\s*:\s*(\d{1,18}))?)?", re.ASCII)


class Indices:
    """An ascending set of indices. An index's position is its place in that order, from 0."""

    __slots__ = ("_firsts", "_positions", "ranges")

    def __init__(self, ranges: Iterable[range]) -> None:
        self.ranges = tuple(ranges)
        self._firsts = [span.start for span in self.ranges]
        self._positions = [0, *itertools.accumulate(map(len, self.ranges))]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `0-15`, `0,6,16-32` or `0-15:4`. An index that is named twice counts once."""
        ranges: list[range] = []
        for span in sorted(map(_parse_range, text.split(",")), key=lambda span: span.start):
            if ranges and ranges[-1].step == span.step == 1 and span.start < ranges[-1].stop:
                ranges[-1] = range(ranges[-1].start, max(ranges[-1].stop, span.stop))
            else:
                ranges.append(span)
        count = sum(map(len, ranges))
        if count > limits.TASKS_PER_JOB:
            raise ValueError(f"{count:,} tasks are over the limit of {limits.TASKS_PER_JOB:,}")
        if any(left[-1] >= right.start for left, right in itertools.pairwise(ranges)):
            if count > limits.OVERLAPPING_TASKS:
                where = f"in an array of over {limits.OVERLAPPING_TASKS:,} tasks"
                raise ValueError(f"a range with a step may not overlap another {where}")
            return cls.of(set().union(*ranges))
        return cls(ranges)

    @classmethod
    def from_stored(cls, text: str) -> Self:
        """Parse what `str` wrote, without applying the limits again."""
        return cls(map(_parse_range, text.split(",")))

    @classmethod
    def of(cls, indices: Iterable[int]) -> Self:
        ranges: list[range] = []
        for index in sorted(indices):
            if ranges and ranges[-1].stop == index:
                ranges[-1] = range(ranges[-1].start, index + 1)
            else:
                ranges.append(range(index, index + 1))
        return cls(ranges)

    def __len__(self) -> int:
        return self._positions[-1]

    def __getitem__(self, position: int) -> int:
        if not 0 <= position < len(self):
            raise IndexError(position)
        at = bisect.bisect_right(self._positions, position) - 1
        return self.ranges[at][position - self._positions[at]]

    def __contains__(self, index: int) -> bool:
        position = self.position(index)
        return position < len(self) and self[position] == index

    def position(self, index: int) -> int:
        """Return how many of the indices are smaller than `index`."""
        at = bisect.bisect_right(self._firsts, index) - 1
        return self._positions[at] + bisect.bisect_left(self.ranges[at], index) if at >= 0 else 0

    def places(self, part: range) -> slice:
        """Return the positions of `part`, which is one of the ranges of an `intersection`."""
        first = self.position(part.start)
        step = self.position(part[1]) - first if len(part) > 1 else 1
        return slice(first, first + step * (len(part) - 1) + 1, step)

    def intersection(self, other: "Indices") -> "Indices":
        shared, own, theirs = [], list(self.ranges), list(other.ranges)
        while own and theirs:
            if common := _common(own[-1], theirs[-1]):
                shared.append(common)
            (own if own[-1].start > theirs[-1].start else theirs).pop()
        return Indices(reversed(shared))

    def __str__(self) -> str:
        return ",".join(map(_format_range, self.ranges))


def _parse_range(text: str) -> range:
    if not (match := _RANGE.fullmatch(text.strip())):
        raise ValueError("expected indices such as 0-15, 0,6,16-32 or 0-15:4")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or step == 0:
        raise ValueError(f"the range {match[0]} is empty")
    return range(first, last + 1, step)


def _common(a: range, b: range) -> range:
    """Intersect two ranges that may have steps, by the Chinese remainder theorem."""
    divisor, step = math.gcd(a.step, b.step), math.lcm(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    strides = (b.start - a.start) // divisor * pow(a.step // divisor, -1, b.step // divisor)
    least = max(a.start, b.start)
    return range(least + (a.start + strides * a.step - least) % step, min(a.stop, b.stop), step)


def _format_range(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")

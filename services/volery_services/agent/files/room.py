"""Decides how much of a disk Volery's copies may take, and who may wait for it. It is pure."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple


class Gang(NamedTuple):
    """Names an attempt of a gang. Every node orders these in the same way, the earliest first."""

    job: int
    task: int
    attempt: int


class Verdict(Enum):
    WAITS = auto()
    NEVER_FITS = auto()
    GIVES_WAY = auto()


def usable(free: int, min_free: int, size: int) -> int:
    """Return the room for copies, one of `size` among them. It leaves its task a little more."""
    return free - min_free - min(size, min_free // 8)


def verdict(size: int, most: int, gang: Gang | None, unstarted: Mapping[Gang, int]) -> Verdict:
    """Decide whether a rank may wait for `size`, if `most` would be usable on an idle node.

    `unstarted` has what the other ranks hold that wait for their gangs. Its own gang's never comes
    free. Two gangs could wait for each other on two nodes, so none waits for an earlier one.
    """
    if size > most - (unstarted.get(gang, 0) if gang else 0):
        return Verdict.NEVER_FITS
    if gang and size > most - sum(held for other, held in unstarted.items() if other <= gang):
        return Verdict.GIVES_WAY
    return Verdict.WAITS

"""Chooses which of a rank's waiting commits to keep, and which to ship next. This module is pure.

A rank that commits alone needs only its latest. A gang's checkpoint counts only if all its ranks
ship the same number, so ranks that must skip some have to tend to the same ones without talking.
They all favour round numbers: those that a higher power of two divides.
"""

from collections.abc import Collection


def superseded(numbers: Collection[int], *, in_gang: bool) -> set[int]:
    """Return the commits to drop. A gang keeps the latest of each roundness, so log2(n) + 1."""
    latest = {_roundness(number) if in_gang else 0: number for number in sorted(numbers)}
    return set(numbers).difference(latest.values())


def next_to_ship(numbers: Collection[int], shipped: int, *, by_roundness: bool) -> int:
    """Return the roundest commit after `shipped`, the highest so far, or else the latest."""
    newer = [number for number in numbers if number > shipped]
    return max(newer, key=_roundness) if newer and by_roundness else max(numbers)


def first_to_give_up(numbers: Collection[int]) -> int:
    """Return the commit that other ranks are least likely to ship, for when the disk is short."""
    return min(numbers, key=lambda number: (_roundness(number), number))


def _roundness(number: int) -> int:
    return number & -number

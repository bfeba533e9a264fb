"""Decides which items of a scatter each rank gets."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

from volery.errors import VoleryError


def divide(
    length: int,
    participants: Sequence[int],
    counts: Sequence[int] | None = None,
    order: Sequence[int] | None = None,
) -> dict[int, slice]:
    """Return each participant's slice of `length` items. Rank `order[N]` gets `counts[N]`."""
    if order is None:
        order = participants
    elif not _are_whole(order) or sorted(order) != list(participants):
        cause = f"order must name each of the {len(participants)} ranks that take part, once"
        raise VoleryError("invalid", cause)
    if counts is None:
        least, spare = divmod(length, len(participants))
        counts = [least + (position < spare) for position in range(len(participants))]
    else:
        counts = _checked(counts, length, len(participants))
    ends = itertools.accumulate(counts)
    return {
        int(rank): slice(end - count, end)
        for rank, count, end in zip(order, counts, ends, strict=True)
    }


def _checked(counts: Sequence[int], length: int, ranks: int) -> list[int]:
    if not _are_whole(counts):
        raise VoleryError("invalid", "counts must be a list of whole numbers, none negative")
    if len(counts) != ranks:
        raise VoleryError("invalid", f"{len(counts)} counts for the {ranks} ranks that take part")
    plain = [int(count) for count in counts]  # A sum of numpy's small integers would wrap.
    if sum(plain) != length:
        raise VoleryError("invalid", f"counts add up to {sum(plain)}, but there are {length} items")
    return plain


def _are_whole(values: Any) -> bool:
    """Return whether `values` is a sequence or 1-D array, not a dict or set, of integers >= 0."""
    is_list = isinstance(values, Sequence) or getattr(values, "ndim", None) == 1
    return is_list and all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in values)

"""Which items of a scatter each rank gets."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

from volery.errors import VoleryError


def divide(
    length: int,
    takers: Sequence[int],
    counts: Sequence[int] | None = None,
    order: Sequence[int] | None = None,
) -> dict[int, slice]:
    """Cut `length` items into one slice for each taker, with none left over or given twice.

    The takers help themselves in `order`, the first of them to the first of `counts`.
    """
    if order is None:
        order = takers
    elif not _are_whole(order) or sorted(order) != list(takers):
        raise VoleryError(
            "invalid", f"order must name each of the {len(takers)} ranks that take part, once"
        )
    if counts is None:
        least, spare = divmod(length, len(takers))
        counts = [least + (place < spare) for place in range(len(takers))]
    else:
        counts = _checked(counts, length, len(takers))
    ends = itertools.accumulate(counts)
    return {
        int(rank): slice(end - count, end)
        for rank, count, end in zip(order, counts, ends, strict=True)
    }


def _checked(counts: Sequence[int], length: int, takers: int) -> list[int]:
    if not _are_whole(counts):
        raise VoleryError("invalid", "counts must be a list of whole numbers, none negative")
    if len(counts) != takers:
        raise VoleryError("invalid", f"{len(counts)} counts for the {takers} ranks that take part")
    plain = [int(count) for count in counts]  # A sum of numpy's small integers would wrap.
    if sum(plain) != length:
        raise VoleryError("invalid", f"counts add up to {sum(plain)}, but there are {length} items")
    return plain


def _are_whole(values: Any) -> bool:
    """And in an order: a dict would be read by its keys."""
    is_list = isinstance(values, Sequence) or getattr(values, "ndim", None) == 1
    return is_list and all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in values)

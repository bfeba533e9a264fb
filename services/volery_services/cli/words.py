"""Counts and lists, as a sentence has them."""

from collections.abc import Sequence

_NAMES_SHOWN = 8


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], total: int | None = None) -> str:
    """The first few. `total` is for names that are themselves only the first of more."""
    shown = names[:_NAMES_SHOWN]
    hidden = (total or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {hidden:,} more" if hidden else "")

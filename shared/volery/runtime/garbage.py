"""Keeps Python's cycle collector off the hot path."""

import gc


def collect_rarely() -> None:
    """Messages die by their counts alone, and a large state would be walked again and again."""
    gc.set_threshold(50_000, 20, 20)

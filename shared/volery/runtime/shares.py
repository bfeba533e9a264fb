"""Moved."""

from volery.runtime.fairness import fair_share

__all__ = ["fair_share"]

"""Moved."""

from volery.runtime.processes import collect_rarely

__all__ = ["collect_rarely"]

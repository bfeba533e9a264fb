"""Moved."""

from volery.transport.connection import RetryPolicy

__all__ = ["RetryPolicy"]

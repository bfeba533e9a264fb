"""Temporary: the renames script deletes this."""

from volery.files.unpacking import apply_attributes

__all__ = ["apply_attributes"]

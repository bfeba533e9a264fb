"""Temporary: the renames script deletes this."""

from volery.files.inputs import read_requirements

__all__ = ["read_requirements"]

"""Temporary: the renames script deletes this."""

from volery.topology.snapshot import spanning_tree, to_nearest

__all__ = ["spanning_tree", "to_nearest"]

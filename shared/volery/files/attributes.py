"""Gives files the modes and times that their listing says."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from volery.files.listing import Entry


def apply_attributes(entries: Iterable[Entry], folder: Path) -> None:
    """Call this once all the files are there, since making a file changes its folder's time.

    The entries must be those of files that were just made, so that no path leads through a link.
    A folder stays open to its owner, who has to move it and later remove it.
    """
    for entry in entries:
        if entry.mode is not None and entry.mtime_ns is not None:
            path = os.path.join(folder, entry.path)
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
            os.chmod(path, entry.mode | (stat.S_IRWXU if entry.kind == "folder" else 0))

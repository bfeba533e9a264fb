"""Copies and seals folders on the node. Links are copied as links, and never followed."""

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from volery import limits
from volery.files.blobs import off_loop
from volery.files.packing import everything_in, without_attributes
from volery.files.unpacking import create, remove

_STEP_BYTES = 16 * limits.MIB
_SLICE_S = 0.05
_BLOCK_BYTES = 4 * limits.KIB


async def copy(source: Path, target: Path) -> None:
    """Into an empty folder, as files that can be written. It can be cancelled between slices."""

    def work_a_while() -> bool:
        until = time.monotonic() + _SLICE_S
        return any(time.monotonic() > until for _ in steps)

    steps = _copying(source, target)
    while await off_loop(work_a_while):
        pass


def seal(folder: Path) -> int:
    """Make a folder and all in it read-only, and return the room that it takes."""
    size = _BLOCK_BYTES
    for entry, source, _ in everything_in(folder):
        size += max(entry.size, _BLOCK_BYTES)
        if entry.kind != "link":
            os.chmod(source, stat.S_IMODE(os.stat(source).st_mode) & ~0o222)
    folder.chmod(0o500)
    return size


def overlay(source: Path, target: Path) -> None:
    """Move all that is in `source` into `target`, over what has the same name, and remove it."""
    folders = [(source, target)]
    for here, there in folders:
        for name in os.listdir(here):
            if all(_is_folder(folder / name) for folder in (here, there)):
                folders.append((here / name, there / name))
            else:
                remove(there / name)
                os.rename(here / name, there / name)
    remove(source)


def warily(path: str, flags: int) -> int:
    """An opener for a name that a job may have swapped for a link or a FIFO."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def write_new(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _copying(source: Path, target: Path) -> Iterator[None]:
    for entry, path, _ in without_attributes(everything_in(source)):
        if new := create(entry, target):
            with new, open(path, "rb", 0, opener=warily) as old:
                while _copy_some(old.fileno(), new.fileno()):
                    yield
        yield


def _copy_some(old: int, new: int) -> int:
    """XFS and Btrfs share the blocks until one side writes, so there a copy is free."""
    try:
        return os.copy_file_range(old, new, _STEP_BYTES)
    except OSError:  # Two file systems, or one that lacks the call.
        return os.sendfile(new, old, None, _STEP_BYTES)

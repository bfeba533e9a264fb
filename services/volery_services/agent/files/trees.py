"""Copies, moves and write-protects folder trees. Symlinks are copied and never followed."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from volery import limits
from volery.files.blobs import off_loop
from volery.files.listing import Entry
from volery.files.packing import everything_in, without_attributes
from volery.files.unpacking import create, remove

_STEP_BYTES = 16 * limits.MIB
_SLICE_S = 0.05
_BLOCK_BYTES = 4 * limits.KIB


async def copy(source: Path, target: Path) -> None:
    """Copy a tree into an empty folder as writable files."""
    await in_slices(_copying(source, target))


async def in_slices(steps: Iterator[None]) -> None:
    """Take the steps in a thread, in slices that allow cancellation."""

    def work_a_while() -> bool:
        until = time.monotonic() + _SLICE_S
        return any(time.monotonic() > until for _ in steps)

    while await off_loop(work_a_while):
        pass


def size_on_disk(entries: Iterable[Entry]) -> int:
    """Return the space that a folder with these entries takes, in whole blocks."""
    return _BLOCK_BYTES * (1 + sum(max(-(-entry.size // _BLOCK_BYTES), 1) for entry in entries))


def seal(folder: Path) -> int:
    """Make a folder tree read-only, and return the disk space that it takes."""
    entries = []
    for entry, source, _ in everything_in(folder):
        entries.append(entry)
        if entry.kind != "link":
            os.chmod(source, stat.S_IMODE(os.stat(source).st_mode) & ~0o222)
    folder.chmod(0o500)
    return size_on_disk(entries)


def overlay(source: Path, target: Path) -> None:
    """Move the contents of `source` into `target`, replacing same-named files, and remove it."""
    folders = [(source, target)]
    for here, there in folders:
        for name in os.listdir(here):
            if all(_is_folder(folder / name) for folder in (here, there)):
                folders.append((here / name, there / name))
            else:
                remove(there / name)
                os.rename(here / name, there / name)
    remove(source)


def open_no_follow(path: str, flags: int) -> int:
    """Open a path without following a link or blocking on a FIFO that a job has put there."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def copy_some(old: int, new: int, most: int = _STEP_BYTES) -> int:
    """Copy the next block and return its size. XFS and Btrfs make this a free reflink."""
    size = min(most, _STEP_BYTES)
    try:
        return os.copy_file_range(old, new, size)
    except OSError:  # The files are on two file systems, or the call is unsupported.
        return os.sendfile(new, old, None, size)


def write_new(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _copying(source: Path, target: Path) -> Iterator[None]:
    for entry, path, _ in without_attributes(everything_in(source)):
        if new := create(entry, target):
            with new, open(path, "rb", 0, opener=open_no_follow) as old:
                while copy_some(old.fileno(), new.fileno()):
                    yield
        yield

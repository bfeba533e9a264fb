"""Reads which file systems are mounted where, as this process sees them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ESCAPE = re.compile(rb"\\([0-7]{3})")


class Mount(NamedTuple):
    device: str
    root: str
    """The folder, within its file system, that is mounted at `point`."""
    point: str


def read() -> list[Mount]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return [Mount(*map(_unescaped, line.split(b" ")[2:5])) for line in lines]


def paths_to(folder: str) -> set[str]:
    """Return the folder's real path, and any others that lead to it through a second mount."""
    real = os.path.realpath(folder)
    paths = {real}
    for candidate in _candidates(Path(real), read()):
        with contextlib.suppress(OSError):  # Another mount may cover it.
            if candidate.samefile(real):
                paths.add(str(candidate))
    return paths


def _candidates(folder: Path, mounts: list[Mount]) -> Iterator[Path]:
    for holder in (it for it in mounts if folder.is_relative_to(it.point)):
        inner = Path(holder.root, folder.relative_to(holder.point))
        for other in mounts:
            if other.device == holder.device and inner.is_relative_to(other.root):
                yield Path(other.point, inner.relative_to(other.root))


def _unescaped(field: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda it: bytes([int(it[1], 8)]), field))

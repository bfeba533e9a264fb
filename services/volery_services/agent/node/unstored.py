"""Keeps results that the store has refused on the node, for as long as its disk has space."""

import asyncio
import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import structlog

from volery.files.blobs import off_loop
from volery.files.unpacking import remove
from volery.messages import subjects
from volery.messages.protocol import Assignment
from volery_services.agent import layout
from volery_services.agent.node import capacity

log = structlog.get_logger()

FOLDER = "unstored"
"""This folder is beside the keepers' folders, so that moving files into it is only a rename."""

_CHECK_S = 2.0

_Measured = dict[Path, tuple[list[str], int]]
"""For each folder of unstored results, the entries and total bytes at its last measurement."""


def set_aside(folder: Path, assignment: Assignment, *, with_scratch: bool) -> Path:
    """Move a rank's result folders out of its keeper's folder, and return their new place.

    They keep their owner, and nobody else can read them. Raise `OSError` on failure.
    """
    name = f"{subjects.token(assignment.user or '-')}.task-{assignment.task}-{assignment.key}"
    place = folder.parent.parent / FOLDER / name
    for passage in (place.parent, place):
        passage.mkdir(exist_ok=True)
        passage.chmod(0o711)
    for part in (layout.RESULTS, *([layout.SCRATCH] if with_scratch else [])):
        with contextlib.suppress(FileNotFoundError):
            os.rename(folder / part, place / part)
            if not (place / part).is_symlink():
                (place / part).chmod(0o700)
    return place


def remove_except_unstored(root: Path) -> None:
    """Remove a folder of the agent's, except for the results that were set aside in it.

    This follows a link at `root`, so no other account may be able to replace that.
    """
    with contextlib.suppress(OSError):
        for entry in root.iterdir():
            if entry.name != FOLDER:
                remove(entry)
        root.rmdir()


async def keep_disk_free(
    roots: Callable[[], Iterable[Path]],
    least_free: int,
    is_busy: Callable[[], bool],
    free_cache: Callable[[Path, int], Awaitable[None]],
) -> None:
    """Keep deleting unstored results whenever a full disk would take the node out of service.

    Nothing is deleted while a rank is on the node, since its use of the disk may be temporary.
    The cache can be fetched again, so `free_cache` comes first.
    """
    measured: _Measured = {}
    while True:
        await asyncio.sleep(_CHECK_S)
        for root in () if is_busy() else roots():
            with contextlib.suppress(OSError):
                await free_cache(root / FOLDER, 2 * least_free)
                await off_loop(_make_room, root / FOLDER, 2 * least_free, measured)


def choose_for_removal(sizes: dict[str, int], needed: int) -> list[str]:
    """Pick folders to free `needed` bytes: each time the oldest of the user who has the most.

    `sizes` is ordered oldest first. Pick none if removing all of them would not be enough.
    """
    by_user: defaultdict[str, list[str]] = defaultdict(list)
    totals: defaultdict[str, int] = defaultdict(int)
    for name in reversed(sizes):
        by_user[user := name.partition(".")[0]].append(name)
        totals[user] += sizes[name]
    chosen: list[str] = []
    while 0 < needed <= sum(totals.values()):
        user = max(totals, key=totals.__getitem__)
        chosen.append(name := by_user[user].pop())
        totals[user] -= sizes[name]
        needed -= sizes[name]
    return chosen


def _make_room(folder: Path, wanted: int, measured: _Measured) -> None:
    if (needed := wanted - shutil.disk_usage(folder).free) <= 0:
        return
    names = sorted(os.listdir(folder), key=lambda name: (folder / name).lstat().st_mtime)
    if folder in measured and measured[folder][0] == names and measured[folder][1] < needed:
        return  # Something else has filled the disk, and walking the same files again is no use.
    sizes = {name: capacity.bytes_on_disk(folder / name) for name in names}
    measured[folder] = names, sum(sizes.values())
    for name in choose_for_removal(sizes, needed):
        log.warning("removed unstored results, as the disk is filling", path=str(folder / name))
        remove(folder / name)

"""Keeps results that the store will never take on the node, for as long as its disk has room."""

import asyncio
import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import structlog

from volery.files.blobs import off_loop
from volery.files.unpacking import remove
from volery.messages import subjects
from volery.messages.protocol import Assignment
from volery_services.agent.pool import layout

log = structlog.get_logger()

FOLDER = "unstored"
"""It lies beside the folder of the keepers, so that moving files there costs nothing."""

_LOOK_S = 2.0


def set_aside(folder: Path, assignment: Assignment, *, with_scratch: bool) -> Path:
    """Move a rank's folders out of its keeper's, and return where they are now.

    They stay their account's, and closed to all others. Raises `OSError`.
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
    roots: Callable[[], Iterable[Path]], least_free: int, is_busy: Callable[[], bool]
) -> None:
    """Remove some of them before the node would leave service for a full disk.

    Nothing goes while a rank is on the node, since it may be filling the disk only for a while.
    """
    while True:
        await asyncio.sleep(_LOOK_S)
        for root in () if is_busy() else roots():
            with contextlib.suppress(OSError):
                await off_loop(_make_room, root / FOLDER, 2 * least_free)


def choose_for_removal(sizes: dict[str, int], needed: int) -> list[str]:
    """Choose among folders, given oldest first: each time the oldest of the user who has most.

    Choose none if removing all of them would not free `needed` bytes.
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


def _make_room(folder: Path, wanted: int) -> None:
    if (needed := wanted - shutil.disk_usage(folder).free) > 0:
        places = sorted(folder.iterdir(), key=lambda place: place.lstat().st_mtime)
        for name in choose_for_removal(
            {place.name: _bytes_on_disk(place) for place in places}, needed
        ):
            log.warning("removed unstored results, as the disk is filling", path=str(folder / name))
            remove(folder / name)


def _bytes_on_disk(place: Path) -> int:
    files = (Path(folder, name) for folder, _, names in os.walk(place) for name in names)
    return sum(512 * file.lstat().st_blocks for file in files)

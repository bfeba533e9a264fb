"""Keeps results that the store will never take on the node, for as long as its disk has room."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import structlog

from volery.files.parcels import off_loop
from volery.files.unpacking import remove
from volery_services.agent import layout

log = structlog.get_logger()

FOLDER = "unstored"
"""It lies beside the folder of the keepers, so that moving files there costs nothing."""

_LOOK_S = 2.0


def set_aside(folder: Path, name: str, *, with_scratch: bool) -> Path:
    """Move a rank's folders out of its keeper's, and return where they are now.

    They stay their account's, and closed to all others. Raises `OSError`.
    """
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


async def keep_disk_free(roots: Callable[[], Iterable[Path]], least_free: int) -> None:
    """Remove the oldest of them before the node would leave service for a full disk."""
    while True:
        await asyncio.sleep(_LOOK_S)
        for root in roots():
            with contextlib.suppress(OSError):
                await off_loop(_make_room, root / FOLDER, 2 * least_free)


def _make_room(folder: Path, wanted: int) -> None:
    if shutil.disk_usage(folder).free < wanted:
        for place in sorted(folder.iterdir(), key=lambda place: place.lstat().st_mtime):
            if shutil.disk_usage(folder).free < wanted:
                log.warning("removed unstored results, as the disk is filling", path=str(place))
                remove(place)

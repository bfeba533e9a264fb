"""Gives each rank a short path to its own TMPDIR.

Programs make sockets there, and the path of a socket may have only 107 bytes, of which Ray takes
68. So a keeper's folder with a long path is reached through a link in /tmp. The link is not the
last part of TMPDIR, because `find` and `du` would not follow it there.
"""

import contextlib
import os
from pathlib import Path

from volery_services.agent import layout

LINK_PREFIX = "volery-"

_LONGEST_BYTES = 32
_PLACES = ("/tmp", "/var/tmp")


def short_path(folder: Path) -> str:
    """Return the TMPDIR for the rank in a keeper's folder, and make the link if it is missing."""
    direct = f"{folder}/{layout.TMP}"
    for link in _links(folder) if len(os.fsencode(direct)) > _LONGEST_BYTES else ():
        with contextlib.suppress(OSError):
            if not _leads_to(link, folder):
                os.symlink(folder, link)
            return f"{link}/{layout.TMP}"
    return direct


def refresh_link(folder: Path) -> None:
    """Touch the link to this folder's TMPDIR. Unless that is repeated, systemd removes it."""
    for link in _links(folder):
        if _leads_to(link, folder):
            with contextlib.suppress(OSError):
                os.utime(link, follow_symlinks=False)


def remove_link(folder: Path) -> None:
    for link in _links(folder):
        if _leads_to(link, folder):
            with contextlib.suppress(OSError):
                os.unlink(link)


def _links(folder: Path) -> list[str]:
    return [f"{place}/{LINK_PREFIX}{folder.name}" for place in _PLACES]


def _leads_to(link: str, folder: Path) -> bool:
    """Return whether `link` points to the folder and is ours, so that nobody can change it."""
    try:
        return os.lstat(link).st_uid == os.geteuid() and os.readlink(link) == str(folder)
    except OSError:
        return False

"""Keeps a data volume usable when jobs move from one shared account to an account for each user.

What the shared account owns goes to the first admin, so that one person loses no right. It keeps
that account's group, which every job has, with the rights that the owner had. Folders become
sticky, so that nobody can remove or replace what another user adds.
"""

import os
import stat
from collections.abc import Iterator

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_OF_A_NEW_VOLUME = {"lost+found"}


def open_to_all_users(folder: str, shared: int, first_admin: int) -> None:
    """Convert a volume that the uid and gid `shared` owned. A second run changes nothing."""
    top = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        is_new = os.fstat(top).st_uid == 0 and set(os.listdir(top)) <= _OF_A_NEW_VOLUME
        # A folder is changed after its contents, so that an interrupted run is taken up again.
        for descriptor in _shared_entries(top, shared):
            _hand_over(descriptor, shared, first_admin)
        if is_new or _is_shared(os.fstat(top), shared):
            _hand_over(top, shared, first_admin)
    finally:
        os.close(top)


def _shared_entries(folder: int, shared: int) -> Iterator[int]:
    """Yield open descriptors of the shared account's entries, as a job could swap a path."""
    for name in os.listdir(folder):
        try:
            if not _is_shared(os.lstat(name, dir_fd=folder), shared):
                continue
            entry = os.open(name, _OPEN, dir_fd=folder)
        except FileNotFoundError:
            continue
        try:
            if _is_shared(status := os.fstat(entry), shared):
                if stat.S_ISDIR(status.st_mode):
                    yield from _shared_entries(entry, shared)
                yield entry
        finally:
            os.close(entry)


def _is_shared(status: os.stat_result, shared: int) -> bool:
    """Return whether the shared account owns the entry, or has it as a Kubernetes fsGroup."""
    if stat.S_ISDIR(status.st_mode):
        by_group = (status.st_uid, status.st_gid) == (0, shared) and status.st_mode & stat.S_ISGID
        return status.st_uid == shared or bool(by_group)
    return stat.S_ISREG(status.st_mode) and status.st_uid == shared


def _hand_over(entry: int, shared: int, first_admin: int) -> None:
    mode = os.fstat(entry).st_mode
    sticky = stat.S_ISVTX if stat.S_ISDIR(mode) else 0
    os.fchmod(entry, mode & 0o777 | (mode & stat.S_IRWXU) >> 3 | sticky)
    os.fchown(entry, first_admin, shared)

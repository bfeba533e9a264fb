"""Finds and removes the files and the shared memory that ended jobs have left on a node."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from volery.files.unpacking import remove
from volery_services.agent.isolation import mount_table, tmpdir
from volery_services.agent.isolation.tenancy import IsolationSettings
from volery_services.agent.keeper import rights

_SHARED_MEMORY = "/dev/shm"
_SEGMENTS = "/proc/sysvipc/shm"
_IPC_RMID = 0
_BLOCK_BYTES = 512


class LeftoverFiles(NamedTuple):
    paths: list[str]
    segments: dict[int, int]
    """The owner of each System V segment, by id. Segments are cleaned if /dev/shm is."""


def find(isolation: IsolationSettings) -> LeftoverFiles:
    """Return what jobs have left in the cleaned folders, except mounts and others' files."""
    paths = [entry.path for folder in isolation.cleaned for entry in _of_jobs(isolation, folder)]
    if paths:
        needed = [*isolation.spared, *(mount.point for mount in mount_table.read())]
        paths = [it for it in paths if not any(f"{path}/".startswith(f"{it}/") for path in needed)]
    return LeftoverFiles(
        paths, dict(_segments(isolation)) if _SHARED_MEMORY in isolation.cleaned else {}
    )


def remove_all(leftovers: LeftoverFiles) -> list[str]:
    """Remove the leftovers, and return the paths that could not be removed."""
    for path in leftovers.paths:
        remove(Path(path))
    for segment, owner in leftovers.segments.items():
        with ThreadPoolExecutor(1) as thread:  # Without CAP_SYS_ADMIN, only its owner may.
            if owner != os.geteuid():
                thread.submit(rights.drop_in_thread, (owner, owner, ()), None).result()
            thread.submit(ctypes.CDLL(None).shmctl, segment, _IPC_RMID, None).result()
    return list(filter(os.path.lexists, leftovers.paths))


def bytes_in_memory(isolation: IsolationSettings, before: float) -> int:
    """Return the tmpfs bytes used by jobs' files that were last changed before `before`."""
    in_memory = {it.mountpoint for it in psutil.disk_partitions(all=True) if it.fstype == "tmpfs"}
    paths = [path for path in find(isolation).paths if os.path.dirname(path) in in_memory]
    size = 0
    while paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path := paths.pop())
            size += status.st_blocks * _BLOCK_BYTES if status.st_ctime < before else 0
            if not os.path.islink(path):
                paths += [f"{path}/{name}" for name in os.listdir(path)]
    return size


def _of_jobs(isolation: IsolationSettings, folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                owner = entry.stat(follow_symlinks=False).st_uid
                if isolation.is_job_uid(owner) and not _is_link_to_a_keeper(isolation, entry):
                    yield entry


def _is_link_to_a_keeper(isolation: IsolationSettings, entry: os.DirEntry[str]) -> bool:
    if not (entry.name.startswith(tmpdir.LINK_PREFIX) and entry.is_symlink()):
        return False
    return any(map(Path(os.readlink(entry)).is_relative_to, isolation.spared))


def _segments(isolation: IsolationSettings) -> Iterator[tuple[int, int]]:
    with contextlib.suppress(FileNotFoundError), open(_SEGMENTS) as table:
        names = next(table).split()
        for line in table:
            row = dict(zip(names, line.split(), strict=True))
            if row["nattch"] == "0" and isolation.is_job_uid(creator := int(row["cuid"])):
                yield int(row["shmid"]), creator

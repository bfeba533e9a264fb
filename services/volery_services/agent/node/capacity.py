"""Measures the CPUs, memory and disk of this machine, or of the agent's container."""

import contextlib
import os
import platform
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from volery_services.agent.guard.core import offer_of

CGROUPS = Path("/sys/fs/cgroup")
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 10 << 30, 100 << 30
_MEMBERSHIP = Path("/proc/self/cgroup")
_SECTOR_BYTES = 512


def cpus(root: Path = CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """Return the CPUs allowed by the affinity and any cgroup quota, rounded and at least 0.001."""
    bounds = [float(len(os.sched_getaffinity(0)))]
    for group in _groups("cpu", root, membership):
        in_v1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        quota = _numbers(group / "cpu.max") or in_v1
        if len(quota) == 2:
            bounds.append(quota[0] / quota[1])
    return max(round(min(bounds), 3), 0.001)


def memory_bytes(root: Path = CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    bounds = [psutil.virtual_memory().total]
    for group in _groups("memory", root, membership):
        bounds += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return max(min(bounds), 1)


def memory_to_offer() -> int:
    """Return the memory that is left for jobs, once the agent and the guard have theirs."""
    return offer_of(memory_bytes())


def memory_cgroups(start: Path | None = None) -> list[str]:
    """Return the cgroups whose memory limits apply to this one, or else to this process."""
    levels = (start, *start.parents) if start else _groups("memory", CGROUPS, _MEMBERSHIP)
    return [str(level) for level in levels if os.path.exists(level / "memory.stat")]


def oom_kill_counter(root: Path = CGROUPS, membership: Path = _MEMBERSHIP) -> Path | None:
    """Return the file that counts OOM kills in this process's memory cgroup, if there is one."""
    # A container may be told its cgroup's full path, yet have that cgroup mounted at the root.
    groups = _groups("memory", root, membership)
    files = (group / name for group in groups for name in ("memory.events", "memory.oom_control"))
    return next(filter(os.path.exists, files), None)


def disk_bytes(home: Path, spared: int) -> int:
    """Return the free disk space, less the `spared` bytes that keep the node in service."""
    return max(shutil.disk_usage(home).free - spared, 0)


def cache_bytes(disks_bytes: Iterable[int]) -> int:
    """Return the default size of the cache: half of the smallest disk that it may be on.

    An image with CUDA needs tens of GB. The cache gives way when the disk is short of room.
    """
    return min(max(min(disks_bytes, default=0) // 2, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES)


class Usage(NamedTuple):
    device: int
    size: int


def sizes_below(folders: Iterable[Path]) -> dict[Path, Usage]:
    """Return the disk space that each entry of these folders takes."""
    sizes = {}
    for path in (path for folder in folders for path in folder.glob("*")):
        with contextlib.suppress(OSError):
            sizes[path] = Usage(path.lstat().st_dev, bytes_on_disk(path))
    return sizes


def bytes_on_disk(top: Path) -> int:
    """Return the space that a tree takes, without following links. Its files may come and go."""
    size, paths = 0, [str(top)]
    while paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path := paths.pop())
            size += _SECTOR_BYTES * status.st_blocks // max(_names_of(status), 1)
            if stat.S_ISDIR(status.st_mode):
                paths += [f"{path}/{name}" for name in os.listdir(path)]
    return size


def _names_of(status: os.stat_result) -> int:
    return 1 if stat.S_ISDIR(status.st_mode) else status.st_nlink


def labels() -> dict[str, str]:
    return {
        "system": platform.system().lower(),
        "arch": platform.machine(),
        "python": ".".join(platform.python_version_tuple()[:2]),
    }


def own_cgroups(root: Path = CGROUPS, membership: Path = _MEMBERSHIP) -> dict[str, Path]:
    """Return this process's cgroup folders: by controller in v1, and under "" in v2."""
    lines = membership.read_text().splitlines() if membership.exists() else ()
    fields = (line.split(":", 2) for line in lines)
    return {n: root / n / path.lstrip("/") for _, names, path in fields for n in names.split(",")}


def _groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, since a limit on any of them applies."""
    for name, folder in own_cgroups(root, membership).items():
        if name in ("", controller):
            yield from (level for level in (folder, *folder.parents) if level.is_relative_to(root))


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a cgroup file, without `max` and `-1`, which mean no limit."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []

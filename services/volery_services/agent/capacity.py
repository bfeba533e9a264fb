"""What this machine, or the container that the agent runs in, has to offer."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cpus(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The smaller of the CPU affinity and any cgroup quota, in thousandths and never zero."""
    bounds = [float(len(os.sched_getaffinity(0)))]
    for group in _groups("cpu", root, membership):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            bounds.append(quota[0] / quota[1])
    return max(round(min(bounds), 3), 0.001)


def memory_bytes(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    bounds = [psutil.virtual_memory().total]
    for group in _groups("memory", root, membership):
        bounds += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return max(min(bounds), 1)


def disk_bytes(home: Path, spared: int) -> int:
    """What is free now, less the room that the node needs to stay in service."""
    return max(shutil.disk_usage(home).free - spared, 0)


def labels() -> dict[str, str]:
    return {
        "system": platform.system().lower(),
        "arch": platform.machine(),
        "python": ".".join(platform.python_version_tuple()[:2]),
    }


def _groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Our cgroup and those above it, under v1 and v2: a limit on any of them binds us."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / controller if controllers else root
            yield from (mount / level for level in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The file's numbers. `max` and `-1`, which mean no limit, are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []

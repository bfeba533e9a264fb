"""Finds where the agent may make cgroups, and makes two per keeper: for it and for its ranks.

Their names include the keeper's pid, so any agent can remove them once that process has died.
"""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from volery_services.agent.keeper import cgroup_limits
from volery_services.agent.node import capacity

Cgroup = dict[str, Any]
"""The paths of one keeper's cgroups, as plain data for `keeper.cgroup_limits`."""

_CONTROLLERS = ("memory", "cpu", "pids")
_LEAF = "volery-agent"
"""The agent moves into this cgroup, since in v2 one with limited children may hold no process."""
_SYSTEMD = Path("/run/systemd/system")
_DELEGATION_MARKS = {"trusted.delegate", "user.delegate"}


class Unavailable(Exception):
    """The agent cannot use cgroups. The message gives the reason."""


@dataclass(frozen=True)
class Cgroups:
    """Where keepers' cgroups are made. With version 0 there are none, and keepers poll memory."""

    version: int = 0
    parents: dict[str, Path] = field(default_factory=dict)
    """The parent cgroup's folder for each controller."""
    shared_kill_count: str | None = None
    """The file that counts the container's OOM kills, used when keepers get no cgroups."""

    @property
    def mode(self) -> str:
        return f"cgroup v{self.version}" if self.version else "watched"

    def make(self, keeper: int, name: str) -> Cgroup:
        stem = f"{_prefix()}{keeper}-{name}"
        folders = {controller: f"{p}/{stem}-rank" for controller, p in self.parents.items()}
        outside = list({f"{parent}/{stem}-keeper" for parent in self.parents.values()})
        for folder in {*folders.values(), *outside}:
            os.mkdir(folder)
        own_count = folders and _kill_count(folders["memory"], self.version)
        return {
            "version": self.version,
            "folders": folders,
            "outside": outside,
            "kill_count": own_count or self.shared_kill_count,
        }

    def sweep(self) -> None:
        """Remove dead keepers' cgroups. The kernel refuses for any that still has a process."""
        ours = re.compile(rf"{_prefix()}([0-9]+)-\w+-(rank|keeper)")
        for parent in set(self.parents.values()):
            for folder in parent.glob("volery-*"):
                if (name := ours.fullmatch(folder.name)) and not psutil.pid_exists(int(name[1])):
                    with contextlib.suppress(OSError):
                        folder.rmdir()


def find(chosen: str) -> Cgroups:
    """Return the usable cgroups without changing them. `chosen` is `auto`, `off` or a path."""
    if chosen == "off":
        raise Unavailable("the setting `cgroup` is off")
    own = capacity.own_cgroups()
    if "memory" in own:
        return _find_v1(own, chosen)
    if "" in own:
        return _find_v2(own[""], chosen)
    raise Unavailable("the kernel has no cgroups for memory")


def claim(cgroups: Cgroups) -> None:
    """Prepare what `find` returned for use. This moves only the agent and its descendants."""
    if cgroups.version == 2:
        parent = cgroups.parents["memory"]
        try:
            for pid in _processes_in(parent) & _our_processes():
                (parent / _LEAF).mkdir(exist_ok=True)
                with contextlib.suppress(ProcessLookupError):
                    (parent / _LEAF / "cgroup.procs").write_text(str(pid))
            (parent / "cgroup.subtree_control").write_text("+" + " +".join(_CONTROLLERS))
        except OSError as error:
            raise Unavailable(f"{parent} cannot be divided: {error.strerror}") from None
    cgroups.sweep()


def without_limits() -> Cgroups:
    counter = capacity.oom_kill_counter()
    return Cgroups(shared_kill_count=str(counter) if counter else None)


def members(cgroup: Cgroup) -> set[int]:
    """Return the pids in a rank's cgroup, which include the keeper's until it has left."""
    try:
        return _processes_in(Path(cgroup["folders"]["pids"]))
    except (KeyError, OSError):
        return set()


def had_oom_kill(cgroup: Cgroup) -> bool:
    """Return whether the kernel has made an OOM kill in the rank's cgroup."""
    return bool(cgroup["folders"] and cgroup_limits.count_kills(cgroup["kill_count"]))


def _find_v1(own: dict[str, Path], chosen: str) -> Cgroups:
    if missing := [name for name in _CONTROLLERS if name not in own]:
        raise Unavailable(f"cgroup v1 lacks the controller {missing[0]}")
    parents = {
        name: (_under(capacity.CGROUPS / name, chosen) or own[name]).resolve()
        for name in _CONTROLLERS
    }
    for folder in parents.values():
        _must_be_writable(folder)
    if not (parents["cpu"] / "cpu.cfs_quota_us").exists():
        raise Unavailable("the kernel has no CPU quotas")
    return Cgroups(1, parents)


def _find_v2(own: Path, chosen: str) -> Cgroups:
    parent = _under(capacity.CGROUPS, chosen) or (own.parent if own.name == _LEAF else own)
    _must_be_writable(parent)
    if chosen == "auto" and _SYSTEMD.is_dir() and not _DELEGATION_MARKS & {*os.listxattr(parent)}:
        raise Unavailable(f"systemd has not delegated {parent}")
    offered = (parent / "cgroup.controllers").read_text().split()
    if missing := [name for name in _CONTROLLERS if name not in offered]:
        raise Unavailable(f"{parent} has not been given the controller {missing[0]}")
    if not _processes_in(parent) <= _our_processes():
        raise Unavailable(f"{parent} has other processes in it")
    # Moving a process between cgroups needs write access to their common ancestor.
    _must_be_writable(Path(os.path.commonpath((own, parent))))
    return Cgroups(2, dict.fromkeys(_CONTROLLERS, parent))


def _under(mount: Path, chosen: str) -> Path | None:
    return None if chosen == "auto" else mount / chosen.lstrip("/")


def _must_be_writable(folder: Path) -> None:
    if not os.path.isdir(folder):
        raise Unavailable(f"there is no {folder}")
    if not (os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK)):
        raise Unavailable(f"{folder} is not writable")


def _prefix() -> str:
    """Return the prefix of our cgroups' names. It names the PID namespace, as they contain pids."""
    return f"volery-{os.stat('/proc/self/ns/pid').st_ino}-"


def _our_processes() -> set[int]:
    return {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}


def _processes_in(folder: Path) -> set[int]:
    return set(map(int, (folder / "cgroup.procs").read_text().split()))


def _kill_count(folder: str, version: int) -> str:
    return f"{folder}/{'memory.oom_control' if version == 1 else 'memory.events'}"

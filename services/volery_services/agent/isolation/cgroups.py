"""Finds where this agent may make cgroups, and makes two for each keeper: its own and its ranks'.

They are named after the keeper's process, so whoever finds them after it has died may remove them.
"""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from volery_services.agent.keeper import bounds
from volery_services.agent.node import capacity

Cgroup = dict[str, Any]
"""One keeper's, as plain data for `keeper.bounds`."""

_CONTROLLERS = ("memory", "cpu", "pids")
_LEAF = "volery-agent"
"""In v2 a cgroup with limits below it may hold no process, so an agent moves into this one."""
_SYSTEMD = Path("/run/systemd/system")
_DELEGATION_MARKS = {"trusted.delegate", "user.delegate"}


class Unavailable(Exception):
    """Says why."""


@dataclass(frozen=True)
class Cgroups:
    """With version 0 there are none, and keepers watch memory themselves."""

    version: int = 0
    parents: dict[str, Path] = field(default_factory=dict)
    """By controller."""
    shared_kill_count: str | None = None
    """With no cgroups to make, our own still tells of the kernel's kills in the container."""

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
        """Remove those of dead keepers. The kernel keeps any that still has a process."""
        ours = re.compile(rf"{_prefix()}([0-9]+)-\w+-(rank|keeper)")
        for parent in set(self.parents.values()):
            for folder in parent.glob("volery-*"):
                if (name := ours.fullmatch(folder.name)) and not psutil.pid_exists(int(name[1])):
                    with contextlib.suppress(OSError):
                        folder.rmdir()


def find(chosen: str) -> Cgroups:
    """Changes nothing. `chosen` is `auto`, `off`, or a path as in /proc/self/cgroup."""
    if chosen == "off":
        raise Unavailable("the setting `cgroup` is off")
    own = capacity.own_cgroups()
    if "memory" in own:
        return _find_v1(own, chosen)
    if "" in own:
        return _find_v2(own[""], chosen)
    raise Unavailable("the kernel has no cgroups for memory")


def claim(cgroups: Cgroups) -> None:
    """Make ready what `find` found. No process is moved but this one and its descendants."""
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


def none() -> Cgroups:
    own = capacity.own_cgroups()
    version, folder = (1, own["memory"]) if "memory" in own else (2, own.get(""))
    return Cgroups(shared_kill_count=_kill_count(str(folder), version) if folder else None)


def members(cgroup: Cgroup) -> set[int]:
    """The processes of its rank, and the keeper until it has stepped out."""
    try:
        return _processes_in(Path(cgroup["folders"]["pids"]))
    except (KeyError, OSError):
        return set()


def has_killed(cgroup: Cgroup) -> bool:
    """Whether the kernel has killed any of its processes for memory."""
    return bool(cgroup["folders"] and bounds.count_kills(cgroup["kill_count"]))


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
    # A keeper could not move in otherwise.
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
    """A process's number means nothing in another PID namespace."""
    return f"volery-{os.stat('/proc/self/ns/pid').st_ino}-"


def _our_processes() -> set[int]:
    return {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}


def _processes_in(folder: Path) -> set[int]:
    return set(map(int, (folder / "cgroup.procs").read_text().split()))


def _kill_count(folder: str, version: int) -> str:
    return f"{folder}/{'memory.oom_control' if version == 1 else 'memory.events'}"

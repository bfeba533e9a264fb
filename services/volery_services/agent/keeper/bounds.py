"""Holds each rank to its limits, in the one cgroup that the keeper has for all of them.

Moving between cgroups can cost ten times what a launch does. So the keeper waits inside, where a
rank is born at no cost, and steps out only once the rank lasts. The CPU quota begins then.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PERIOD_US = 100_000  # The kernel's default.
_LEAST_QUOTA_US = 1000
_RESIDUE_BYTES = 16 << 20
_OOM_SCORE = "/proc/self/oom_score_adj"


class Bounds:
    """`cgroup` is as `cgroups.Cgroups.make` gives it. A limit of 0 is none."""

    def __init__(self, cgroup: "dict[str, Any]") -> None:
        self._folders: dict[str, str] = cgroup["folders"]
        self._outside: list[str] = cgroup["outside"]
        self._version: int = cgroup["version"]
        self._kill_count: str | None = cgroup["kill_count"]
        self._kills = 0
        self._cpus = 0.0
        self._is_inside = False
        self._own_score = read(_OOM_SCORE)
        self._written = {_OOM_SCORE: self._own_score}
        if self._version == 1:
            self._swappiness = read(self._file("memory.swappiness"))

    @property
    def are_enforced(self) -> bool:
        return bool(self._folders)

    def step_in(self, cpus: float, memory: int, processes: int) -> None:
        if self._folders:
            self._limit_memory(memory)
            self._set(self._file("pids.max"), str(processes or "max"))
            if not self._is_inside:
                self._limit_cpus(0)
                self._move_to(set(self._folders.values()))
                self._is_inside = True
        else:
            self._kills = count_kills(self._kill_count)
        # If the machine runs short, those that reserved no memory are the first to go.
        self._try(_OOM_SCORE, self._own_score if memory else "1000")
        self._cpus = cpus

    def step_out(self) -> None:
        self._try(_OOM_SCORE, self._own_score)
        if self._is_inside:
            self._is_inside = False
            try:  # noqa: SIM105
                self._move_to(set(self._outside))
            except OSError:  # Sharing the rank's limits is better than ending it.
                pass
            self._limit_cpus(self._cpus)

    def lift_quota(self) -> None:
        """Dying takes CPU time too."""
        self._cpus = 0
        if self._folders:
            self._limit_cpus(0)

    def has_killed(self) -> bool:
        """Whether the kernel has killed for memory: here, or else in the container meanwhile.

        A keeper whose own cgroup has seen a kill gets no further rank.
        """
        return count_kills(self._kill_count) > self._kills

    def peak_bytes(self) -> int | None:
        """With cached files, and over all the ranks so far. Before Linux 5.19, v2 keeps none."""
        name = "memory.max_usage_in_bytes" if self._version == 1 else "memory.peak"
        return int(peak) if (peak := read(self._file(name))) else None

    def _limit_memory(self, memory: int) -> None:
        """With no swap, in which an overrun would crawl on unseen."""
        if self._version == 1:
            self._set(self._file("memory.limit_in_bytes"), str(memory or -1))
            self._try(self._file("memory.swappiness"), "0" if memory else self._swappiness)
        else:
            self._set(self._file("memory.max"), str(memory or "max"))
            self._try(self._file("memory.swap.max"), "0" if memory else "max")

    def _limit_cpus(self, cpus: float) -> None:
        """v1 refuses a quota above its parent's, which binds anyway."""
        quota = cpus and max(round(cpus * _PERIOD_US), _LEAST_QUOTA_US)
        if self._version == 1:
            self._try(self._file("cpu.cfs_quota_us"), str(quota or -1))
        else:
            self._try(self._file("cpu.max"), f"{quota or 'max'} {_PERIOD_US}")

    def _move_to(self, folders: set[str]) -> None:
        """In v1 a lone thread can move, which takes no machine-wide lock."""
        for folder in folders:
            _write(f"{folder}/{'tasks' if self._version == 1 else 'cgroup.procs'}", "0")

    def _file(self, name: str) -> str:
        return f"{self._folders[name.partition('.')[0]]}/{name}"

    def _set(self, path: str, value: str) -> None:
        if self._written.get(path) != value:
            _write(path, value)
            self._written[path] = value

    def _try(self, path: str, value: str) -> None:
        try:
            self._set(path, value)
        except OSError:
            self._written[path] = value


def has_residue(cgroup: "dict[str, Any]") -> bool:
    """Files that a rank left in memory stay charged, and would count against the next one."""
    if not (folder := cgroup["folders"].get("memory")):
        return False
    name = "memory.usage_in_bytes" if cgroup["version"] == 1 else "memory.current"
    return int(read(f"{folder}/{name}") or 2 * _RESIDUE_BYTES) > _RESIDUE_BYTES


def count_kills(path: str | None) -> int:
    count = read(path).partition("oom_kill ")[2] if path else ""
    return int(count.split()[0]) if count else 0


def read(path: str) -> str:
    """Empty if it cannot be read."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 4096).decode().strip()
        finally:
            os.close(file)
    except OSError:
        return ""


def _write(path: str, value: str) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        os.write(file, value.encode())
    finally:
        os.close(file)

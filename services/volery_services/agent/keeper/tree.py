"""Signals every descendant of this process, `setsid` or not, without cgroups.

A process may fork between being listed and being signalled. So each is signalled before its
children are read, and passes are repeated until one finds nothing new.
"""

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SIGINT, SIGKILL, SIGTERM, SIGCHLD, SIGCONT, SIGSTOP = 2, 9, 15, 17, 18, 19

_AT_REST = b"TtZXD"  # The parent of a vfork stays in D for as long as its child is stopped.
_FREEZE_S = 0.5


def send(number: int, spared: int = 0) -> list[int]:
    """Make one pass, parents first, and return the processes that it found."""
    found = _children(os.getpid())
    for pid in found:
        kill(pid, 0 if pid == spared else number)
        found += _children(pid)
    return found


def descendants() -> list[int]:
    return send(0)


def running() -> dict[int, str]:
    """The names of the descendants that have not exited, by process id."""
    stats = {pid: stat_of(pid) for pid in descendants()}
    return {pid: name for pid, (name, fields) in stats.items() if fields[:1] not in ([], [b"Z"])}


def cpu_seconds() -> float:
    """The CPU time of all descendants, with that of the children that they have waited for."""
    ticks = sum(int(field) for pid in descendants() for field in stat_of(pid)[1][11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def freeze() -> list[int]:
    """Stop the whole tree, and return its processes."""
    give_up_at = time.monotonic() + _FREEZE_S  # A setuid descendant may be beyond our rights.
    known = send(SIGSTOP)
    while True:
        were_at_rest = all(map(_is_at_rest, known))
        earlier, known = known, send(SIGSTOP)
        if (were_at_rest and set(known) <= set(earlier)) or time.monotonic() > give_up_at:
            return known
        time.sleep(0.001)


def thaw(frozen: list[int]) -> None:
    for pid in reversed(frozen):  # Children first, so that no shell sees its child stopped.
        kill(pid, SIGCONT)


def send_once(number: int, to_spare: "Callable[[list[int]], set[int]]") -> None:
    """Signal each process exactly once. What they start in response is left alone."""
    frozen = freeze()
    spared = to_spare(frozen)
    for pid in frozen:
        if pid not in spared:
            kill(pid, number)
    thaw(frozen)


def kill(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return


def stat_of(pid: int) -> tuple[str, list[bytes]]:
    """A process's name, and the fields that follow it in /proc/PID/stat."""
    name, _, fields = read_proc(pid, "stat").partition(b"(")[2].rpartition(b") ")
    return name.decode(errors="replace"), fields.split()


def read_proc(pid: int, name: str) -> bytes:
    """Nothing, for a process that is gone or not ours to read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _children(pid: int) -> list[int]:
    return [int(child) for text in _read_threads(pid, "children") for child in text.split()]


def _is_at_rest(pid: int) -> bool:
    return all(text.rpartition(b") ")[2][:1] in _AT_REST for text in _read_threads(pid, "stat"))


def _read_threads(pid: int, name: str) -> list[bytes]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    texts = []
    for thread in threads:
        try:
            with open(f"/proc/{pid}/task/{thread}/{name}", "rb") as file:
                texts.append(file.read())
        except OSError:
            continue  # The thread has just exited.
    return texts

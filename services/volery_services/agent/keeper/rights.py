"""Gives up the agent's rights for a job's: in a process about to run it, or in a thread.

`ids` are a uid, a gid and the further groups. `walls` are as `landlock.Rules` takes them.
"""

import ctypes
import errno
import os

from volery_services.agent.keeper import landlock

Ids = tuple[int, int, tuple[int, ...]]
Walls = tuple[list[str], list[str], list[str]]

# setgroups, setresgid and setresuid. The C library's would change every thread of the process.
_SYSTEM_CALLS = {
    "x86_64": (116, 119, 117),
    "aarch64": (159, 149, 147),
    "riscv64": (159, 149, 147),
    "ppc64le": (81, 169, 164),
}

_libc = ctypes.CDLL(None, use_errno=True)


def take_in_process(ids: Ids | None, ruleset: int | None) -> None:
    if ruleset is not None:
        landlock.confine(ruleset)
    if ids:
        uid, gid, groups = ids
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def take_in_thread(ids: Ids | None, walls: Walls | None) -> None:
    """The real uid stays, so that the job cannot signal it. So it must start no program."""
    if walls:
        rules = landlock.Rules()
        try:
            landlock.confine(rules.ruleset_for(*walls))
        finally:
            rules.close()
    if ids:
        uid, gid, groups = ids
        if not (numbers := _SYSTEM_CALLS.get(machine := os.uname().machine)):
            raise OSError(errno.ENOSYS, f"not supported on {machine}")
        listed = (ctypes.c_uint32 * len(groups))(*groups)
        arguments = ((len(groups), ctypes.addressof(listed)), (-1, gid, -1), (-1, uid, -1))
        for number, values in zip(numbers, arguments, strict=True):
            if _libc.syscall(*map(ctypes.c_long, (number, *values))):
                raise OSError(code := ctypes.get_errno(), os.strerror(code))


def look_as(ids: Ids | None) -> None:
    """Have this thread open files as that account, or with None as itself again.

    Root then needs no CAP_SYS_PTRACE to read /proc about the account's processes.
    """
    uid, gid = ids[:2] if ids else (os.geteuid(), os.getegid())
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)

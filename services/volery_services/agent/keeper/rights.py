"""Drops the agent's privileges to those of a job, in a forked process or in a single thread."""

import ctypes
import errno
import os

from volery_services.agent.keeper import landlock

Ids = tuple[int, int, tuple[int, ...]]
"""A uid, a gid and the supplementary groups."""
Sandbox = tuple[list[str], list[str], list[str]]
"""The hidden, readable and writable paths, as `landlock.RulesetCache` takes them."""

# The numbers of setgroups, setresgid and setresuid. The libc wrappers change every thread.
_SYSTEM_CALLS = {
    "x86_64": (116, 119, 117),
    "aarch64": (159, 149, 147),
    "riscv64": (159, 149, 147),
    "ppc64le": (81, 169, 164),
}

_libc = ctypes.CDLL(None, use_errno=True)


def drop_in_process(ids: Ids | None, ruleset: int | None) -> None:
    if ruleset is not None:
        landlock.confine(ruleset)
    if ids:
        uid, gid, groups = ids
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def drop_in_thread(ids: Ids | None, sandbox: Sandbox | None) -> None:
    """Give this thread the job's rights. It must not start programs, since it keeps the real uid so
    that the job cannot signal it."""
    if sandbox:
        rules = landlock.RulesetCache()
        try:
            landlock.confine(rules.ruleset_for(*sandbox))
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


def open_files_as(ids: Ids | None) -> None:
    """Make this thread open files as that account, or as itself again if `ids` is None.

    Root then needs no CAP_SYS_PTRACE to read /proc about the account's processes. For those in a
    container the kernel goes by the effective uid, so that changes too. The real one does not, so
    the job cannot signal the thread.
    """
    uid, gid = ids[:2] if ids else (os.getuid(), os.getgid())
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)
    if numbers := _SYSTEM_CALLS.get(os.uname().machine):
        _libc.syscall(*map(ctypes.c_long, (numbers[2], -1, uid, -1)))

"""Keeps a thread, and all that it starts, out of some folders. It takes no privilege.

Landlock can only allow. So a folder is hidden by allowing all that lies beside the way to it.
"""

import ctypes
import os
import stat

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_WRITE, _READ, _TRUNCATE, _CONNECT = 1 << 1, 1 << 2, 1 << 14, 1 << 16
_MAKE_REMOVE_AND_MOVE = (1 << 14) - (1 << 4)
_OF_A_FILE = _WRITE | _READ | _TRUNCATE | _CONNECT
_SIGNALS_STAY_INSIDE = 1 << 1

_libc = ctypes.CDLL(None, use_errno=True)


def is_available() -> bool:
    """The first version would forbid every move of a file to another folder."""
    return _version() >= 2


def confine(hidden: list[str], readable: list[str], writable: list[str]) -> None:
    """For good. The last two are exceptions inside the hidden folders, and need not exist."""
    version = _version()
    rights = _WRITE | _READ | _MAKE_REMOVE_AND_MOVE
    rights |= (_TRUNCATE if version >= 3 else 0) | (_CONNECT if version >= 9 else 0)
    rules = (ctypes.c_uint64 * 3)(rights, 0, _SIGNALS_STAY_INSIDE if version >= 6 else 0)
    ruleset = _call(_CREATE_RULESET, ctypes.addressof(rules), ctypes.sizeof(rules), 0)
    try:
        for path in (*_all_but(hidden, ""), *writable):
            _allow(ruleset, path, rights)
        for path in readable:
            _allow(ruleset, path, rights & (_READ | _CONNECT))
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _all_but(hidden: list[str], path: str) -> list[str]:
    if path in hidden:
        return []
    if not any(folder.startswith(f"{path}/") for folder in hidden):
        return [path]
    try:
        names = os.listdir(path or "/")
    except OSError:
        return []
    return [found for name in names for found in _all_but(hidden, f"{path}/{name}")]


def _allow(ruleset: int, path: str, rights: int) -> None:
    """A link is not followed: what it leads to is judged where it lies."""
    try:
        handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, PermissionError):
        return
    try:
        is_folder = stat.S_ISDIR(os.fstat(handle).st_mode)
        rule = (ctypes.c_uint64 * 2)(rights if is_folder else rights & _OF_A_FILE, handle)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, ctypes.addressof(rule), 0)
    finally:
        os.close(handle)


def _version() -> int:
    try:
        return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def _call(*numbers: int) -> int:
    if (result := int(_libc.syscall(*map(ctypes.c_long, numbers)))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result

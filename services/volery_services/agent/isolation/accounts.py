"""Finds the Unix account that a user's jobs run as, on a node whose agent is root."""

import contextlib
import grp
import os
import pwd
import re
from typing import NamedTuple

from volery.errors import VoleryError
from volery_services.agent.keeper.rights import Ids

_NUMBERS = re.compile(r"([0-9]{1,10})(?::([0-9]{1,10}))?")
_FOR_GUESTS = "volery-guest-"  # Our image lists guests, as `whoami` and `ssh` need that.
_NO_ID = (1 << 32) - 1  # This id means "unchanged" to the kernel, which would leave us root.


class UnixAccount(NamedTuple):
    name: str
    ids: Ids
    home: str | None = None
    shell: str = "/bin/sh"

    def with_groups(self, more: tuple[int, ...]) -> "UnixAccount":
        uid, gid, groups = self.ids
        return self._replace(ids=(uid, gid, (*groups, *more)))


def guest(user: str, uid: int) -> UnixAccount:
    """Return a guest account. It is never matched by name, as a user may be called `postgres`."""
    for look_up in (pwd.getpwuid, grp.getgrgid):
        with contextlib.suppress(KeyError):
            if not (name := look_up(uid)[0]).startswith(_FOR_GUESTS):
                raise VoleryError("denied", f"its guest id {uid} is {name}'s; change `guest_uid`")
    return UnixAccount(user, (uid, uid, ()))


def named(user: str, account: str, min_uid: int) -> UnixAccount:
    """Look up and check an account given as a name, `UID` or `UID:GID`. LDAP can make this slow."""
    found = _numbered(user, *n.groups()) if (n := _NUMBERS.fullmatch(account)) else _listed(account)
    uid, gid, _ = found.ids
    if max(uid, gid) >= _NO_ID:
        raise VoleryError("invalid", f"its account {account} has an impossible number")
    if uid < min_uid or (min_uid and not gid):
        cause = f"its account {account} is one of the system's"
        raise VoleryError("denied", f"{cause}, and the node's `min_uid` is {min_uid}")
    return found


def _numbered(user: str, uid: str, gid: str | None) -> UnixAccount:
    try:
        found = _of(pwd.getpwuid(int(uid)))
    except KeyError:
        found = UnixAccount(user, (int(uid), int(uid), ()))
    return found if gid is None else found._replace(ids=(int(uid), int(gid), ()))


def _listed(name: str) -> UnixAccount:
    try:
        return _of(pwd.getpwnam(name))
    except (KeyError, ValueError):
        raise VoleryError("not_found", f"the node has no account {name}") from None


def _of(entry: pwd.struct_passwd) -> UnixAccount:
    ids = (entry.pw_uid, entry.pw_gid, tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)))
    return UnixAccount(entry.pw_name, ids, entry.pw_dir, entry.pw_shell or "/bin/sh")

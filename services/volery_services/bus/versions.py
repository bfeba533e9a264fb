"""Decides whether a version of nats-server may run a given cluster and store."""

import os
from pathlib import Path

from volery.errors import VoleryError
from volery.transport.bus import OLDEST_SAFE_SERVER, Version, format_version, parse_version, too_old
from volery.transport.home import is_loopback, write_private
from volery_services.bus.config import register_of
from volery_services.bus.plan import Plan
from volery_services.bus.program import VARIABLE
from volery_services.bus.register import Register

OLDEST_SUPPORTED = (2, 9, 10)
OLDEST_THAT_SYNCS = (2, 10, 0)
OLDEST_CURRENT = (2, 11, 15)
"""Older ones lack security fixes, so `volery install-server` replaces them."""

VERSION_FILE = "server-version"
"""The version that ran a store last. It is inside the store, so that it moves with it."""


def remedy() -> str:
    """Say how to get a current server. Installing one has no effect while the variable is set."""
    unset = f"unset ${VARIABLE} and " if os.environ.get(VARIABLE) else ""
    return f"{unset}run `volery install-server`"


def check(version: Version, plan: Plan, store: Path) -> None:
    """Raise unless a server of this version may start on `store`, as `plan` describes it."""
    if version >= OLDEST_SAFE_SERVER:
        return
    name = f"nats-server {format_version(version)}"
    if version < OLDEST_SUPPORTED:
        raise VoleryError("conflict", f"{name} is too old for Volery; {remedy()}")
    if cause := _why_shared(plan, Register.read(register_of(store))):
        raise too_old(version, cause, remedy())
    if (last := _last_version(store))[:2] > version[:2]:
        cause = f"{store} was written by nats-server {format_version(last)}"
        raise VoleryError("conflict", f"{cause}, and {name} could damage it; {remedy()}")


def record(version: Version, store: Path) -> None:
    """Note which version is about to write the store, for `check` to refuse a downgrade."""
    if version != _last_version(store):
        write_private(store / VERSION_FILE, f"{format_version(version)}\n".encode())


def _last_version(store: Path) -> Version:
    try:
        return parse_version((store / VERSION_FILE).read_text(errors="replace"))
    except FileNotFoundError:
        return ()


def _why_shared(plan: Plan, register: Register) -> str | None:
    if plan.servers > 1:
        return "this cluster has three servers"
    if plan.uses_tls:
        return "this cluster is set up for other machines"
    if plan.monitor and not is_loopback(plan.monitor.rpartition(":")[0].strip("[]")):
        return "this cluster's --monitor is open to other machines"
    if register.hashes:
        return "this cluster has other users or nodes"
    return None

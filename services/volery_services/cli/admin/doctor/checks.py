"""Chooses the checks by this machine's credentials: a user's, a node's, or the services'."""

import asyncio
import contextlib
import socket
from itertools import chain
from pathlib import Path

from volery.client.asynchronous import AsyncClient
from volery.errors import VoleryError
from volery.transport.bus import Bus, LoginRefused
from volery.transport.home import (
    AGENT_CREDENTIAL,
    CLIENT_CREDENTIAL,
    SERVICE_CREDENTIAL,
    Credential,
    credential_file,
)
from volery_services.bus.plan import PLAN_FILE
from volery_services.cli.admin.doctor import cluster, machine
from volery_services.cli.admin.doctor.machine import ProbeFlags
from volery_services.cli.admin.doctor.results import CheckResult, ok, problem
from volery_services.cli.hosting.agent import address_for_peers
from volery_services.cli.hosting.settings import Settings

_CREDENTIAL_FIXES = {
    CLIENT_CREDENTIAL: "ask an admin for a new file, and give it to `volery connect`",
    AGENT_CREDENTIAL: "run `volery node add` on the head, and `volery join` here",
    SERVICE_CREDENTIAL: "copy the file from the head again",
}
_SETUP_FIX = "run `volery init` on a head, `volery join FILE` on a node, or `volery connect FILE`"


async def run_checks(home: Path, probe_flags: ProbeFlags) -> list[CheckResult]:
    """Run all checks that apply, and return the results grouped by check, without duplicates."""
    paths = {name: credential_file(name, home) for name in _CREDENTIAL_FIXES}
    try:
        files = {name: path for name, path in paths.items() if path.exists()}
    except PermissionError as error:
        return [problem("credentials", f"cannot reach {error.filename}", "run this as its owner")]
    found = [] if files else [problem("credentials", f"there are none in {home}", _SETUP_FIX)]
    logins = await asyncio.gather(*(_log_in(name, path) for name, path in files.items()))
    async with contextlib.AsyncExitStack() as stack:
        buses = {}
        for (name, path), (bus, result) in zip(files.items(), logins, strict=True):
            found += [result, *machine.check_privacy(path)]
            if bus:
                buses[name] = await stack.enter_async_context(bus)
        if buses:
            found += await _check_cluster(buses, files, probe_flags)
    if (home / PLAN_FILE).exists():
        found += machine.check_head(home, is_bus_up=bool(buses))
    # Prefer what the running agent reports: under systemd it has cgroups that a shell lacks.
    known = {result.check for result in found}
    local = _check_settings(home, is_node=AGENT_CREDENTIAL in files or not files)
    found += [result for result in local if result.check not in known]
    order = [result.check for result in found]
    return sorted(dict.fromkeys(found), key=lambda result: order.index(result.check))


async def _log_in(name: str, path: Path) -> tuple[Bus | None, CheckResult]:
    try:
        credential = Credential.load(path)
    except VoleryError as error:
        return None, problem("credentials", error.message, _CREDENTIAL_FIXES[name])
    try:
        bus = await Bus.connect(credential, "doctor")
    except LoginRefused as error:
        return None, problem("credentials", error.message, _CREDENTIAL_FIXES[name])
    except VoleryError as error:
        return None, cluster.on_connect_error(error, credential.url)
    return bus, ok("credentials", f"{path} logs in as {credential.user}")


async def _check_cluster(
    buses: dict[str, Bus], files: dict[str, Path], probe_flags: ProbeFlags
) -> list[CheckResult]:
    """Check each server, and query the services as a user and as a node where possible."""

    async def as_user() -> list[CheckResult]:
        if CLIENT_CREDENTIAL not in buses:
            return []
        async with AsyncClient(files[CLIENT_CREDENTIAL], timeout_s=cluster.FAILOVER_S) as client:
            return await cluster.check_as_user(client)

    async def as_node() -> list[CheckResult]:
        if not (bus := buses.get(AGENT_CREDENTIAL) or buses.get(SERVICE_CREDENTIAL)):
            return []
        node = probe_flags.node or bus.credential.node or socket.gethostname()
        return await cluster.check_as_node(bus, node)

    credential = next(iter(buses.values())).credential
    servers = (cluster.check_server(credential, url) for url in credential.servers)
    from_user, from_node, *from_servers = await asyncio.gather(as_user(), as_node(), *servers)
    known = {result.check for result in from_user}
    found = [
        *chain(*from_servers),
        *from_user,
        *(each for each in from_node if each.check not in known),
    ]
    if AGENT_CREDENTIAL in buses and not any(result.check == "probes" for result in from_node):
        address = probe_flags.address or await address_for_peers(buses[AGENT_CREDENTIAL])
        found.append(machine.check_probe_port(address, probe_flags.port))
    return found


def _check_settings(home: Path, *, is_node: bool) -> list[CheckResult]:
    try:
        settings = Settings.load(home)
    except VoleryError as error:
        return [problem("settings", error.message)]
    return list(machine.check_isolation(home, settings)) if is_node else []

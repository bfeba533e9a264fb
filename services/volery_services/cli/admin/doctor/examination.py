"""Chooses the checks by what this machine is: a user's, a node, a head, or several of those."""

import asyncio
import contextlib
import socket
from itertools import chain
from pathlib import Path

from volery.client.asynchronous import AsyncClient
from volery.errors import VoleryError
from volery.transport.bus import Bus
from volery.transport.home import (
    AGENT_CREDENTIAL,
    CLIENT_CREDENTIAL,
    SERVICE_CREDENTIAL,
    Credential,
    credential_file,
)
from volery_services.bus.plan import PLAN_FILE
from volery_services.cli.admin.doctor import cluster, machine
from volery_services.cli.admin.doctor.findings import Finding, ok, problem
from volery_services.cli.admin.doctor.machine import Prober
from volery_services.cli.hosting.agent import address_for_peers
from volery_services.cli.hosting.settings import Settings

_NEW_CREDENTIAL = {
    CLIENT_CREDENTIAL: "ask an admin for a new file, and give it to `volery connect`",
    AGENT_CREDENTIAL: "run `volery node add` on the head, and `volery join` here",
    SERVICE_CREDENTIAL: "copy the file from the head again",
}
_TO_BEGIN = "run `volery init` on a head, `volery join FILE` on a node, or `volery connect FILE`"


async def examine(home: Path, prober: Prober) -> list[Finding]:
    """Grouped by check. What is found by two ways is said once."""
    paths = {name: credential_file(name, home) for name in _NEW_CREDENTIAL}
    try:
        files = {name: path for name, path in paths.items() if path.exists()}
    except PermissionError as error:
        return [problem("credentials", f"cannot reach {error.filename}", "run this as its owner")]
    found = [] if files else [problem("credentials", f"there are none in {home}", _TO_BEGIN)]
    logins = await asyncio.gather(*(_log_in(name, path) for name, path in files.items()))
    async with contextlib.AsyncExitStack() as stack:
        buses = {}
        for (name, path), (bus, finding) in zip(files.items(), logins, strict=True):
            found += [finding, *machine.check_privacy(path)]
            if bus:
                buses[name] = await stack.enter_async_context(bus)
        if buses:
            found += await _check_cluster(buses, files, prober)
    if (home / PLAN_FILE).exists():
        found += machine.check_head(home, is_bus_up=bool(buses))
    # Under systemd, the agent has cgroups that a shell has not.
    known = {finding.check for finding in found}
    local = _check_settings(home, is_node=AGENT_CREDENTIAL in files or not files)
    found += [finding for finding in local if finding.check not in known]
    order = [finding.check for finding in found]
    return sorted(dict.fromkeys(found), key=lambda finding: order.index(finding.check))


async def _log_in(name: str, path: Path) -> tuple[Bus | None, Finding]:
    try:
        credential = Credential.load(path)
    except VoleryError as error:
        return None, problem("credentials", error.message, _NEW_CREDENTIAL[name])
    try:
        bus = await Bus.connect(credential, "doctor")
    except VoleryError as error:
        if "refused the credential" in error.message:
            return None, problem("credentials", error.message, _NEW_CREDENTIAL[name])
        return None, cluster.on_refusal(error, credential.url)
    return bus, ok("credentials", f"{path} logs in as {credential.user}")


async def _check_cluster(
    buses: dict[str, Bus], files: dict[str, Path], prober: Prober
) -> list[Finding]:
    async def as_user() -> list[Finding]:
        if CLIENT_CREDENTIAL not in buses:
            return []
        async with AsyncClient(files[CLIENT_CREDENTIAL], timeout_s=cluster.PATIENCE_S) as client:
            return await cluster.check_as_user(client)

    async def as_node() -> list[Finding]:
        if not (bus := buses.get(AGENT_CREDENTIAL) or buses.get(SERVICE_CREDENTIAL)):
            return []
        node = prober.node or bus.credential.node or socket.gethostname()
        return await cluster.check_as_node(bus, node)

    credential = next(iter(buses.values())).credential
    servers = (cluster.check_server(credential, url) for url in credential.servers)
    of_all, of_own, *of_servers = await asyncio.gather(as_user(), as_node(), *servers)
    known = {finding.check for finding in of_all}
    found = [*chain(*of_servers), *of_all, *(each for each in of_own if each.check not in known)]
    if AGENT_CREDENTIAL in buses and not any(finding.check == "probes" for finding in of_own):
        address = prober.address or await address_for_peers(buses[AGENT_CREDENTIAL])
        found.append(machine.check_probe_port(address, prober.port))
    return found


def _check_settings(home: Path, *, is_node: bool) -> list[Finding]:
    try:
        settings = Settings.load(home)
    except VoleryError as error:
        return [problem("settings", error.message)]
    return list(machine.check_isolation(home, settings)) if is_node else []

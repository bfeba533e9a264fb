"""Checks this machine, and then the cluster with whichever credentials the machine has."""

import asyncio
import contextlib
import socket
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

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
from volery_services.agent.node.probe_socket import ProbeSocket
from volery_services.bus import certificates, versions
from volery_services.bus.config import store_of
from volery_services.bus.plan import PLAN_FILE, Plan
from volery_services.bus.program import find_program, version_of
from volery_services.cli.admin.doctor import cluster, needrestart, results
from volery_services.cli.admin.doctor.results import CheckResult, ok, problem, warning
from volery_services.cli.hosting import agent
from volery_services.cli.hosting.settings import Settings

_CREDENTIAL_FIXES = {
    CLIENT_CREDENTIAL: "ask an admin for a new file, and give it to `volery connect`",
    AGENT_CREDENTIAL: "run `volery node add` on the head, and `volery join` here",
    SERVICE_CREDENTIAL: "copy the file from the head again",
}
_IMAGES_FIX = (
    "install skopeo, umoci and bubblewrap 0.12 or later, allow user namespaces, and restart the"
    " agent; or set `images = false`"
)
_SETUP_FIX = "run `volery init` on a head, `volery join FILE` on a node, or `volery connect FILE`"


class ProbeFlags(NamedTuple):
    """The flags of `serve agent` that affect its probes."""

    node: str | None
    address: str | None
    port: int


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
            found += [result, *_check_privacy(path)]
            if bus:
                buses[name] = await stack.enter_async_context(bus)
        if buses:
            found += await _check_cluster(buses, files, probe_flags)
    if (home / PLAN_FILE).exists():
        found += _check_head(home, is_bus_up=bool(buses))
    found += needrestart.check(Path("/etc"))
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
    found = [*chain(*from_servers), *from_user]
    found += [result for result in from_node if result.check not in known]
    if AGENT_CREDENTIAL in buses and not any(result.check == "probes" for result in from_node):
        address = probe_flags.address or await agent.address_for_peers(buses[AGENT_CREDENTIAL])
        found.append(_check_probe_port(address, probe_flags.port))
    return found


def _check_settings(home: Path, *, is_node: bool) -> Iterator[CheckResult]:
    """Check that the settings load and, on a node, how an agent would isolate its jobs."""
    try:
        settings = Settings.load(home)
    except VoleryError as error:
        yield problem("settings", error.message)
        return
    for topic, text, advice, is_fault in agent.check_isolation(home, settings) if is_node else ():
        yield (problem if is_fault else warning)(topic, text, advice) if advice else ok(topic, text)
    if is_node and settings.images:
        support = agent.check_images(home, settings)
        fix = _IMAGES_FIX if not support.tools else "then restart the agent"
        yield (
            warning("images", support.summary, fix)
            if support.problem
            else ok("images", support.summary)
        )


def _check_privacy(credential: Path) -> Iterator[CheckResult]:
    """Report a world-readable credential. Group access is fine: containers get secrets that way."""
    if credential.stat().st_mode & stat.S_IROTH:
        yield problem("credentials", f"anyone may read {credential}", f"chmod 600 {credential}")


def _check_head(home: Path, *, is_bus_up: bool) -> Iterator[CheckResult]:
    """Check the bus's certificate and, if the bus is down, the installed nats-server."""
    try:
        plan = Plan.read(home)
        if plan.cert:  # A generated certificate is renewed automatically.
            pem = certificates.chain_and_key(home, plan)
            expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc
            yield results.on_certificate(expiry - datetime.now(UTC))
        if not is_bus_up:
            versions.check(version := version_of(find_program()), plan, store_of(home, 1))
            yield results.on_server(version, plan.servers)
    except VoleryError as error:
        yield problem("server", error.message)


def _check_probe_port(address: str, port: int) -> CheckResult:
    try:
        with contextlib.closing(ProbeSocket(address, port)):
            which = f"UDP port {port}" if port else "a UDP port"
            return ok("probes", f"an agent can listen on {which} at {address}")
    except VoleryError as error:
        return problem("probes", error.message, "choose another --probe-port or --address")

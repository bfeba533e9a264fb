"""The checks that need no cluster: this machine's files, server, port and cgroups."""

import contextlib
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from volery.errors import VoleryError
from volery_services.agent.node.probe_socket import ProbeSocket
from volery_services.bus import certificates, versions
from volery_services.bus.config import store_of
from volery_services.bus.plan import Plan
from volery_services.bus.program import find_program, version_of
from volery_services.cli.admin.doctor.results import (
    CheckResult,
    ok,
    on_certificate,
    on_server,
    problem,
    warning,
)
from volery_services.cli.hosting import agent
from volery_services.cli.hosting.settings import Settings


class ProbeFlags(NamedTuple):
    """The flags of `serve agent` that affect its probes."""

    node: str | None
    address: str | None
    port: int


def check_privacy(credential: Path) -> Iterator[CheckResult]:
    """Report a world-readable credential. Group access is fine: containers get secrets that way."""
    if credential.stat().st_mode & stat.S_IROTH:
        yield problem("credentials", f"anyone may read {credential}", f"chmod 600 {credential}")


def check_head(home: Path, *, is_bus_up: bool) -> Iterator[CheckResult]:
    """Check the bus's certificate and, if the bus is down, the installed nats-server."""
    try:
        plan = Plan.read(home)
        if plan.cert:  # A generated certificate is renewed automatically.
            pem = certificates.chain_and_key(home, plan)
            expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc
            yield on_certificate(expiry - datetime.now(UTC))
        if not is_bus_up:
            versions.check(version := version_of(find_program()), plan, store_of(home, 1))
            yield on_server(version, plan.servers)
    except VoleryError as error:
        yield problem("server", error.message)


def check_isolation(home: Path, settings: Settings) -> Iterator[CheckResult]:
    for topic, text, advice, is_fault in agent.check_isolation(home, settings):
        if advice:
            yield (problem if is_fault else warning)(topic, text, advice)
        else:
            yield ok(topic, text)


def check_probe_port(address: str, port: int) -> CheckResult:
    try:
        with contextlib.closing(ProbeSocket(address, port)):
            which = f"UDP port {port}" if port else "a UDP port"
            return ok("probes", f"an agent can listen on {which} at {address}")
    except VoleryError as error:
        return problem("probes", error.message, "choose another --probe-port or --address")

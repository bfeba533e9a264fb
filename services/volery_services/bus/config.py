"""The one bus configuration: two accounts, generated credentials, allow-lists, nobody anonymous.

Services and JetStream live in one account. Users and agents live in the other, and reach the
first only through service imports, where the server swaps each reply subject for a private one.
Within a single account a chosen reply subject could aim a service's answer at the log.
"""

import getpass
import json
import re
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from volery import subjects
from volery.errors import VoleryError
from volery.home import (
    AGENT_CREDENTIAL,
    CLIENT_CREDENTIAL,
    SERVICE_CREDENTIAL,
    Credential,
    write_private,
)

DEFAULT_PORT = 4747
"""Not 4222, where a distribution may run a nats-server of its own."""

_INBOUND = ("volery.api.>", "volery.node.>")
_OUTBOUND = (subjects.EVENTS, "volery.agent.>")
_FIRST_TO_SYNC_ALWAYS = (2, 10)


def initialise(
    home: Path, port: int | None = None, servers: int | None = None, listen: str | None = None
) -> Credential:
    """Write the credentials and return the user's. What exists is kept unless it is named."""
    if (home / CLIENT_CREDENTIAL).exists() and not (home / SERVICE_CREDENTIAL).exists():
        raise VoleryError("conflict", f"{home} belongs to a cluster whose bus runs elsewhere")
    url = _choose_url(home, port, servers, listen)
    users = {
        SERVICE_CREDENTIAL: "volery-services",
        AGENT_CREDENTIAL: "volery-agents",
        CLIENT_CREDENTIAL: re.sub(r"[^A-Za-z0-9_-]", "-", getpass.getuser()),
    }
    for file, user in users.items():
        path = home / file
        if path.exists():
            Credential.read(path).model_copy(update={"url": url}).write(path)
        else:
            Credential(url=url, user=user, password=secrets.token_hex(24)).write(path)
    client = Credential.read(home / CLIENT_CREDENTIAL)
    service = Credential.read(home / SERVICE_CREDENTIAL)
    service.model_copy(update={"admin": client.user}).write(home / SERVICE_CREDENTIAL)
    return client


def addresses(home: Path) -> list[tuple[str, int]]:
    """Where each of the cluster's servers listens."""
    urls = map(urlsplit, Credential.read(home / SERVICE_CREDENTIAL).servers)
    return [(url.hostname or "", url.port or DEFAULT_PORT) for url in urls]


def write_server_config(home: Path, number: int, version: tuple[int, ...]) -> Path:
    """Write the configuration of the cluster's `number`th server, counted from 1."""
    servers = addresses(home)
    if not 1 <= number <= len(servers):
        raise VoleryError("invalid", f"--server: this cluster has {len(servers)} bus server(s)")
    service = Credential.read(home / SERVICE_CREDENTIAL)
    jetstream: dict[str, object] = {
        "store_dir": str(home / "bus" / f"server-{number}"),
        # The default follows the free space at each start, and a stream over it does not open.
        "max_file_store": 1 << 50,
    }
    if version >= _FIRST_TO_SYNC_ALWAYS:
        jetstream["sync_interval"] = "always"
    host, port = servers[number - 1]
    config: dict[str, object] = {
        "server_name": f"volery-{number}",
        "host": host,
        "port": port,
        "ping_interval": "2s",
        "ping_max": 2,
        "jetstream": jetstream,
        "accounts": _accounts(home, service),
    }
    if len(servers) > 1:
        config["cluster"] = _cluster(servers, number, service)
    path = home / "bus" / f"server-{number}.conf"
    write_private(path, json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n")
    return path


def _choose_url(home: Path, port: int | None, servers: int | None, listen: str | None) -> str:
    known = addresses(home) if (home / SERVICE_CREDENTIAL).exists() else []
    if known and servers not in (None, len(known)):
        raise VoleryError(
            "conflict",
            f"this cluster has {len(known)} bus server(s); "
            "to change that, back it up and restore it into a new home",
        )
    known_host, known_port = known[0] if known else ("127.0.0.1", DEFAULT_PORT)
    host, first = listen or known_host, port or known_port
    host = f"[{host}]" if ":" in host else host
    return ",".join(f"nats://{host}:{first + n}" for n in range(servers or len(known) or 1))


def _accounts(home: Path, service: Credential) -> dict[str, object]:
    agent = Credential.read(home / AGENT_CREDENTIAL)
    client = Credential.read(home / CLIENT_CREDENTIAL)
    crossings = [("service", s) for s in _INBOUND] + [("stream", s) for s in _OUTBOUND]
    return {
        "SERVICES": {
            "jetstream": "enabled",
            "users": [{"user": service.user, "password": service.password}],
            "exports": [{kind: subject} for kind, subject in crossings],
        },
        "CLIENTS": {
            "users": [
                _restricted(agent, "volery.node.>", "volery.agent.>"),
                _restricted(client, subjects.api(client.user, ">"), subjects.EVENTS),
            ],
            "imports": [
                {kind: {"account": "SERVICES", "subject": subject}} for kind, subject in crossings
            ],
        },
    }


def _restricted(credential: Credential, publish: str, subscribe: str) -> dict[str, object]:
    inbox = f"{subjects.inbox_prefix(credential.user)}.>"
    return {
        "user": credential.user,
        "password": credential.password,
        "permissions": {
            "publish": {"allow": [publish]},
            "subscribe": {"allow": [subscribe, inbox]},
        },
    }


def _cluster(servers: list[tuple[str, int]], number: int, service: Credential) -> dict[str, object]:
    """The servers talk to each other on the ports that follow their client ports."""
    routes = [(host, port + len(servers)) for host, port in servers]
    host, port = routes.pop(number - 1)
    login = f"{service.user}:{service.password}"
    return {
        "name": "volery",
        "host": host,
        "port": port,
        "no_advertise": True,
        "authorization": {"user": service.user, "password": service.password},
        "routes": [f"nats-route://{login}@{host}:{port}" for host, port in routes],
    }

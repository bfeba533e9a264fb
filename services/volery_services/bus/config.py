"""The files that a nats-server runs from. Each write tells whether it changed one."""

import shlex
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import pydantic_core

from volery.errors import VoleryError
from volery.transport.bus import OLDEST_SAFE_SERVER, format_version
from volery.transport.home import AGENT_CREDENTIAL, Credential, credential_file, write_private
from volery_services.bus import certificates, store_key
from volery_services.bus.accounts import accounts
from volery_services.bus.founders import Founders
from volery_services.bus.plan import ISSUED_FILE, PLAN_FILE, Plan
from volery_services.bus.register import Register


def store_of(home: Path, number: int) -> Path:
    return home / "bus" / f"server-{number}"


def register_of(store: Path) -> Path:
    return store.with_suffix(".logins")


class ServerFiles:
    """Those of the cluster's `number`th server, counted from 1.

    It holds the last sound plan and credentials, so that damage to them delays no revocation.
    """

    def __init__(self, home: Path, number: int, *, can_sync_always: bool = True) -> None:
        self._home = home
        self._number = number
        self._can_sync_always = can_sync_always
        self.store = store_of(home, number)
        self.config = self.store.with_suffix(".conf")
        self.register = register_of(self.store)
        self._certificate = self.store.with_suffix(".pem")
        self._ca = self.store.with_suffix(".ca")
        self.plan = Plan.read(home)
        self.listener = self.plan.listener(number)
        self._founders = Founders.read(home, shared_agent=self.plan.shared_agent)

    def write_all(self) -> None:
        self.write_config(Register.read(self.register).hashes)
        self._write_script()
        self.write_certificate()

    def sources(self) -> list[Path]:
        supplied = filter(None, (self.plan.cert, self.plan.key, self.plan.ca))
        return [self._home / PLAN_FILE, self._home / ISSUED_FILE, *supplied]

    def reread(self) -> None:
        """A server that meets a change which it cannot make refuses that reload and all later."""
        plan = Plan.read(self._home)
        if plan.takes_a_restart_from(self.plan):
            raise VoleryError("conflict", f"the change to {PLAN_FILE} needs a restart of the bus")
        self.plan, self._founders = plan, Founders.read(self._home, shared_agent=plan.shared_agent)

    def write_certificate(self) -> bool:
        """A copy that has been checked: a server that finds a bad one refuses the whole reload."""
        if not self.plan.uses_tls:
            return False
        changed = _update(self._certificate, certificates.chain_and_key(self._home, self.plan))
        ca = certificates.authority(self._home, self.plan)
        return _update(self._ca, (ca or "").encode()) or changed

    def write_config(self, hashes: Mapping[str, str]) -> bool:
        config: dict[str, object] = {
            "server_name": f"volery-{self._number}",
            "host": self.listener.host,
            "port": self.listener.port,
            "ping_interval": "2s",
            "ping_max": 2,
            "jetstream": self._jetstream(),
            "accounts": accounts(self._founders, hashes),
        }
        if self.plan.uses_tls:
            config["tls"] = self._tls()
        if self.plan.monitor:
            config["http"] = self.plan.monitor
        if self.plan.servers > 1:
            config["cluster"] = self._cluster()
        key = f"${store_key.VARIABLE}".encode()  # Quoted, it would be text and no variable.
        return _update(self.config, _text(config).replace(b'"key": "%b"' % key, b'"key": %b' % key))

    def _write_script(self) -> None:
        values = {
            "config": self.config,
            "pem": self._certificate,
            "ca": self._ca,
            "seal": store_key.seal_of(self.store),
            "key_file": self.plan.store_key or "",
            "oldest": format_version(OLDEST_SAFE_SERVER),
        }
        lines = [f"{name}={shlex.quote(str(value))}\n" for name, value in values.items()]
        script = resources.files(__package__).joinpath("server.sh").read_text()
        _update(self.store.with_suffix(".sh"), ("".join(lines) + script).encode())

    def _jetstream(self) -> dict[str, object]:
        return {
            "store_dir": str(self.store),
            **({"sync_interval": "always"} if self._can_sync_always else {}),
            **({"key": f"${store_key.VARIABLE}"} if self.plan.store_key else {}),
            # The default follows the free space at each start, and a stream over it does not open.
            "max_file_store": 1 << 50,
        }

    def _tls(self) -> dict[str, object]:
        pem = str(self._certificate)
        return {"cert_file": pem, "key_file": pem, "timeout": 5}

    def _cluster(self) -> dict[str, object]:
        plan, services = self.plan, self._founders.services
        others = plan.routes
        own = others.pop(self._number - 1)
        login = f"{services.user}:{quote(services.password, safe='')}"
        cluster: dict[str, object] = {
            "name": "volery",
            "host": self.listener.host,
            "port": own.port,
            "no_advertise": True,
            "authorization": {"user": services.user, "password": services.password},
            "routes": [f"nats-route://{login}@{other}" for other in others],
        }
        if plan.uses_tls:
            has_own_ca = plan.ca or not plan.cert
            cluster["tls"] = self._tls() | ({"ca_file": str(self._ca)} if has_own_ca else {})
            cluster["advertise"] = str(own)
        return cluster


class AccountsFile:
    """For a server that someone else configures, to include within its `accounts` block."""

    def __init__(self, home: Path, path: Path) -> None:
        self._home = home
        self._path = path
        self.register = path.with_name(f"{path.name}.logins")
        self.reread()

    def write_all(self) -> None:
        self.write_config(Register.read(self.register).hashes)

    def sources(self) -> list[Path]:
        return []

    def reread(self) -> None:
        agents = credential_file(AGENT_CREDENTIAL, self._home)
        is_shared = agents.exists() and not Credential.read(agents).node
        self._founders = Founders.read(self._home, shared_agent=is_shared)

    def write_certificate(self) -> bool:
        return False

    def write_config(self, hashes: Mapping[str, str]) -> bool:
        entries = accounts(self._founders, hashes, prefix="VOLERY_").items()
        return _update(self._path, b"".join(f"{k}: ".encode() + _text(v) for k, v in entries))


def _text(config: object) -> bytes:
    return pydantic_core.to_json(config, indent=2) + b"\n"


def _update(path: Path, content: bytes) -> bool:
    if path.exists() and path.read_bytes() == content:
        return False
    write_private(path, content)
    return True

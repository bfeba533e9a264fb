"""The files that a nats-server runs from. Each write tells whether it changed one."""

import contextlib
import hashlib
import re
import shlex
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import pydantic_core

from volery.errors import VoleryError
from volery.home import AGENT_CREDENTIAL, Credential, credential_file, write_private
from volery_services.bus import certificates
from volery_services.bus.accounts import accounts
from volery_services.bus.founders import Founders
from volery_services.bus.plan import PLAN_FILE, Plan, endpoint
from volery_services.bus.register import Register

STORE_KEY_VARIABLE = "VOLERY_STORE_KEY"

_STORE_KEY = re.compile(r"[A-Za-z0-9+/=_-]{32,1024}")


def addresses(home: Path) -> list[tuple[str, int]]:
    """Where clients reach each of the cluster's servers."""
    return Plan.read(home).addresses


class ServerFiles:
    """Those of the cluster's `number`th server, counted from 1."""

    def __init__(self, home: Path, number: int, *, can_sync_always: bool = True) -> None:
        self._home = home
        self._number = number
        self._can_sync_always = can_sync_always
        self.store = home / "bus" / f"server-{number}"
        self.config = self.store.with_suffix(".conf")
        self.register = self.store.with_suffix(".logins")
        self._certificate = self.store.with_suffix(".pem")
        self._ca = self.store.with_suffix(".ca")

    def write_all(self) -> None:
        plan = Plan.read(self._home)
        self.write_config(Register.read(self.register).hashes)
        self._write_script(plan)
        self.write_certificate()

    def sources(self) -> list[Path]:
        own = [self._home / PLAN_FILE, self._home / "tls" / "server.pem"]
        with contextlib.suppress(VoleryError):
            plan = Plan.read(self._home)
            own += filter(None, (plan.cert, plan.key, plan.ca))
        return own

    def write_certificate(self) -> bool:
        """A copy that has been checked: a server that finds a bad one refuses the whole reload."""
        plan = Plan.read(self._home)
        if not plan.uses_tls:
            return False
        changed = _update(self._certificate, certificates.chain_and_key(self._home, plan))
        ca = certificates.authority(self._home, plan)
        return _update(self._ca, (ca or "").encode()) or changed

    def write_config(self, hashes: Mapping[str, str]) -> bool:
        plan = Plan.read(self._home)
        founders = Founders.read(self._home, shared_agent=plan.shared_agent)
        host, port = plan.listener(self._number)
        config: dict[str, object] = {
            "server_name": f"volery-{self._number}",
            "host": host,
            "port": port,
            "ping_interval": "2s",
            "ping_max": 2,
            "jetstream": self._jetstream(plan),
            "accounts": accounts(founders, hashes),
        }
        if plan.uses_tls:
            config["tls"] = self._tls()
        if plan.monitor:
            config["http"] = plan.monitor
        if plan.servers > 1:
            config["cluster"] = self._cluster(plan, founders.services)
        # The key is a variable, so that it lies nowhere beside the store. Quoted, it would be text.
        key = f"${STORE_KEY_VARIABLE}".encode()
        return _update(self.config, _text(config).replace(b'"key": "%b"' % key, b'"key": %b' % key))

    def _write_script(self, plan: Plan) -> None:
        values = {"config": self.config, "pem": self._certificate, "key_file": plan.store_key or ""}
        lines = [f"{name}={shlex.quote(str(value))}\n" for name, value in values.items()]
        script = resources.files(__package__).joinpath("server.sh").read_text()
        _update(self.store.with_suffix(".sh"), ("".join(lines) + script).encode())

    def store_key(self, plan: Plan) -> str | None:
        """Checked first: with a wrong key or none, nats-server would start on an empty store."""
        key = _read_store_key(plan.store_key) if plan.store_key else None
        mark = self.store.with_suffix(".sealed")
        digest = hashlib.sha256(f"volery store {key}".encode()).hexdigest() if key else ""
        sealed = mark.read_text() if mark.exists() else ""
        if digest != sealed and any(self.store.glob("jetstream/*/streams/*")):
            state = "encrypted with another key" if sealed else "not encrypted"
            raise VoleryError(
                "conflict",
                f"--store-key: {self.store} is {state}; "
                "to change that, back the cluster up and restore it into an empty store",
            )
        if digest != sealed:
            write_private(mark, digest.encode())
        return key

    def _jetstream(self, plan: Plan) -> dict[str, object]:
        return {
            "store_dir": str(self.store),
            **({"sync_interval": "always"} if self._can_sync_always else {}),
            **({"key": f"${STORE_KEY_VARIABLE}"} if plan.store_key else {}),
            # The default follows the free space at each start, and a stream over it does not open.
            "max_file_store": 1 << 50,
        }

    def _tls(self) -> dict[str, object]:
        pem = str(self._certificate)
        return {"cert_file": pem, "key_file": pem, "timeout": 5}

    def _cluster(self, plan: Plan, services: Credential) -> dict[str, object]:
        others = plan.routes
        own = others.pop(self._number - 1)
        login = f"{services.user}:{quote(services.password, safe='')}"
        cluster: dict[str, object] = {
            "name": "volery",
            "host": plan.listener(self._number)[0],
            "port": own[1],
            "no_advertise": True,
            "authorization": {"user": services.user, "password": services.password},
            "routes": [f"nats-route://{login}@{endpoint(*other)}" for other in others],
        }
        if plan.uses_tls:
            has_own_ca = plan.ca or not plan.cert
            cluster["tls"] = self._tls() | ({"ca_file": str(self._ca)} if has_own_ca else {})
            cluster["advertise"] = endpoint(*own)
        return cluster


class AccountsFile:
    """For a server that someone else configures, to include within its `accounts` block."""

    def __init__(self, home: Path, path: Path) -> None:
        self._home = home
        self._path = path
        self.register = path.with_name(f"{path.name}.logins")

    def write_all(self) -> None:
        self.write_config(Register.read(self.register).hashes)

    def sources(self) -> list[Path]:
        return []

    def write_certificate(self) -> bool:
        return False

    def write_config(self, hashes: Mapping[str, str]) -> bool:
        agents = credential_file(AGENT_CREDENTIAL, self._home)
        is_shared = agents.exists() and not Credential.read(agents).node
        founders = Founders.read(self._home, shared_agent=is_shared)
        entries = accounts(founders, hashes, prefix="VOLERY_").items()
        return _update(self._path, b"".join(f"{k}: ".encode() + _text(v) for k, v in entries))


def _read_store_key(path: Path) -> str:
    try:
        key = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise VoleryError("invalid", f"--store-key: cannot read {path}: {error.strerror}") from None
    if not _STORE_KEY.fullmatch(key):
        message = f"--store-key: {path} must hold one line such as `openssl rand -hex 32` prints"
        raise VoleryError("invalid", message)
    return key


def _text(config: object) -> bytes:
    return pydantic_core.to_json(config, indent=2) + b"\n"


def _update(path: Path, content: bytes) -> bool:
    if path.exists() and path.read_bytes() == content:
        return False
    write_private(path, content)
    return True

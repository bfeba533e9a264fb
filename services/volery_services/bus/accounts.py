"""Builds the server's accounts and permissions, and caches the logins that go into them.

Services and JetStream are in one account. Users and agents are in the other, and reach the first
only through service imports, where the server swaps each reply subject for a private one. In a
single account, a chosen reply subject could direct a service's answer into the log. It can still
direct one to another client, which `subjects.NOTICE_MARK` guards against.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from volery.errors import VoleryError
from volery.messages import subjects
from volery.transport.home import write_private
from volery.wire import Message, encode
from volery_services.bus.initial_logins import InitialLogins

_INBOUND = ("volery.api.>", "volery.node.>")
_OUTBOUND = tuple(f"{start}>" for start in subjects.NOTICES)
"""These come from `NOTICES`, so that every unrequested message to a client carries the mark."""


def accounts(initial: InitialLogins, hashes: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    """Return the `accounts` block. `hashes` has the password hash of each added login."""
    passwords = {**hashes, **{each.user: each.password for each in initial if each}}
    services = {"user": subjects.SERVICES_LOGIN, "password": passwords.pop(subjects.SERVICES_LOGIN)}
    exports = [("service", s) for s in _INBOUND] + [("stream", s) for s in _OUTBOUND]
    return {
        f"{prefix}SERVICES": {
            "jetstream": "enabled",
            "users": [services],
            "exports": [{kind: subject} for kind, subject in exports],
        },
        f"{prefix}CLIENTS": {
            "users": [_client_login(login, passwords) for login in sorted(passwords)],
            "imports": [
                {kind: {"account": f"{prefix}SERVICES", "subject": subject}}
                for kind, subject in exports
            ],
        },
    }


def _client_login(login: str, passwords: Mapping[str, str]) -> dict[str, object]:
    taken: list[str] = []
    if login == subjects.AGENTS_LOGIN:
        publishes, subscribes = "volery.node.>", "volery.agent.>"
        taken = sorted(filter(None, map(subjects.node_of_login, passwords)))
    elif node := subjects.node_of_login(login):
        publishes, subscribes = subjects.from_node(node, ">"), subjects.to_agent(node, ">")
    else:
        publishes, subscribes = subjects.api(login, ">"), subjects.EVENTS
    publish = {"allow": [publishes]}
    subscribe = {"allow": [subscribes, f"{subjects.inbox_prefix(login)}.>"]}
    if taken:  # The shared credential is for any node but those that have their own.
        publish["deny"] = [subjects.from_node(name, ">") for name in taken]
        subscribe["deny"] = [subjects.to_agent(name, ">") for name in taken]
    permissions = {"publish": publish, "subscribe": subscribe}
    return {"user": login, "password": passwords[login], "permissions": permissions}


class CachedLogin(Message):
    changed_at: float
    password_hash: str | None = Field(repr=False)
    """The hash, or None if the login has been revoked."""


class LoginCache(Message):
    """The logins that a follower has seen in the directory, kept in a file beside the store.

    An entry is only replaced by a newer one. So an emptied log locks nobody out, and a log that was
    restored from a backup lets no revoked login back in.
    """

    format: Literal[1] = 1
    logins: dict[str, CachedLogin] = Field(default_factory=dict)

    @property
    def hashes(self) -> dict[str, str]:
        return {name: e.password_hash for name, e in self.logins.items() if e.password_hash}

    def updated_with(self, updates: Iterable[tuple[str, CachedLogin]]) -> Self:
        """Return a copy that has each given entry, unless the cached one is as recent."""
        logins = dict(self.logins)
        for name, entry in updates:
            if name not in logins or entry.changed_at > logins[name].changed_at:
                logins[name] = entry
        return self.model_copy(update={"logins": logins})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            message = f"{path} is damaged; remove it, and its users are learnt from the log again"
            raise VoleryError("damaged", message) from None

    def write(self, path: Path) -> None:
        write_private(path, encode(self))

"""Who may say and hear what: accounts, allow-lists, nobody anonymous.

Services and JetStream live in one account. Users and agents live in the other, and reach the
first only through service imports, where the server swaps each reply subject for a private one.
Within a single account a chosen reply subject could aim a service's answer at the log. It can
still aim one at another client, which `subjects.NOTICE_MARK` guards against.
"""

from collections.abc import Mapping

from volery.messages import subjects
from volery_services.bus.founders import Founders

_INBOUND = ("volery.api.>", "volery.node.>")
_OUTBOUND = tuple(f"{start}>" for start in subjects.NOTICES)
"""Derived, so that nothing can reach a client unasked and go without the mark."""


def accounts(founders: Founders, hashes: Mapping[str, str], prefix: str = "") -> dict[str, object]:
    """`hashes` has the passwords of the logins that were added later."""
    passwords = {**hashes, **{each.user: each.password for each in founders if each}}
    services = {"user": subjects.SERVICES_LOGIN, "password": passwords.pop(subjects.SERVICES_LOGIN)}
    crossings = [("service", s) for s in _INBOUND] + [("stream", s) for s in _OUTBOUND]
    return {
        f"{prefix}SERVICES": {
            "jetstream": "enabled",
            "users": [services],
            "exports": [{kind: subject} for kind, subject in crossings],
        },
        f"{prefix}CLIENTS": {
            "users": [_restricted(login, passwords) for login in sorted(passwords)],
            "imports": [
                {kind: {"account": f"{prefix}SERVICES", "subject": subject}}
                for kind, subject in crossings
            ],
        },
    }


def _restricted(login: str, passwords: Mapping[str, str]) -> dict[str, object]:
    taken: list[str] = []
    if login == subjects.AGENTS_LOGIN:
        says, hears = "volery.node.>", "volery.agent.>"
        taken = sorted(filter(None, map(subjects.node_of_login, passwords)))
    elif node := subjects.node_of_login(login):
        says, hears = subjects.from_node(node, ">"), subjects.to_agent(node, ">")
    else:
        says, hears = subjects.api(login, ">"), subjects.EVENTS
    publish = {"allow": [says]}
    subscribe = {"allow": [hears, f"{subjects.inbox_prefix(login)}.>"]}
    if taken:  # The shared credential is for any node but those that have their own.
        publish["deny"] = [subjects.from_node(name, ">") for name in taken]
        subscribe["deny"] = [subjects.to_agent(name, ">") for name in taken]
    permissions = {"publish": publish, "subscribe": subscribe}
    return {"user": login, "password": passwords[login], "permissions": permissions}

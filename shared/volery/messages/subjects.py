"""Builds and parses the bus's subjects.

The server lets a user or node publish only under its own name, so a subject identifies its sender.
"""

import re
import urllib.parse

_UNSAFE_IN_TOKEN = re.compile(rb"[^A-Za-z0-9-]")

EVENTS = "volery.event.>"

NOTICES = ("volery.event.", "volery.agent.")
"""The prefixes of the subjects on which services push messages to users and agents."""
NOTICE_MARK = "volery.notice"
"""The reply subject that marks a pushed message as genuine.

Anyone can make a service publish to any client subject, by giving that as the reply subject of a
request. But such a reply has no reply subject of its own, so it lacks this mark.
"""

# No user's name may start with `volery-`, so these logins and their inboxes are nobody else's.
RESERVED_LOGINS = "volery-"
SERVICES_LOGIN = "volery-services"
AGENTS_LOGIN = "volery-agents"
_NODE_LOGIN = "volery-node-"


def token(name: str) -> str:
    """Escape any name as one subject token: `n1.example.org` becomes `n1_2Eexample_2Eorg`."""
    return _UNSAFE_IN_TOKEN.sub(lambda byte: b"_%02X" % byte[0][0], name.encode()).decode()


def api(user: str, verb: str) -> str:
    """Return the subject of a user's request. User names are valid tokens and need no escaping."""
    return f"volery.api.{user}.{verb}"


def from_node(node: str, kind: str) -> str:
    return f"volery.node.{token(node)}.{kind}"


def from_any_node(kind: str) -> str:
    return f"volery.node.*.{kind}"


def to_agent(node: str, kind: str) -> str:
    return f"volery.agent.{token(node)}.{kind}"


def internal(topic: str) -> str:
    """Return a subject between services, which users and agents cannot reach."""
    return f"volery.internal.{topic}"


def event(*parts: object) -> str:
    return ".".join(("volery.event", *(token(str(part)) for part in parts)))


def is_from_a_user(subject: str) -> bool:
    return subject.startswith("volery.api.")


def is_from_a_node(subject: str) -> bool:
    return subject.startswith("volery.node.")


def is_internal(subject: str) -> bool:
    return subject.startswith("volery.internal.")


def user_of(api_subject: str) -> str:
    return api_subject.split(".")[2]


def node_of(node_subject: str) -> str:
    """Return the sender's name, or "" unless it is escaped exactly as `token` would do it.

    The server's permissions for a node cover only that one spelling.
    """
    name = name_in(spelt := node_subject.split(".")[2])
    return name if token(name) == spelt else ""


def login_of_node(node: str) -> str:
    return _NODE_LOGIN + token(node)


def node_of_login(login: str) -> str | None:
    return name_in(login.removeprefix(_NODE_LOGIN)) if login.startswith(_NODE_LOGIN) else None


def kind_of(subject: str) -> str:
    return subject.rpartition(".")[2]


def inbox_prefix(user: str) -> str:
    return f"_INBOX_{user}"


def name_in(token: str) -> str:
    """Undo the escaping that `token` does."""
    return urllib.parse.unquote(token.replace("_", "%"))

"""The subjects of the bus. Whoever may publish to a `<user>` or `<node>` token is that party."""

import re
import urllib.parse

_UNSAFE_IN_TOKEN = re.compile(rb"[^A-Za-z0-9-]")

EVENTS = "volery.event.>"

NOTICES = ("volery.event.", "volery.agent.")
"""How the subjects start on which services speak to users and agents unasked."""
NOTICE_MARK = "volery.notice"
"""Their reply subject. Anyone can have a service's answer sent to any subject of the clients'
account, by naming that as a request's reply subject. But an answer has no reply subject itself."""

# No user's name may start with `volery-`, so these logins and their inboxes are nobody else's.
RESERVED_LOGINS = "volery-"
SERVICES_LOGIN = "volery-services"
AGENTS_LOGIN = "volery-agents"
_NODE_LOGIN = "volery-node-"


def token(name: str) -> str:
    """Spell any name as one token: `n1.example.org` becomes `n1_2Eexample_2Eorg`."""
    return _UNSAFE_IN_TOKEN.sub(lambda byte: b"_%02X" % byte[0][0], name.encode()).decode()


def api(user: str, verb: str) -> str:
    """From a user to the services. User names are tokens already."""
    return f"volery.api.{user}.{verb}"


def from_node(node: str, kind: str) -> str:
    return f"volery.node.{token(node)}.{kind}"


def from_any_node(kind: str) -> str:
    return f"volery.node.*.{kind}"


def to_agent(node: str, kind: str) -> str:
    return f"volery.agent.{token(node)}.{kind}"


def internal(topic: str) -> str:
    """Between services. These subjects are not exported to users and agents."""
    return f"volery.internal.{topic}"


def event(*parts: object) -> str:
    return ".".join(("volery.event", *(token(str(part)) for part in parts)))


def is_from_a_user(subject: str) -> bool:
    return subject.startswith("volery.api.")


def is_from_a_node(subject: str) -> bool:
    return subject.startswith("volery.node.")


def user_of(api_subject: str) -> str:
    return api_subject.split(".")[2]


def node_of(node_subject: str) -> str:
    """Empty for any spelling but `token`'s: the bus's rules for a node know only that one."""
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
    return urllib.parse.unquote(token.replace("_", "%"))

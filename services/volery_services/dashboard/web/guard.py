"""Protects the dashboard from cross-site requests and DNS rebinding.

There is no cookie. A session's token is in the page's own storage and is sent in a header, which
another site can neither read nor make the browser add, even from another port of the same host. The
checks here are a second defence, and the only one for the login and the metrics.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_NEVER_PUBLIC = (".localhost", ".internal", ".local", ".svc")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp, url: str) -> None:
        self._app = app
        self._url = url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        cause = refusal(scope["method"], Headers(scope=scope), self._url)
        app = PlainTextResponse(cause, 403) if cause else self._app
        await app(scope, receive, send_with_headers)


def refusal(method: str, headers: Headers, url: str) -> str | None:
    """Return why a request is refused, or None. `url` is the dashboard's configured address."""
    host = headers.get("host", "")
    if not _cannot_be_rebound(host, url):
        return "The dashboard does not go by this name. Give it to `serve` as --dashboard-url."
    if method in ("GET", "HEAD"):
        return None
    if site := headers.get("sec-fetch-site"):
        is_own = site == "same-origin"
    else:  # Browsers send it only to HTTPS and loopback. Programs send no origin either.
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] in (host, urlsplit(url).netloc)
    return None if is_own else "Requests from other sites are refused."


def _cannot_be_rebound(host: str, url: str) -> bool:
    """Return whether `host` is an IP address, a private name, or the name in `url`."""
    # An attacker can point only a public DNS name at this server.
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if "." in name and name != urlsplit(url).hostname and not name.endswith(_NEVER_PUBLIC):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return bool(name)

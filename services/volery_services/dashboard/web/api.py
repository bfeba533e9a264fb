"""Serves every verb as `POST /api/v1/<verb>`, on the bus with the caller's own credential."""

import base64
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from volery import limits
from volery.errors import VoleryError
from volery.messages import verbs
from volery.transport.home import is_loopback
from volery.wire import build, encode_error, error_in
from volery_services.dashboard.web.bodies import json_response, read_body
from volery_services.dashboard.web.connections import BusAway
from volery_services.dashboard.web.messages import LoginRequest
from volery_services.dashboard.web.sessions import Sessions

_TIMEOUT_S = 10.0
_CHALLENGE = {"www-authenticate": 'Basic realm="Volery"'}


def route(sessions: Sessions, url: str) -> Route:
    async def relay(request: Request) -> Response:
        peer = request.client.host if request.client else ""
        if not is_private(request.headers, peer, url):
            remedy = "use loopback, or an https --dashboard-url behind a proxy"
            return _error(VoleryError("denied", f"no password is taken over plain HTTP; {remedy}"))
        try:
            login = _login(request.headers)
            await sessions.admit(login)
            if not (verb := verbs.VERBS.get(request.path_params["verb"])):
                raise VoleryError("not_found", "there is no such verb")
            body = await read_body(request, limits.MESSAGE_BYTES)
            timeout_s = _TIMEOUT_S + limits.LONG_POLL_S * ("wait_s" in verb.request.model_fields)
            reply = await sessions.ask(login, verb.name, body, timeout_s)
        except BusAway as error:
            return _error(VoleryError("unavailable", error.message))
        except VoleryError as error:
            return _error(error, is_about_login=error.code == "denied")
        if refusal := error_in(reply):
            return _error(refusal)
        if verb.reply is bytes:
            return Response(reply, media_type="application/octet-stream")
        return json_response(reply)

    return Route("/api/v1/{verb}", relay, methods=["POST"])


def is_private(headers: Headers, peer: str, url: str) -> bool:
    """Return whether the request came over loopback or TLS. `url` is the dashboard's address."""
    if headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower() == "https":
        return url.startswith("https:")
    if client := headers.get("x-forwarded-for"):
        is_local = is_loopback(client.partition(",")[0].strip())
    else:  # A port that Docker publishes on loopback is reached from the bridge, but `url` tells.
        is_local = is_loopback(peer.removeprefix("::ffff:")) or _names_loopback(url)
    return is_local and _names_loopback(f"//{headers.get('host', '')}")


def _names_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def _login(headers: Headers) -> LoginRequest:
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    try:
        text = base64.b64decode(encoded).decode() if scheme.lower() == "basic" else ""
        user, _, password = text.partition(":")
        return build(LoginRequest, user=user, password=password)
    except (ValueError, VoleryError):
        raise VoleryError("denied", "give your user name and password, as `curl -u` does") from None


def _error(error: VoleryError, *, is_about_login: bool = False) -> Response:
    response = json_response(encode_error(error), 401 if is_about_login else error.http_status)
    response.headers.update(_CHALLENGE if is_about_login else {})
    return response

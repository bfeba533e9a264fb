"""The HTTP routes: the page's files, its login, and the verbs that it may send to the bus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from volery import limits
from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.verbs import Verb
from volery.wire import decode, encode, encode_error
from volery_services.dashboard.web import api
from volery_services.dashboard.web.bodies import json_response, read_body
from volery_services.dashboard.web.guard import Guard
from volery_services.dashboard.web.messages import LoginRequest, RedeemRequest, SessionReply
from volery_services.dashboard.web.sessions import Sessions

SESSION_HEADER = "volery-session"
"""The session token is not sent in `Authorization`, since a reverse proxy may use that."""

_VIEWS = (verbs.OVERVIEW, verbs.ALERTS, verbs.JOBS, verbs.DESCRIBE, verbs.NODES, verbs.NODE)
_ACTIONS = (verbs.CANCEL, verbs.RETRY, verbs.DRAIN, verbs.RESUME)
_TIMEOUTS_S: dict[Verb[Any, Any], float] = {
    **dict.fromkeys((verbs.WHOAMI, verbs.WHY, *_VIEWS, *_ACTIONS), 3.0),
    **dict.fromkeys((verbs.LOGS, verbs.HEATMAP), 8.0),
}
"""The verbs that the page may send. Without `submit`, a stolen session cannot run a program."""


def application(sessions: Sessions, url: str, routes: Sequence[BaseRoute] = ()) -> Guard:
    """Return the ASGI application. The extra `routes` are served without a login."""

    async def log_in(request: Request) -> Response:
        login = decode(LoginRequest, await _body(request, limits.LOGIN_BYTES))
        return json_response(encode(SessionReply(session=await sessions.log_in(login))))

    async def redeem(request: Request) -> Response:
        ticket = decode(RedeemRequest, await _body(request, limits.LOGIN_BYTES)).ticket
        return json_response(encode(SessionReply(session=await sessions.redeem(ticket))))

    async def log_out(request: Request) -> Response:
        sessions.log_out(request.headers.get(SESSION_HEADER, ""))
        return json_response(b"{}")

    async def relay(request: Request) -> Response:
        """Send a verb as the session's user. A service's error is returned with status 200."""
        login = sessions.login_of(request.headers.get(SESSION_HEADER, ""))
        if (verb := verbs.VERBS.get(request.path_params["verb"])) not in _TIMEOUTS_S:
            raise VoleryError("not_found", "the page has no such verb")
        body = await _body(request, limits.JOB_BYTES)
        return json_response(await sessions.ask(login, verb.name, body, _TIMEOUTS_S[verb]))

    app = Starlette(
        routes=[
            *routes,
            Route("/login", log_in, methods=["POST"]),
            Route("/redeem", redeem, methods=["POST"]),
            Route("/logout", log_out, methods=["POST"]),
            api.route(sessions, url),
            Route("/api/{verb}", relay, methods=["POST"]),
            Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
        ],
        middleware=[Middleware(GZipMiddleware, minimum_size=4 * limits.KIB, compresslevel=1)],
        exception_handlers={VoleryError: _error_response},
    )
    return Guard(app, url)


async def _body(request: Request, max_bytes: int) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise VoleryError("invalid", "the content type must be application/json")
    return await read_body(request, max_bytes)


async def _error_response(_: Request, error: Exception) -> Response:
    assert isinstance(error, VoleryError)
    return json_response(encode_error(error), 401 if error.code == "denied" else error.http_status)

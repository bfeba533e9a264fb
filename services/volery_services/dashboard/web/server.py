"""Runs the web server, and answers requests for login links on the bus."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator, Sequence

import uvicorn
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from volery.messages import subjects, verbs
from volery.messages.overview import AskLink, LoginLink
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import serving
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery_services.dashboard.web.connections import ConnectionPool
from volery_services.dashboard.web.gateway import application
from volery_services.dashboard.web.messages import LoginRequest, check_url
from volery_services.dashboard.web.sessions import Sessions

CONNECTIONS = 512


async def serve(bus: Bus, listener: socket.socket, url: str, routes: Sequence[BaseRoute]) -> None:
    """Serve until cancelled. `bus` is only used for link requests and for the bus's address."""

    def credential_of(login: LoginRequest) -> Credential:
        # A copy of the services' credential would reload their password from its file.
        own = bus.credential.refreshed()
        return Credential(url=own.url, ca=own.ca, user=login.user, password=login.password)

    async def link(subject: str, request: AskLink) -> LoginLink:
        login = LoginRequest(user=subjects.user_of(subject), password=request.password)
        return LoginLink(url=url, ticket=sessions.ticket_for(login))

    check_url(url, "--dashboard-url")
    sessions = Sessions(ConnectionPool(credential_of))
    server = _Server(_config(application(sessions, url, routes)))
    async with (
        RequestGate.following(bus) as gate,
        serving(bus, gate, verbs.LINK, link),
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(sessions.keep_pruning())
        try:
            await server.serve([listener])
        finally:
            await server.stop_at_once()


def _config(app: ASGIApp) -> uvicorn.Config:
    async def until_cancelled(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(asyncio.CancelledError):  # uvicorn would log it as a crash.
            await app(scope, receive, send)

    return uvicorn.Config(
        until_cancelled,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the process, which may run other services too."""
        yield

    async def stop_at_once(self) -> None:
        """Abort all connections. Pages always have requests open, and they retry."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True
        if self.started:
            await self.shutdown()
        for request in self.server_state.tasks:
            request.cancel()


class _Connection(H11Protocol):
    """Drops the oldest connection when there are too many, so idle ones keep nobody out."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.made_at = time.monotonic()
        super().connection_made(transport)
        if len(self.connections) > CONNECTIONS:
            ours = (other for other in self.connections if isinstance(other, _Connection))
            oldest = min(ours, key=lambda other: other.made_at)
            self.connections.discard(oldest)
            oldest.transport.abort()

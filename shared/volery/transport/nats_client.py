"""One nats-py connection, with timeouts that tell a slow link from a dead one."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import nats.errors
from nats.aio.client import DEFAULT_PENDING_SIZE, Client
from nats.aio.msg import Msg
from nats.protocol.parser import Parser

from volery.messages import subjects
from volery.transport import tls
from volery.transport.home import Credential

HANDSHAKE_STEP_S = 1.5
"""The time for each step of a login: the TCP connection, the greeting, TLS and the password."""

_HANDSHAKE_STEPS = 4
_QUEUED_S = 0.25
_LONGEST_QUEUE_S = 60
_DISPATCH_S = 0.02


class NatsClient(Client):
    def __init__(self, waits_out_queues: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self.must_reconnect = asyncio.Event()
        self._waits_out_queues = waits_out_queues
        self._ps = _WatchedParser(self)

    def on_bytes(self) -> None:
        """Count any bytes from the server as a pong, since that may be behind a long message."""
        if self._waits_out_queues():
            self._pings_outstanding = 0

    async def log_in(self, server: str, credential: Credential, name: str) -> None:
        async def on_closed() -> None:
            self.must_reconnect.set()

        def allow_the_other_steps() -> None:
            if self._transport:
                limit.reschedule(loop.time() + (_HANDSHAKE_STEPS - 1) * HANDSHAKE_STEP_S)

        user, loop = credential.user, asyncio.get_running_loop()
        # Given a context, nats-py sends nothing to a server that offers no TLS.
        context = tls.trusting(credential.ca) if credential.uses_tls else None
        # With a full buffer, `publish` would wait for the link, and hold up an agent's main loop.
        is_agent = user == subjects.AGENTS_LOGIN or subjects.node_of_login(user)
        timer = loop.call_later(HANDSHAKE_STEP_S - _DISPATCH_S, allow_the_other_steps)
        try:
            async with asyncio.timeout(HANDSHAKE_STEP_S) as limit:
                await self.connect(
                    server,
                    name=name,
                    user=user,
                    password=credential.password,
                    tls=context,
                    inbox_prefix=subjects.inbox_prefix(user),
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=HANDSHAKE_STEP_S,  # type: ignore[arg-type]
                    ping_interval=1,
                    max_outstanding_pings=2,
                    pending_size=0 if is_agent else DEFAULT_PENDING_SIZE,
                    flush_timeout=1,
                    closed_cb=on_closed,
                    error_cb=_on_error,
                )
        finally:
            timer.cancel()

    async def request_patiently(self, subject: str, payload: bytes, timeout_s: float) -> Msg:
        """As `request`, but do not time out while the request or its reply may be on the link."""
        loop, watchers = asyncio.get_running_loop(), list[asyncio.Task[None]]()

        async def expire() -> None:
            # A pong comes after all that was sent before it, in both directions.
            if await self._ping_s() > _QUEUED_S and self.is_connected:
                await asyncio.sleep(timeout_s)
                await self._ping_s()
            limit.reschedule(loop.time() + _DISPATCH_S)

        timer = loop.call_later(timeout_s, lambda: watchers.append(loop.create_task(expire())))
        try:
            async with asyncio.timeout(None) as limit:
                return await self.request(subject, payload, 2 * (timeout_s + _LONGEST_QUEUE_S))
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _ping_s(self) -> float:
        """Return the time until a ping is answered, or until the connection is lost."""

        async def ping() -> None:
            with contextlib.suppress(nats.errors.Error, OSError):
                await self.flush(_LONGEST_QUEUE_S)

        began_at, pinging = time.monotonic(), asyncio.create_task(ping())
        try:
            while self.is_connected and not pinging.done():
                await asyncio.wait([pinging], timeout=_QUEUED_S)
        finally:
            pinging.cancel()
        return time.monotonic() - began_at


class _WatchedParser(Parser):
    async def parse(self, data: bytes = b"") -> None:
        self.nc.on_bytes()
        await super().parse(data)


async def _on_error(error: Exception) -> None:
    # Refused connections surface as exceptions. Anything else is a fault in a handler.
    if not isinstance(error, nats.errors.Error | OSError):
        asyncio.get_running_loop().call_exception_handler(
            {"message": "a message handler failed", "exception": error}
        )

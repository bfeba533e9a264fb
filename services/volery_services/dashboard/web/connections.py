"""Keeps one connection to the bus for each active login, made with that user's own credential."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from volery import limits
from volery.errors import VoleryError
from volery.messages import subjects
from volery.runtime import clock
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery_services.dashboard.web.messages import LoginRequest

_IDLE_S = 60


class BusAway(VoleryError):
    """The bus is unreachable. The page gives other advice for this than for a silent service."""

    def __init__(self) -> None:
        super().__init__("bus_away", "the dashboard cannot reach the bus")


@dataclass
class _PooledConnection:
    used_at: float
    bus: Bus | None = None
    connecting: asyncio.Lock = field(default_factory=asyncio.Lock)
    open_requests: int = 0


class ConnectionPool:
    def __init__(self, credential_of: Callable[[LoginRequest], Credential]) -> None:
        self._credential_of = credential_of
        self._pool: dict[LoginRequest, _PooledConnection] = {}

    async def check(self, login: LoginRequest) -> None:
        """Raise `denied` unless the bus lets this login in."""
        await (await self._connect(login)).close()

    def is_connected(self, login: LoginRequest) -> bool:
        pooled = self._pool.get(login)
        return bool(pooled and pooled.bus and pooled.bus.is_connected)

    async def ask(self, login: LoginRequest, verb: str, request: bytes, timeout_s: float) -> bytes:
        pooled = self._pool.setdefault(login, _PooledConnection(clock.now()))
        pooled.used_at = clock.now()
        if pooled.open_requests >= limits.OPEN_HTTP_REQUESTS:
            raise VoleryError("rate_limited", "you have too many requests or tabs open")
        pooled.open_requests += 1
        try:
            bus = await self._connected(pooled, login)
            try:
                reply = await bus.exchange(subjects.api(login.user, verb), request, timeout_s)
            except VoleryError:
                bus.note_silence()
                raise
            bus.note_answer()
            return reply
        finally:
            pooled.open_requests -= 1

    async def close_idle(self, idle_s: float = _IDLE_S) -> None:
        """Close the connections that have not been used for `idle_s` seconds."""
        now = clock.now()
        idle = [login for login, pooled in self._pool.items() if now - pooled.used_at >= idle_s]
        closing = [self._pool.pop(login) for login in idle]
        await asyncio.gather(*(pooled.bus.close() for pooled in closing if pooled.bus))

    async def _connected(self, pooled: _PooledConnection, login: LoginRequest) -> Bus:
        # Reconnect here, since a `Bus` would retry forever and not report a revoked user.
        if pooled.connecting.locked():
            async with pooled.connecting:
                pass
        elif not (pooled.bus and pooled.bus.is_connected):
            async with pooled.connecting:
                if broken := pooled.bus:
                    pooled.bus = None
                    await broken.close()
                pooled.bus = await self._connect(login)
        if pooled.bus is None:
            raise BusAway
        return pooled.bus

    async def _connect(self, login: LoginRequest) -> Bus:
        if login.user.startswith(subjects.RESERVED_LOGINS):
            raise VoleryError("denied", f"{login.user} is not a person's login")
        try:
            return await Bus.connect(self._credential_of(login), "page")
        except VoleryError as error:
            if error.code == "denied":
                raise VoleryError(
                    "denied", "wrong user name or password, or a revoked user"
                ) from None
            raise BusAway from None

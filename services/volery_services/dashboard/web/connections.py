"""A connection to the bus for each person who is looking, made with their own credential."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from volery import limits
from volery.errors import VoleryError
from volery.messages import subjects
from volery.runtime import clock
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery_services.dashboard.web.messages import Login

_IDLE_S = 60


class BusAway(VoleryError):
    """Told apart from a silent service, since the page has other advice for it."""

    def __init__(self) -> None:
        super().__init__("bus_away", "the dashboard cannot reach the bus")


@dataclass
class _Line:
    used_at: float
    bus: Bus | None = None
    dialling: asyncio.Lock = field(default_factory=asyncio.Lock)
    open_requests: int = 0


class Lines:
    def __init__(self, credential_of: Callable[[Login], Credential]) -> None:
        self._credential_of = credential_of
        self._lines: dict[Login, _Line] = {}

    async def check(self, login: Login) -> None:
        """Raise `denied` unless the bus lets this login in."""
        await (await self._dial(login)).close()

    async def ask(self, login: Login, verb: str, request: bytes, timeout_s: float) -> bytes:
        line = self._lines.setdefault(login, _Line(clock.now()))
        line.used_at = clock.now()
        if line.open_requests >= limits.OPEN_PAGE_REQUESTS:
            raise VoleryError("rate_limited", "you have too many requests open; close some tabs")
        line.open_requests += 1
        try:
            bus = await self._connected(line, login)
            try:
                reply = await bus.exchange(subjects.api(login.user, verb), request, timeout_s)
            except VoleryError:
                bus.note_silence()
                raise
            bus.note_answer()
            return reply
        finally:
            line.open_requests -= 1

    async def hang_up(self, idle_s: float = _IDLE_S) -> None:
        now = clock.now()
        idle = [login for login, line in self._lines.items() if now - line.used_at >= idle_s]
        lines = [self._lines.pop(login) for login in idle]
        await asyncio.gather(*(line.bus.close() for line in lines if line.bus))

    async def _connected(self, line: _Line, login: Login) -> Bus:
        # A `Bus` would redial for ever, and not say that its user has been revoked.
        if line.dialling.locked():
            async with line.dialling:
                pass
        elif not (line.bus and line.bus.is_connected):
            async with line.dialling:
                if broken := line.bus:
                    line.bus = None
                    await broken.close()
                line.bus = await self._dial(login)
        if line.bus is None:
            raise BusAway
        return line.bus

    async def _dial(self, login: Login) -> Bus:
        if login.user.startswith(subjects.RESERVED_LOGINS):
            raise VoleryError("denied", f"{login.user} is not a person's login")
        try:
            return await Bus.connect(self._credential_of(login), "page")
        except VoleryError as error:
            if error.code == "denied":
                raise VoleryError("denied", f"the bus refused the login of {login.user}") from None
            raise BusAway from None

"""Tracks who is logged in. Passwords stay in this process's memory, and a browser gets a token."""

import asyncio
import secrets
from functools import partial

from volery import limits
from volery.errors import VoleryError
from volery.messages.overview import LINK_LASTS_S
from volery.runtime import clock
from volery.wire import error_in
from volery_services.dashboard.web.connections import ConnectionPool
from volery_services.dashboard.web.messages import LoginRequest
from volery_services.dashboard.web.tokens import TokenTable

_FAILED_LOGIN_S = 0.5
_ADMIT_S = 10
_SESSION_S = 24 * 3600
_PRUNE_S = 10


class Sessions:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._sessions = TokenTable(_SESSION_S)
        self._tickets = TokenTable(LINK_LASTS_S)
        self._logins = asyncio.Semaphore(limits.OPEN_LOGINS)

    async def log_in(self, login: LoginRequest) -> str:
        """Check a login on the bus, and return a new session token."""
        if self._logins.locked():
            raise VoleryError("rate_limited", "too many logins at once; try again")
        await self._check(login)
        return _issue(self._sessions, login)

    async def admit(self, login: LoginRequest) -> None:
        """Check a login that comes with a request, unless it has a connection to the bus."""
        if not self._pool.is_connected(login):
            try:
                async with asyncio.timeout(_ADMIT_S):
                    await self._check(login)
            except TimeoutError:
                raise VoleryError("rate_limited", "too many logins at once; try again") from None

    async def _check(self, login: LoginRequest) -> None:
        async with self._logins:
            try:
                await self._pool.check(login)
            except VoleryError:
                # Holding the semaphore for a while limits the rate of password guesses.
                await asyncio.sleep(_FAILED_LOGIN_S)
                raise

    def ticket_for(self, login: LoginRequest) -> str:
        return _issue(self._tickets, login)

    async def redeem(self, ticket: str) -> str:
        """Exchange the single-use ticket of a login link for a session token."""
        if (login := self._tickets.login_of(ticket, clock.now())) is None:
            raise VoleryError("denied", "this link has been used, or is too old")
        self._tickets.revoke(ticket)
        await self._pool.check(login)
        return _issue(self._sessions, login)

    def log_out(self, session: str) -> None:
        self._sessions.revoke(session)

    def login_of(self, session: str) -> LoginRequest:
        if login := self._sessions.login_of(session, clock.now()):
            return login
        raise VoleryError("denied", "your session has ended")

    async def ask(self, login: LoginRequest, verb: str, request: bytes, timeout_s: float) -> bytes:
        """Send a request as this user. End their sessions if their login is no longer valid."""
        ask = partial(self._pool.ask, login)
        try:
            reply = await ask(verb, request, timeout_s)
            # The scheduler knows of a revocation before the bus does, which may never hear of it.
            if _denial(reply) and (denial := _denial(await ask("whoami", b"", timeout_s))):
                raise denial
        except VoleryError as error:
            if error.code == "denied":
                self._sessions.prune(clock.now(), refused=login)
            raise
        return reply

    async def keep_pruning(self) -> None:
        try:
            while True:
                await asyncio.sleep(_PRUNE_S)
                for table in self._sessions, self._tickets:
                    table.prune(clock.now())
                await self._pool.close_idle()
        finally:
            await self._pool.close_idle(idle_s=0)


def _denial(reply: bytes) -> VoleryError | None:
    """Return the error in a service's reply if its code is `denied`."""
    return error if (error := error_in(reply)) and error.code == "denied" else None


def _issue(table: TokenTable, login: LoginRequest) -> str:
    table.issue(token := secrets.token_urlsafe(24), login, clock.now())
    return token

"""Who is logged in. Passwords stay in this process's memory; a browser holds only a token."""

import asyncio
import secrets

from volery.messages.dashboard import LINK_LASTS_S

from volery import limits
from volery.errors import VoleryError
from volery.runtime import clock
from volery.wire import ErrorReply, decode
from volery_services.dashboard.web.connections import Lines
from volery_services.dashboard.web.messages import Login
from volery_services.dashboard.web.tokens import Passes

_REFUSAL_S = 0.5
_SESSION_S = 24 * 3600
_TIDY_S = 10


class Sessions:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._sessions = Passes(_SESSION_S)
        self._tickets = Passes(LINK_LASTS_S)
        self._logins = asyncio.Semaphore(limits.OPEN_LOGINS)

    async def log_in(self, login: Login) -> str:
        """A refusal keeps its turn for a while, which bounds the pace of guesses."""
        if self._logins.locked():
            raise VoleryError("rate_limited", "too many logins at once; try again")
        async with self._logins:
            try:
                await self._lines.check(login)
            except VoleryError:
                await asyncio.sleep(_REFUSAL_S)
                raise
        return _issue(self._sessions, login)

    def ticket_for(self, login: Login) -> str:
        return _issue(self._tickets, login)

    async def redeem(self, ticket: str) -> str:
        if (login := self._tickets.holder(ticket, clock.now())) is None:
            raise VoleryError("denied", "this link has been used, or is too old")
        self._tickets.withdraw(ticket)
        await self._lines.check(login)
        return _issue(self._sessions, login)

    def log_out(self, session: str) -> None:
        self._sessions.withdraw(session)

    def holder(self, session: str) -> Login:
        if login := self._sessions.holder(session, clock.now()):
            return login
        raise VoleryError("denied", "your session has ended")

    async def ask(self, login: Login, verb: str, request: bytes, timeout_s: float) -> bytes:
        try:
            reply = await self._lines.ask(login, verb, request, timeout_s)
            # The scheduler knows of a revocation before the bus does, which may never hear of it.
            if _denial(reply) and (denial := _denial(await self._whoami(login, timeout_s))):
                raise denial
        except VoleryError as error:
            if error.code == "denied":
                self._sessions.prune(clock.now(), refused=login)
            raise
        return reply

    async def _whoami(self, login: Login, timeout_s: float) -> bytes:
        return await self._lines.ask(login, "whoami", b"", timeout_s)

    async def keep_tidy(self) -> None:
        try:
            while True:
                await asyncio.sleep(_TIDY_S)
                for passes in self._sessions, self._tickets:
                    passes.prune(clock.now())
                await self._lines.hang_up()
        finally:
            await self._lines.hang_up(idle_s=0)


def _denial(reply: bytes) -> VoleryError | None:
    if (
        reply.startswith(b'{"error":')
        and (error := decode(ErrorReply, reply).error).code == "denied"
    ):
        return VoleryError(error.code, error.message)
    return None


def _issue(passes: Passes, login: Login) -> str:
    passes.issue(token := secrets.token_urlsafe(24), login, clock.now())
    return token

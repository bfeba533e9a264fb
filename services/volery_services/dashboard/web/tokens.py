"""Random tokens that stand for a login for a while: sessions, and the tickets of links. Pure."""

import hashlib
from typing import NamedTuple

from volery import limits
from volery_services.dashboard.web.messages import Login


class _Pass(NamedTuple):
    login: Login
    until: float


class Passes:
    """Past a limit the oldest gives way, so that nobody is ever locked out."""

    def __init__(self, last_s: float) -> None:
        self._last_s = last_s
        self._held: dict[bytes, _Pass] = {}

    def issue(self, token: str, login: Login, now: float) -> None:
        own = [key for key, held in self._held.items() if held.login.user == login.user]
        if len(own) >= limits.SESSIONS_PER_USER:
            del self._held[own[0]]
        elif len(self._held) >= limits.SESSIONS:
            del self._held[next(iter(self._held))]
        self._held[_key(token)] = _Pass(login, now + self._last_s)

    def holder(self, token: str, now: float) -> Login | None:
        held = self._held.get(_key(token))
        return held.login if held and now < held.until else None

    def withdraw(self, token: str) -> None:
        self._held.pop(_key(token), None)

    def prune(self, now: float, refused: Login | None = None) -> None:
        """Drop those that have run out, and those of a login that is no longer good."""
        held = self._held.items()
        self._held = {key: p for key, p in held if now < p.until and p.login != refused}


def _key(token: str) -> bytes:
    """Hashed, so that the time of a look-up says nothing about any token."""
    return hashlib.sha256(token.encode()).digest()

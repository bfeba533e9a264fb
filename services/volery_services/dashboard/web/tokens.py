"""Maps random tokens to logins for a limited time, for sessions and link tickets. It is pure."""

import hashlib
from typing import NamedTuple

from volery import limits
from volery_services.dashboard.web.messages import LoginRequest


class _Token(NamedTuple):
    login: LoginRequest
    until: float


class TokenTable:
    """Tokens that last `life_s` seconds. At a limit the oldest goes, so a login always works."""

    def __init__(self, life_s: float) -> None:
        self._life_s = life_s
        self._tokens: dict[bytes, _Token] = {}

    def issue(self, token: str, login: LoginRequest, now: float) -> None:
        own = [key for key, entry in self._tokens.items() if entry.login.user == login.user]
        if len(own) >= limits.SESSIONS_PER_USER:
            del self._tokens[own[0]]
        elif len(self._tokens) >= limits.SESSIONS:
            del self._tokens[next(iter(self._tokens))]
        self._tokens[_key(token)] = _Token(login, now + self._life_s)

    def login_of(self, token: str, now: float) -> LoginRequest | None:
        entry = self._tokens.get(_key(token))
        return entry.login if entry and now < entry.until else None

    def revoke(self, token: str) -> None:
        self._tokens.pop(_key(token), None)

    def prune(self, now: float, refused: LoginRequest | None = None) -> None:
        """Drop expired tokens, and all tokens of the login `refused`."""
        tokens = self._tokens.items()
        self._tokens = {key: t for key, t in tokens if now < t.until and t.login != refused}


def _key(token: str) -> bytes:
    """Hash a token, so that the duration of a lookup reveals nothing about any token."""
    return hashlib.sha256(token.encode()).digest()

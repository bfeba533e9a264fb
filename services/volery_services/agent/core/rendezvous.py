"""The musters that have come, and when to ask after one that may have been dropped."""

import math
from collections.abc import Iterable

from volery.messages.protocol import Rendezvous

_PATIENCE_PER_WAIT = 0.25  # A peer may be installing for minutes, and a whole set is not free.
_MOST_PATIENT_HEARTBEATS = 10


class Musters:
    def __init__(self) -> None:
        self.ask_at = math.inf
        self._waiting_since = math.inf
        self._by_token: dict[str, Rendezvous] = {}

    def add(self, muster: Rendezvous) -> None:
        self._by_token[muster.token] = muster

    def get(self, token: str) -> Rendezvous | None:
        return self._by_token.get(token)

    def keep_only(self, tokens: Iterable[str]) -> None:
        if known := self._by_token:
            self._by_token = {token: known[token] for token in tokens if token in known}

    def should_ask(self, is_waiting: bool, now: float, heartbeat_s: float) -> bool:
        if not is_waiting:
            self.ask_at = self._waiting_since = math.inf
            return False
        is_due = now >= self.ask_at
        if is_due or self.ask_at == math.inf:
            self._waiting_since = min(self._waiting_since, now)
            patience_s = max(_PATIENCE_PER_WAIT * (now - self._waiting_since), heartbeat_s)
            self.ask_at = now + min(patience_s, _MOST_PATIENT_HEARTBEATS * heartbeat_s)
        return is_due

"""Remembers the gangs' rendezvous messages, and decides when to ask again for a missing one."""

import math
from collections.abc import Iterable

from volery.messages.protocol import Rendezvous

# A peer may install for minutes, and each request resends all assignments.
_INTERVAL_PER_WAIT = 0.25
_LONGEST_INTERVAL_HEARTBEATS = 10


class RendezvousTracker:
    def __init__(self) -> None:
        self.ask_at = math.inf
        self._waiting_since = math.inf
        self._by_token: dict[str, Rendezvous] = {}

    def add(self, rendezvous: Rendezvous) -> None:
        self._by_token[rendezvous.token] = rendezvous

    def get(self, token: str) -> Rendezvous | None:
        return self._by_token.get(token)

    def keep_only(self, tokens: Iterable[str]) -> None:
        if known := self._by_token:
            self._by_token = {token: known[token] for token in tokens if token in known}

    def should_ask(self, is_waiting: bool, now: float, heartbeat_s: float) -> bool:
        """Return whether to ask for a resend now. The interval grows with the time waited."""
        if not is_waiting:
            self.ask_at = self._waiting_since = math.inf
            return False
        is_due = now >= self.ask_at
        if is_due or self.ask_at == math.inf:
            self._waiting_since = min(self._waiting_since, now)
            interval_s = max(_INTERVAL_PER_WAIT * (now - self._waiting_since), heartbeat_s)
            self.ask_at = now + min(interval_s, _LONGEST_INTERVAL_HEARTBEATS * heartbeat_s)
        return is_due

"""Permits: signatures with which the scheduler lets a node write one rank's output.

The store verifies them by itself, so it can take output without asking the scheduler.
"""

import hashlib
import hmac

from volery.messages.protocol import rank_key


class Permits:
    """Issues and verifies permits, with a key derived from the password that services share."""

    def __init__(self, password: str) -> None:
        self._key = hmac.digest(password.encode(), b"volery permit key", "sha256")

    def issue(self, node: str, token: str, rank: int, user: str) -> str:
        signed = f"{rank_key(token, rank)} {user!r} {node}".encode()
        return hashlib.blake2s(signed, key=self._key, digest_size=8).hexdigest()

    def honours(self, permit: str | None, node: str, token: str, rank: int, user: str) -> bool:
        return hmac.compare_digest(permit or "", self.issue(node, token, rank, user))

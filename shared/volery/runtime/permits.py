"""The scheduler's word that a user's rank is on a node, which the store can check alone."""

import hashlib
import hmac

from volery.messages.protocol import rank_key


class Permits:
    """Keyed by the services' password, so that every service has the key without storing it."""

    def __init__(self, password: str) -> None:
        self._key = hmac.digest(password.encode(), b"volery permit key", "sha256")

    def issue(self, node: str, token: str, rank: int, user: str) -> str:
        claim = f"{rank_key(token, rank)} {user!r} {node}".encode()
        return hashlib.blake2s(claim, key=self._key, digest_size=8).hexdigest()

    def honours(self, permit: str | None, node: str, token: str, rank: int, user: str) -> bool:
        return hmac.compare_digest(permit or "", self.issue(node, token, rank, user))

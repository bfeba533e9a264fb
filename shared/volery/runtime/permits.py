"""The scheduler's word that a rank is on a node, in a form that the store can check alone."""

import hashlib
import hmac

from volery.protocol import rank_key


class Permits:
    """Keyed by the services' password, so that every service has the key without storing it."""

    def __init__(self, password: str) -> None:
        self._key = hmac.digest(password.encode(), b"volery permit key", "sha256")

    def issue(self, node: str, token: str, rank: int) -> str:
        claim = f"{rank_key(token, rank)} {node}".encode()
        return hashlib.blake2s(claim, key=self._key, digest_size=8).hexdigest()

    def honours(self, permit: str | None, node: str, token: str, rank: int) -> bool:
        return hmac.compare_digest(permit or "", self.issue(node, token, rank))

"""Who leads a role, decided on one compare-and-set register. Pure: time is an argument.

The holder rewrites the register to renew. A standby that has seen no change for `TAKEOVER_S`
writes its own claim. The holder stops being sure of its lead before that can happen.
"""

from dataclasses import dataclass

from volery.wire import Message

RENEW_S = 0.5
POLL_S = 0.2
SURE_S = 2.5
TAKEOVER_S = 3.0


class LeaderRecord(Message):
    format: int = 1
    holder: str | None
    """None once the holder has resigned, so that a standby need not wait."""


@dataclass
class Candidate:
    name: str
    revision: int = 0
    """The register's last known revision, which the next write must expect."""
    term: int = 0
    """Rises each time the lead is gained after any moment of not being sure of it."""
    holds: bool = False
    _sure_until: float = 0.0
    _may_claim_at: float = float("inf")

    def leads(self, now: float) -> bool:
        return self.holds and now < self._sure_until

    def should_write(self, now: float) -> bool:
        return self.holds or now >= self._may_claim_at

    def saw(self, revision: int, claim: LeaderRecord | None, now: float) -> None:
        """Take in a read of the register. `now` is from after the answer came."""
        if claim is None or claim.holder in (None, self.name):
            self._may_claim_at = now
        elif revision != self.revision or self._may_claim_at == float("inf"):
            self._may_claim_at = now + TAKEOVER_S
        self.revision = revision
        self.holds = self.holds and claim is not None and claim.holder == self.name

    def wrote(self, revision: int, sent_at: float, now: float) -> None:
        """Take in a write that was stored. The lead counts from before it was sent."""
        if not self.leads(now):
            self.term += 1
        self.revision = revision
        self.holds = True
        self._sure_until = sent_at + SURE_S

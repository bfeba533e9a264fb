"""The pure logic of leader election on one compare-and-set register.

The leader rewrites the register to renew its lease. A standby that has seen no change for
`TAKEOVER_S` writes its own name there. The lease is shorter than that, so no two instances lead at
once.
"""

from dataclasses import dataclass

from volery.wire import Message

RENEW_S = 0.5
POLL_S = 0.2
LEASE_S = 2.5
TAKEOVER_S = 3.0


class LeaderRecord(Message):
    format: int = 1
    holder: str | None
    """The leader's name, or None once it has resigned, so that a standby need not wait."""


@dataclass
class Candidate:
    """One instance's view of the election. `holds` means that the register last named it."""

    name: str
    revision: int = 0
    """The register's last known revision, which the next write must expect."""
    term: int = 0
    """Rises each time this instance becomes leader, also after its own lease has lapsed."""
    holds: bool = False
    _is_unsure: bool = True
    _lease_until: float = 0.0
    _take_over_at: float = float("inf")

    def leads(self, now: float) -> bool:
        return self.holds and now < self._lease_until

    @property
    def should_read(self) -> bool:
        return self._is_unsure or not self.holds

    @property
    def pause_s(self) -> float:
        """How long to wait before the next round of reading and writing."""
        return POLL_S if self.should_read else RENEW_S

    def should_write(self, now: float) -> bool:
        return self.holds or now >= self._take_over_at

    def saw(self, revision: int, record: LeaderRecord | None, now: float) -> None:
        """Record a read of the register. `now` must be taken after the reply arrived."""
        if record is None or record.holder in (None, self.name):
            self._take_over_at = now
        elif revision != self.revision or self._take_over_at == float("inf"):
            self._take_over_at = now + TAKEOVER_S
        self.revision, self._is_unsure = revision, False
        self.holds = self.holds and record is not None and record.holder == self.name

    def wrote(self, revision: int, sent_at: float, now: float) -> None:
        """Record a successful write. The lease counts from `sent_at`, before it was sent."""
        if not self.leads(now):
            self.term += 1
        self.revision = revision
        self.holds = True
        self._lease_until = sent_at + LEASE_S

    def failed(self) -> None:
        """Record a failed call. A write may have taken effect, so the register must be read."""
        self._is_unsure = True

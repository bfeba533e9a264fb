"""How far the scheduler has taken each user's enqueued jobs, so that each is taken exactly once."""

from dataclasses import dataclass, field

from volery.messages.intake import StoredBatch


@dataclass(slots=True)
class Intake:
    taken: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each user, the sequence of the last batch taken, and the latest time of any."""
    carried: dict[str, list[StoredBatch]] = field(default_factory=dict)
    """Each user's batches that were still in the stream when this state was backed up."""

    def has_taken(self, stored: StoredBatch) -> bool:
        # The stream of a new bus gives out the same sequences again, but to later batches.
        sequence, at = self.taken.get(stored.batch.user, (0, 0))
        return stored.sequence <= sequence and stored.batch.at <= at

    def carry(self, stored: StoredBatch) -> None:
        if not self.has_taken(stored):
            self.carried.setdefault(stored.batch.user, []).append(stored)

    def on_taken(self, user: str, sequence: int, at: float) -> None:
        self.taken[user] = sequence, max(at, self.taken.get(user, (0, 0))[1])
        if carried := self.carried.get(user):
            while carried and self.has_taken(carried[0]):
                del carried[0]
            if not carried:
                del self.carried[user]

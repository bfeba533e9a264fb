"""How far the scheduler has taken each user's enqueued jobs, so that each is taken exactly once.

A batch is known by its writer and number. Its sequence would not do, as a stream that was made anew
or has lost its end gives out the same sequences again.
"""

from dataclasses import dataclass, field

from volery.messages.intake import EnqueuedBatch, StoredBatch

_WRITERS_KEPT = 100


@dataclass(slots=True)
class Intake:
    taken: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each user, the latest writers, and the number of the last batch taken of each."""
    carried: dict[str, list[StoredBatch]] = field(default_factory=dict)
    """Each user's batches that were still in the stream when this state was backed up."""

    def has_taken(self, batch: EnqueuedBatch) -> bool:
        return batch.number <= self.taken.get(batch.user, {}).get(batch.writer, 0)

    def carry(self, stored: StoredBatch) -> None:
        if not self.has_taken(stored.batch):
            self.carried.setdefault(stored.batch.user, []).append(stored)

    def on_taken(self, user: str, writer: str, number: int) -> None:
        numbers = self.taken.setdefault(user, {})
        numbers[writer] = number
        if len(numbers) > _WRITERS_KEPT:
            del numbers[next(iter(numbers))]
        if carried := self.carried.get(user):
            while carried and self.has_taken(carried[0].batch):
                del carried[0]
            if not carried:
                del self.carried[user]

"""Queues the prefetched tasks of each job, and groups them into launch batches.

A *slot* is the room for one of a job's ranks. Prefetched tasks, whose assignments are marked
`ahead`, have none of their own, and wait for that of another task of their job. A *launch batch* is
several of them that one keeper runs in a row, as `keeper.core` describes.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from volery.messages.protocol import Assignment
from volery.messages.stored_job import StoredJob
from volery_services.agent.core import fast_path
from volery_services.agent.core.held_rank import HeldRank, Phase

QUEUE_TIMEOUT_S = 0.3
"""A task that waits this long for a slot is returned, for another node or a more urgent job."""

_FIRST_BATCH, _LARGEST_BATCH = 8, 64
_RECOVERY = 1 / 16  # Added for each task that runs alone, so that batches are tried again.


@dataclass(slots=True)
class _Queue:
    slots: int = 0
    size: int = 0
    batch_limit: float = _FIRST_BATCH
    waiting: dict[str, tuple[Assignment, float]] = field(default_factory=dict)
    """The tasks and their arrival times. Those that the scheduler has given a slot come first."""


class PrefetchQueues:
    def __init__(self, held: dict[str, HeldRank]) -> None:
        """`held` is the agent's table of ranks, to which `begin_batch` adds."""
        self.next_deadline = math.inf
        self._held = held
        self._queues: dict[str, _Queue] = {}
        self._unsettled: dict[str, list[HeldRank]] = {}

    def __contains__(self, job: str) -> bool:
        """Return whether the job's tasks start through its prefetch queue."""
        return job in self._queues

    def has_waiting(self, job: str) -> bool:
        return job in self._queues and bool(self._queues[job].waiting)

    def update(self, wanted: Mapping[str, Assignment], now: float) -> None:
        """Rebuild the queues after the scheduler has changed the node's assignments."""
        jobs = {assignment.job_token: None for assignment in wanted.values() if assignment.ahead}
        self._queues = {job: self._queues.get(job) or _Queue() for job in jobs}
        for job, queue in self._queues.items():
            own = [
                (key, task)
                for key, task in wanted.items()
                if task.job_token == job and not (task.storing and key in self._held)
            ]
            own.sort(key=lambda item: item[1].ahead)
            queue.size = len(own)
            queue.slots = sum(not (task.ahead or task.storing) for _, task in own)
            queue.waiting = {
                key: (task, queue.waiting[key][1] if key in queue.waiting else now)
                for key, task in own
                if key not in self._held
            }

    def take_for_free_slots(self, has_turn: Callable[[], bool]) -> Iterator[Assignment]:
        """Yield a task for each free slot, lazily, since each launch may take a batch as well."""
        if not self._queues:
            return
        taken = Counter(it.assignment.job_token for it in self._held.values() if it.has_slot)
        for job, queue in self._queues.items():
            for _ in range(queue.slots - taken[job]):
                if queue.waiting and has_turn():
                    yield queue.waiting.pop(next(iter(queue.waiting)))[0]

    def take_to_return(self, may_start: bool, is_leaving: bool, now: float) -> list[Assignment]:
        """Remove and return the tasks that must not start here, or that have waited too long."""
        returned, self.next_deadline = [], math.inf
        for queue in self._queues.values():
            for key, (task, since) in list(queue.waiting.items()):
                due_at = since + QUEUE_TIMEOUT_S if may_start else math.inf
                if is_leaving or task.stop or task.started or now >= due_at:
                    returned.append(queue.waiting.pop(key)[0])
                else:
                    self.next_deadline = min(self.next_deadline, due_at)
        return returned

    def take_batch(self, first: Assignment, spec: StoredJob) -> tuple[Assignment, ...]:
        """Remove and return the tasks to run after `first` in one launch batch, if any.

        A batch takes at most half of a slot's share of the queue, so it is refilled in time.
        """
        if not (self.has_waiting(first.job_token) and fast_path.may_batch(spec, first)):
            return ()
        queue = self._queues[first.job_token]
        if queue.batch_limit < 2:
            queue.batch_limit += _RECOVERY
        size = min(int(queue.batch_limit), queue.size // (2 * max(queue.slots, 1)))
        eligible = (
            key
            for key, (task, _) in queue.waiting.items()
            if not (task.stop or task.started) and fast_path.may_batch(spec, task)
        )
        keys = list(itertools.islice(eligible, max(size - 1, 0)))
        return tuple(queue.waiting.pop(key)[0] for key in keys)

    def begin_batch(self, first: HeldRank, batched: Sequence[Assignment]) -> None:
        """Record that a keeper has been given `batched` to run after `first`, if there are any."""
        if batched:
            first.phase, first.start = Phase.BATCH_FIRST, None
            since, pauses = first.since, first.pauses
            rest = [HeldRank(task, since, Phase.BATCH_REST, pauses=pauses) for task in batched]
            self._held.update((held.assignment.key, held) for held in rest)
            self._unsettled[first.assignment.key] = [first, *rest]

    def is_unsettled(self, key: str) -> bool:
        """Return whether this is the first task of a batch whose outcome is not known yet."""
        return key in self._unsettled

    def settle(self, key: str, finished: int, now: float) -> list[HeldRank]:
        """Update and return a batch's tasks, of which the first `finished` have ended.

        A batch that reached its last task doubles the next one's size. Otherwise the next shrinks.
        """
        batch, begun = self._unsettled.pop(key), finished + 1
        if queue := self._queues.get(batch[0].assignment.job_token):
            limit = 2 * queue.batch_limit if begun >= len(batch) else max(begun, len(batch) / 2)
            queue.batch_limit = min(limit, _LARGEST_BATCH)
        each_s = min(batch[0].age(now), QUEUE_TIMEOUT_S) / begun
        for index, held in enumerate(batch):
            held.phase, held.took_s = Phase.BATCH_DONE, each_s if index < finished else 0
            if index == finished:
                held.phase, held.since = Phase.LAUNCHED, held.since + each_s * finished
        return batch

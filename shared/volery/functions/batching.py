"""How many calls a task takes. Pure.

A task costs some 50 ms to start, so short calls must share one. But calls that share a task run in
turn and are answered together, so long ones must not.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from volery import limits
from volery.messages.spec import JobSpec
from volery.messages.status import NodeState, NodeStatus

T = TypeVar("T")

JOB_BYTES = 32 * limits.MIB
"""A node fetches all the calls of a job, so more than this are spread over several jobs."""

_BATCHES_PER_SLOT = 4
_FEWEST_BATCHES = 16
_MOST_BATCHES = 20_000
_BATCH_S = 1.0
_KINDS_REMEMBERED = 1_000


def slots(nodes: Iterable[NodeStatus], spec: JobSpec) -> int:
    """About how many such tasks the cluster can run at once."""

    def of(node: NodeStatus) -> int:
        pairs = [
            (round(node.cpus * 1000), spec.millicpus),
            (node.memory_bytes, spec.memory),
            (node.gpus, spec.gpus),
        ]
        return min(offered // needed for offered, needed in pairs if needed)

    usable = (node for node in nodes if node.state in (NodeState.AVAILABLE, NodeState.BUSY))
    return max(sum(map(of, usable)), 1)


def even_batch_size(calls: int, slots: int) -> int:
    """For calls that are all known at once: a few batches a slot even out the slow ones."""
    batches = min(max(_BATCHES_PER_SLOT * slots, _FEWEST_BATCHES), _MOST_BATCHES)
    return max(calls // batches, 1)


def cut(sizes: Sequence[int], most_items: int) -> Iterator[slice]:
    """Runs of at most so many items, and of at most `JOB_BYTES` unless one item is larger."""
    start = total = 0
    for place, size in enumerate(sizes):
        if place > start and (place - start == most_items or total + size > JOB_BYTES):
            yield slice(start, place)
            start, total = place, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


class Backlog(Generic[T]):
    """Calls that come one by one. A batch is what should take a second, by what was seen so far."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[T, Hashable, int]] = deque()
        self._seconds: dict[Hashable, float] = {}
        self._longest = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, call: T, kind: Hashable, size: int) -> None:
        self._waiting.append((call, kind, size))
        self._longest = max(self._longest, len(self._waiting))

    def learn(self, kind: Hashable, seconds: float) -> None:
        """A slow call counts at once, and it takes many quick ones to outweigh it."""
        known = self._seconds.pop(kind, seconds)
        self._seconds[kind] = max(seconds, 0.9 * known + 0.1 * seconds)
        if len(self._seconds) > _KINDS_REMEMBERED:
            del self._seconds[next(iter(self._seconds))]

    def take(self, slots: int) -> list[T]:
        """Never over a slot's share, in case the calls are slower than those before them."""
        batch: list[T] = []
        share, seconds, size = math.ceil(self._longest / slots), 0.0, 0
        while self._waiting and len(batch) < share:
            call, kind, its_size = self._waiting[0]
            seconds, size = seconds + self._seconds.get(kind, _BATCH_S), size + its_size
            if batch and (seconds > _BATCH_S or size > JOB_BYTES):
                break
            batch.append(call)
            self._waiting.popleft()
        if not self._waiting:
            self._longest = 0
        return batch

    def clear(self) -> list[T]:
        calls = [call for call, _, _ in self._waiting]
        self._waiting.clear()
        self._longest = 0
        return calls

"""Decides how many calls go into each batch. One task runs one batch.

A task takes about 50 ms to start, so short calls should share one. But the calls of a batch run one
after another and return together, so long calls should not.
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
"""The most pickled data for one job. It is bounded because each node downloads all of a job's."""

_BATCHES_PER_SLOT = 4
_MIN_BATCHES = 16
_MAX_BATCHES = 20_000
_BATCH_S = 1.0
_MAX_KINDS = 1_000


def slots(nodes: Iterable[NodeStatus], spec: JobSpec) -> int:
    """Estimate how many tasks of `spec` the usable nodes can run at once, but at least 1."""

    def slots_on(node: NodeStatus) -> int:
        pairs = [
            (round(node.cpus * 1000), spec.millicpus),
            (node.memory_bytes, spec.memory),
            (node.gpus, spec.gpus),
        ]
        return min(offered // needed for offered, needed in pairs if needed)

    usable = (node for node in nodes if node.state in (NodeState.AVAILABLE, NodeState.BUSY))
    return max(sum(map(slots_on, usable)), 1)


def even_batch_size(calls: int, slots: int) -> int:
    """Return a batch size that gives each slot a few batches, so that slow ones even out."""
    batches = min(max(_BATCHES_PER_SLOT * slots, _MIN_BATCHES), _MAX_BATCHES)
    return max(calls // batches, 1)


def cut(sizes: Sequence[int], max_items: int) -> Iterator[slice]:
    """Yield slices of at most `max_items` items and `JOB_BYTES` bytes. A larger item goes alone."""
    start = total = 0
    for position, size in enumerate(sizes):
        if position > start and (position - start == max_items or total + size > JOB_BYTES):
            yield slice(start, position)
            start, total = position, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


class Backlog(Generic[T]):
    """Queues an executor's calls, and forms batches that are expected to take about a second."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[T, Hashable, int]] = deque()
        self._estimate_s: dict[Hashable, float] = {}
        self._peak_length = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, call: T, kind: Hashable, size: int) -> None:
        self._waiting.append((call, kind, size))
        self._peak_length = max(self._peak_length, len(self._waiting))

    def learn(self, kind: Hashable, seconds: float) -> None:
        """Record a call's run time. The estimate for its `kind` rises at once, but falls slowly."""
        known = self._estimate_s.pop(kind, seconds)
        self._estimate_s[kind] = max(seconds, 0.9 * known + 0.1 * seconds)
        if len(self._estimate_s) > _MAX_KINDS:
            del self._estimate_s[next(iter(self._estimate_s))]

    def take(self, slots: int) -> list[T]:
        """Remove and return the oldest calls, up to about a second's work or `JOB_BYTES`.

        In case the estimates are low, take at most one slot's share of the longest backlog.
        """
        batch: list[T] = []
        share, seconds, size = math.ceil(self._peak_length / slots), 0.0, 0
        while self._waiting and len(batch) < share:
            call, kind, call_size = self._waiting[0]
            seconds, size = seconds + self._estimate_s.get(kind, _BATCH_S), size + call_size
            if batch and (seconds > _BATCH_S or size > JOB_BYTES):
                break
            batch.append(call)
            self._waiting.popleft()
        if not self._waiting:
            self._peak_length = 0
        return batch

    def clear(self) -> list[T]:
        calls = [call for call, _, _ in self._waiting]
        self._waiting.clear()
        self._peak_length = 0
        return calls

"""Chooses which blobs to evict when a new one needs room. This module is pure.

A blob that a job still needs is never evicted. Of the rest, sent files, old blobs and *unasked*
results (left in a start folder, and not named by the job) are *expendable*. `for_store` takes, in
order: the expendable blobs of users over their fair share; their other blobs, if the writer is
within their own share; anyone's sent files; and the writer's own expendable blobs.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.runtime.fairness import fair_share
from volery_services.store.catalogue import OLD_AFTER_S, StoredBlob

Review = tuple[StoredBlob, float | None]
"""A blob, and the time when a job last needed it, or None if one still does."""
_Queue = list[tuple[int, StoredBlob]]

_SENT, _OLD, _UNASKED, _WANTED = range(4)
"""The tiers in which one user's blobs are evicted, first to last."""
_SLACK = 0.02
"""Eviction frees this fraction of the limit beyond the need, so that not every write searches."""


def for_quota(
    owner: BlobOwner, excess: int, quota: int, reviewed: Iterable[Review], now: float
) -> list[StoredBlob]:
    """Choose the writer's own blobs that free `excess` bytes, or none if they cannot."""
    own, last = _evictable_by_user(reviewed, now)[owner.user], _last_expendable_tier(owner)
    return _take_enough([(blob for tier, blob in reversed(own) if tier <= last)], excess, quota)


def for_store(
    owner: BlobOwner,
    size: int,
    used: Mapping[str, int],
    capacity: int,
    reviewed: Iterable[Review],
    now: float,
    only_expendable: bool = False,
) -> list[StoredBlob]:
    """Choose blobs of any user so that `size` more bytes fit. Choose none if that is impossible."""
    demand = {**used, owner.user: used.get(owner.user, 0) + size}
    share, queues = fair_share(demand.values(), capacity), _evictable_by_user(reviewed, now)
    floor = fair_share(demand.values(), (1 - _SLACK) * capacity)
    over = {user: queue for user, queue in queues.items() if demand.get(user, 0) > share}
    may_evict_wanted = demand[owner.user] <= share and not only_expendable
    expendable = _last_expendable_tier(owner)
    steps = [
        _take_from_largest(over, demand, floor, expendable),
        _take_from_largest(over if may_evict_wanted else {}, demand, floor, _WANTED),
        _take_from_largest(queues, demand, 0, _SENT),
        _take_from_largest({owner.user: queues[owner.user]}, demand, 0, expendable),
    ]
    return _take_enough(steps, sum(demand.values()) - capacity, capacity)


def _last_expendable_tier(owner: BlobOwner) -> int:
    """Return the last tier that is expendable for this write."""
    # Unasked results give way only to a write for which a task would otherwise have to wait.
    return _OLD if owner.kind is BlobKind.SENT or owner.unasked else _UNASKED


def _evictable_by_user(reviewed: Iterable[Review], now: float) -> defaultdict[str, _Queue]:
    """Return each user's evictable blobs with their tiers. The first to evict is last in a list."""
    queues = defaultdict[str, _Queue](list)
    for blob, needed_until in reviewed:
        if blob.owner.kind is BlobKind.SENT:
            tier = _SENT if blob.is_spare(needed_until, now) else None
        elif needed_until is None:
            tier = None
        elif now - needed_until >= OLD_AFTER_S:
            tier = _OLD
        else:
            tier = _UNASKED if blob.owner.unasked else _WANTED
        if tier is not None:
            queues[blob.owner.user].append((tier, blob))
    for queue in queues.values():
        queue.sort(key=lambda each: (each[0], each[1].kept_at))
        queue.reverse()
    return queues


def _take_from_largest(
    queues: dict[str, _Queue], demand: dict[str, int], floor: float, last: int
) -> Iterator[StoredBlob]:
    """Pop blobs of tiers up to `last`, each from the user who is then furthest over `floor`."""
    largest = [(-amount, user) for user, amount in demand.items() if queues.get(user)]
    heapq.heapify(largest)
    while largest and -largest[0][0] > floor:
        _, user = heapq.heappop(largest)
        if (queue := queues[user]) and queue[-1][0] <= last:
            _, blob = queue.pop()
            demand[user] -= blob.own_size
            heapq.heappush(largest, (-demand[user], user))
            yield blob


def _take_enough(steps: list[Iterator[StoredBlob]], excess: int, limit: int) -> list[StoredBlob]:
    """Take blobs from each step in turn until `excess` bytes are free, and slack from that step."""
    chosen: list[StoredBlob] = []
    for step in steps:
        for blob in step:
            if excess <= 0 and blob.own_size - excess > _SLACK * limit:
                break
            chosen.append(blob)
            excess -= blob.own_size
        if excess <= 0:
            return chosen
    return []

"""Chooses which blobs go when a new one needs room. Pure.

Nothing that a job still needs ever goes. Of the rest, what can be sent again, was never asked for
or is old is *expendable*. A user who is within their share loses nothing but sent files to anyone
else. What is not expendable goes only for a user who is within theirs.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.runtime.shares import fair_share
from volery_services.store.catalogue import OLD_AFTER_S, Holding

Reviewed = Iterable[tuple[Holding, float | None]]
"""Blobs, each with the time when it was last needed, or None if it still is."""

_SENT, _OLD, _UNASKED, _WANTED = range(4)
"""The order in which one user's blobs go."""
_SLACK = 0.02
"""This part of the limit is freed beyond the need, or a full store would search at every write."""


def for_quota(
    claim: BlobOwner, excess: int, quota: int, reviewed: Reviewed, now: float
) -> list[Holding]:
    """The writer's own blobs to drop, or none if that would not free `excess` bytes."""
    own = _queues(reviewed, now)[claim.user]
    return _enough([(it for rank, it in own if rank <= _most_expendable_for(claim))], excess, quota)


def for_store(
    claim: BlobOwner,
    size: int,
    used: Mapping[str, int],
    capacity: int,
    reviewed: Reviewed,
    now: float,
    *,
    only_expendable: bool = False,
) -> list[Holding]:
    """The blobs to drop so that `size` more bytes fit, or none if they never would."""
    demand = {**used, claim.user: used.get(claim.user, 0) + size}
    share, queues = fair_share(demand.values(), capacity), _queues(reviewed, now)
    floor = fair_share(demand.values(), (1 - _SLACK) * capacity)
    over = {user: queue for user, queue in queues.items() if demand.get(user, 0) > share}
    may_take = demand[claim.user] <= share and not only_expendable
    expendable = _most_expendable_for(claim)
    steps = [
        _from_the_largest(over, demand, floor, expendable),
        _from_the_largest(over if may_take else {}, demand, floor, _WANTED),
        _from_the_largest(queues, demand, 0, _SENT),
        _from_the_largest({claim.user: queues[claim.user]}, demand, 0, expendable),
    ]
    return _enough(steps, sum(demand.values()) - capacity, capacity)


def _most_expendable_for(claim: BlobOwner) -> int:
    """Unasked results give way only to what a task would otherwise have to wait for."""
    return _OLD if claim.kind is BlobKind.SENT or claim.unasked else _UNASKED


def _queues(reviewed: Reviewed, now: float) -> defaultdict[str, list[tuple[int, Holding]]]:
    queues = defaultdict[str, list[tuple[int, Holding]]](list)
    for holding, needed_until in reviewed:
        if holding.claim.kind is BlobKind.SENT:
            rank = _SENT if holding.is_spare(needed_until, now) else None
        elif needed_until is None:
            rank = None
        elif now - needed_until >= OLD_AFTER_S:
            rank = _OLD
        else:
            rank = _UNASKED if holding.claim.unasked else _WANTED
        if rank is not None:
            queues[holding.claim.user].append((rank, holding))
    for queue in queues.values():
        queue.sort(key=lambda it: (it[0], it[1].kept_at))
    return queues


def _from_the_largest(
    queues: dict[str, list[tuple[int, Holding]]], demand: dict[str, int], floor: float, last: int
) -> Iterator[Holding]:
    """Take blobs up to the rank `last`, each from whoever then has the most above `floor`."""
    largest = [(-amount, user) for user, amount in demand.items() if queues.get(user)]
    heapq.heapify(largest)
    taken = dict.fromkeys(queues, 0)
    while largest and -largest[0][0] > floor:
        _, user = heapq.heappop(largest)
        if taken[user] < len(queues[user]) and (next_up := queues[user][taken[user]])[0] <= last:
            taken[user] += 1
            demand[user] -= next_up[1].own_size
            heapq.heappush(largest, (-demand[user], user))
            yield next_up[1]
    for user, count in taken.items():
        del queues[user][:count]


def _enough(steps: Iterable[Iterable[Holding]], excess: int, limit: int) -> list[Holding]:
    """Take blobs until `excess` bytes are free. The slack never comes from a further step."""
    chosen: list[Holding] = []
    for step in steps:
        for holding in step:
            if excess <= 0 and holding.own_size - excess > _SLACK * limit:
                break
            chosen.append(holding)
            excess -= holding.own_size
        if excess <= 0:
            return chosen
    return []

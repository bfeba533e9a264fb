"""Pure rules that keep one user or node from starving the others of requests or space."""

import math
from collections import Counter
from collections.abc import Iterable

from volery.errors import VoleryError
from volery.messages import subjects

_BURST_S = 2.0
_MAX_SENDERS = 100_000


def sender_of(subject: str) -> str:
    """Return the key that requests are queued under: the user, the node, or an internal subject."""
    return subject if subjects.is_internal(subject) else subject.rpartition(".")[0]


class Throttle:
    """Limits each sender to a steady rate, with a burst of two seconds' worth after a pause."""

    def __init__(self) -> None:
        self._next_at: dict[str, float] = {}

    def admits(self, sender: str, per_s: float, now: float) -> bool:
        next_at = max(self._next_at.get(sender, now), now) + 1 / per_s
        if next_at > now + _BURST_S:
            return False
        if len(self._next_at) >= _MAX_SENDERS:
            self._next_at.clear()
        self._next_at[sender] = next_at
        return True

    def check(self, user: str, per_s: float | None, now: float) -> None:
        """Count one request, or raise `rate_limited`. A rate of None is no limit."""
        if per_s and not self.admits(user, per_s, now):
            raise VoleryError("rate_limited", f"{user} may send {per_s:g} requests a second")


class FairCapacity:
    """A pool of `count` units, of which no sender may hold more than remain free.

    So a newcomer always finds some. `what` names the units in error messages.
    """

    def __init__(self, count: int, what: str) -> None:
        self._free = count
        self._what = what
        self._taken = Counter[str]()

    def take(self, sender: str, weight: int = 1) -> None:
        """Take `weight` units for the sender, or raise if that would be more than its share."""
        own = self._taken[sender]
        if own + weight > self._free - weight:
            if own:
                raise VoleryError("rate_limited", f"you have too many {self._what} already")
            raise VoleryError("unavailable", f"there are too many {self._what}")
        self.hold(sender, weight)

    def hold(self, sender: str, weight: int) -> None:
        """Count units that the sender has already, whatever its share."""
        self._taken[sender] += weight
        self._free -= weight

    def leave(self, sender: str, weight: int = 1) -> None:
        self._free += weight
        if left := self._taken.pop(sender) - weight:
            self._taken[sender] = left


def fair_share(amounts: Iterable[float], capacity: float) -> float:
    """Return the max-min fair cap on each of the `amounts`, so that their sum fits `capacity`.

    What small users leave unused goes to the others. The result is infinite if everything fits.
    """
    ascending = sorted(amounts)
    for done, amount in enumerate(ascending):
        if amount > (equal := capacity / (len(ascending) - done)):
            return equal
        capacity -= amount
    return math.inf

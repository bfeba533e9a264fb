"""How a service keeps one sender from crowding out the others. Pure: time is an argument."""

from collections import Counter

from volery.errors import VoleryError

_BURST_S = 2.0
_SENDERS_KEPT = 100_000


def sender_of(subject: str) -> str:
    """The start of a user's or a node's subject. Among services, each subject is a sender."""
    return subject if subject.startswith("volery.internal.") else subject.rpartition(".")[0]


class Throttle:
    """Lets each sender through at a steady rate, and after a pause in a short burst."""

    def __init__(self) -> None:
        self._paid_until: dict[str, float] = {}

    def admits(self, sender: str, per_s: float, now: float) -> bool:
        paid_until = max(self._paid_until.get(sender, now), now) + 1 / per_s
        if paid_until > now + _BURST_S:
            return False
        if len(self._paid_until) >= _SENDERS_KEPT:
            self._paid_until.clear()
        self._paid_until[sender] = paid_until
        return True

    def check(self, user: str, per_s: float | None, now: float) -> None:
        if per_s and not self.admits(user, per_s, now):
            raise VoleryError("rate_limited", f"{user} may send {per_s:g} requests a second")


class FairCapacity:
    """Room for so many of `what`. Nobody gets more than stays free, so a newcomer finds some."""

    def __init__(self, count: int, what: str) -> None:
        self._free = count
        self._what = what
        self._taken = Counter[str]()

    def take(self, sender: str, seats: int = 1) -> None:
        own = self._taken[sender]
        if own + seats > self._free - seats:
            if own:
                raise VoleryError("rate_limited", f"you have too many {self._what} already")
            raise VoleryError("unavailable", f"there are too many {self._what}")
        self._taken[sender] = own + seats
        self._free -= seats

    def leave(self, sender: str, seats: int = 1) -> None:
        self._free += seats
        if left := self._taken.pop(sender) - seats:
            self._taken[sender] = left

"""The tasks that were sent ahead: which may start, how many in a row, and which have waited enough.

A job has as many seats on the node as it has assignments that are not `ahead` or `storing`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from volery.messages.protocol import Assignment
from volery_services.agent.core.held_rank import Held

PATIENCE_S = 0.3
"""A task that has had no seat by then is given back, for another node or a more urgent job."""

_FIRST_SPRINT, _LONGEST_SPRINT = 8, 64
_RECOVERY = 1 / 16  # For each task that runs alone, so that sprints are tried again now and then.


@dataclass(slots=True)
class _Line:
    seats: int = 0
    size: int = 0
    longest_sprint: float = _FIRST_SPRINT
    waiting: dict[str, tuple[Assignment, float]] = field(default_factory=dict)
    """With the time of its arrival. Those that the scheduler has seated come first."""


class Lines:
    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def __contains__(self, job: str) -> bool:
        return job in self._lines

    @property
    def next_deadline(self) -> float:
        arrivals = (since for line in self._lines.values() for _, since in line.waiting.values())
        return min(arrivals, default=math.inf) + PATIENCE_S

    def follow(
        self, wanted: Mapping[str, Assignment], held: Mapping[str, Held], now: float
    ) -> None:
        """Call when what is wanted has changed."""
        jobs = {assignment.job_token: None for assignment in wanted.values() if assignment.ahead}
        self._lines = {job: self._lines.get(job) or _Line() for job in jobs}
        for job, line in self._lines.items():
            own = sorted((it for it in wanted.items() if it[1].job_token == job), key=_is_ahead)
            own = [
                (key, assignment)
                for key, assignment in own
                if not (assignment.storing and key in held)
            ]
            line.size = len(own)
            line.seats = sum(not (it.ahead or it.storing) for _, it in own)
            line.waiting = {
                key: (assignment, line.waiting[key][1] if key in line.waiting else now)
                for key, assignment in own
                if key not in held
            }

    def has_waiting(self, job: str) -> bool:
        return job in self._lines and bool(self._lines[job].waiting)

    def take_for_free_seats(self, held: Iterable[Held]) -> Iterable[Assignment]:
        """One at a time, since each may take some followers along."""
        if not self._lines:
            return
        taken = Counter(it.assignment.job_token for it in held if it.has_seat)
        for job, line in self._lines.items():
            for _ in range(line.seats - taken[job]):
                if line.waiting:
                    yield line.waiting.pop(next(iter(line.waiting)))[0]

    def take_followers(
        self, job: str, may_follow: Callable[[Assignment], bool]
    ) -> list[Assignment]:
        """Half of a seat's part of the line, so that it is fed again before it runs dry."""
        if not (line := self._lines.get(job)):
            return []
        if line.longest_sprint < 2:
            line.longest_sprint += _RECOVERY
        most = min(int(line.longest_sprint), line.size // (2 * max(line.seats, 1)))
        waiting = (assignment for assignment, _ in line.waiting.values())
        keys = [it.key for it in itertools.islice(filter(may_follow, waiting), max(most - 1, 0))]
        return [line.waiting.pop(key)[0] for key in keys]

    def take_if(self, is_due: Callable[[Assignment, float], bool]) -> list[Assignment]:
        """`is_due` is given each waiting task, and the time at which its patience ends."""
        return [
            line.waiting.pop(key)[0]
            for line in self._lines.values()
            for key, (assignment, since) in list(line.waiting.items())
            if is_due(assignment, since + PATIENCE_S)
        ]

    def note_sprint(self, job: str, handed: int, begun: int) -> None:
        """What a sprint does not reach is given back, so one that falls short shortens the next."""
        if line := self._lines.get(job):
            length = 2 * line.longest_sprint if begun >= handed else max(begun, handed / 2)
            line.longest_sprint = min(length, _LONGEST_SPRINT)


def _is_ahead(item: tuple[str, Assignment]) -> bool:
    return item[1].ahead

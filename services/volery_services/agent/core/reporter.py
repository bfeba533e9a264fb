"""Holds the node's news until the scheduler confirms that it is in the log."""

import itertools
import math

from volery.messages.protocol import Condition, RankReport, StatusReport
from volery.messages.timing import backed_off

_RANKS_PER_REPORT = 500
_RESEND_HEARTBEATS = 0.5


class Reporter:
    def __init__(self) -> None:
        self.due_at = math.inf
        self._number = self._heard = 0
        self._pause_heartbeats = _RESEND_HEARTBEATS
        self._needs_all = False
        # Each piece of news is kept with the number of the first report that carried it.
        self._ranks: dict[str, tuple[RankReport, float]] = {}
        self._condition: tuple[Condition, float] | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._ranks or self._condition)

    def report_by(self, deadline: float) -> None:
        self.due_at = min(self.due_at, deadline)

    def tell_rank(self, news: RankReport, deadline: float) -> None:
        self._ranks[news.key] = (news, math.inf)
        self.report_by(deadline)

    def tell_condition(self, condition: Condition, deadline: float) -> None:
        self._condition = (condition, math.inf)
        self.report_by(deadline)

    def ask_for_all(self, deadline: float) -> None:
        self._needs_all = True
        self.report_by(deadline)

    def drop(self, key: str) -> None:
        self._ranks.pop(key, None)

    def on_heard(self, number: int) -> None:
        if number > self._heard:
            self._heard, self._pause_heartbeats = number, _RESEND_HEARTBEATS
        self._ranks = {key: told for key, told in self._ranks.items() if told[1] > number}
        if self._condition and self._condition[1] <= number:
            self._condition = None

    def compose(self, epoch: int, version: int, now: float, heartbeat_s: float) -> StatusReport:
        self._number += 1
        carried = list(itertools.islice(self._ranks.items(), _RANKS_PER_REPORT))
        for key, (news, first) in carried:
            self._ranks[key] = (news, min(first, self._number))
        if self._condition:
            self._condition = (self._condition[0], min(self._condition[1], self._number))
        needs_all, self._needs_all = self._needs_all, False
        self.due_at = math.inf
        if self.has_news:
            self.due_at = now + self._pause_heartbeats * heartbeat_s
            self._pause_heartbeats = backed_off(self._pause_heartbeats)
        return StatusReport(
            epoch=epoch,
            number=self._number,
            version=version,
            ranks=[news for _, (news, _) in carried],
            condition=self._condition[0] if self._condition else None,
            needs_all=needs_all,
        )

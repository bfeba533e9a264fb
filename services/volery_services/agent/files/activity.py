"""Tells a job's status what the node is doing for a rank, once that has taken a while.

Each change becomes a fact in the scheduler's log, so quick work is never shown, and long work is
updated ever more rarely.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from volery.runtime import clock
from volery.units import Size

_QUIET_S = 2.0
_LONGEST_PAUSE_S = 60.0
_PAUSE_PER_S = 0.2


@dataclass(eq=False)
class Step:
    """One piece of work for a rank, such as "fetching its files"."""

    label: str
    began_at: float
    is_quiet: bool
    """Whether it is shown only while a transfer is under way."""
    detail: str = ""

    def on_progress(self, _activity: str, done: int, total: int) -> None:
        self.detail = f"{Size(done)} of {Size(total)}" if done < total else ""

    def __str__(self) -> str:
        if self.detail:
            return f"{self.label}: {self.detail}"
        return "" if self.is_quiet else self.label


class Activity:
    """Passes the text for one rank to `show`: its oldest step, and then any standing warning."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.obstacle: Callable[[], str] = str
        """Returns what keeps all the node's transfers from moving, if anything does."""
        self._show = show
        self._steps: list[Step] = []
        self._warning = self._shown = ""
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def step(self, label: str, *, is_quiet: bool = False) -> Iterator[Step]:
        self._steps.append(step := Step(label, clock.now(), is_quiet))
        if not self._timer:
            self._update_in(_QUIET_S)
        try:
            yield step
        finally:
            self._steps.remove(step)
            self._update()

    def on_progress(self, activity: str, done: int, total: int) -> None:
        """Pass a transfer's progress to the latest step."""
        if self._steps:
            self._steps[-1].on_progress(activity, done, total)

    def warn(self, warning: str) -> None:
        """Show the text until it is replaced, or cleared with ""."""
        self._warning = warning
        self._update()

    def repeat(self) -> None:
        """Show the text again, after something else has used the rank's line in the status."""
        if self._shown:
            self._show(self._shown)

    def _update(self) -> None:
        age_s = clock.now() - self._steps[0].began_at if self._steps else 0
        doing = str(self._steps[0]) if age_s >= _QUIET_S else ""
        parts = doing, doing and self.obstacle(), self._warning
        if (text := "; ".join(filter(None, parts))) != self._shown:
            self._shown = text
            self._show(text)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if age_s >= _QUIET_S:
            self._update_in(min(max(_PAUSE_PER_S * age_s, _QUIET_S), _LONGEST_PAUSE_S))
        elif self._steps:
            self._update_in(_QUIET_S - age_s)

    def _update_in(self, delay_s: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._update)

"""Keeps a day's history of resource use and queue length in bounded memory. This module is pure."""

from dataclasses import dataclass, field

from volery.messages.overview import DAY_S, Figures, History

POINTS = 450
SPANS_S = (900, 3600, DAY_S)

_MAX_RESOURCES = 24

_Series = tuple[str, str]


@dataclass(slots=True)
class _Point:
    samples: int = 0
    sums: dict[_Series, float] = field(default_factory=dict)

    def add(self, figures: Figures) -> None:
        self.samples += 1
        for series, value in _sample(figures).items():
            self.sums[series] = self.sums.get(series, 0) + value

    def mean(self, series: _Series) -> float | None:
        return round(self.sums.get(series, 0) / self.samples, 2) if self.samples else None


class HistoryRecorder:
    """Keeps `POINTS` points for each span in `SPANS_S`. A point is the mean of its samples."""

    def __init__(self) -> None:
        self._tiers: dict[int, dict[int, _Point]] = {span_s: {} for span_s in SPANS_S}
        self._resources: list[str] = []
        self._at = 0.0
        self._answers: dict[int, History] = {}

    def add(self, figures: Figures | None, at: float) -> None:
        """Record a sample at wall time `at`. None leaves a gap."""
        self._at, self._answers = at, {}
        for span_s, points in self._tiers.items():
            step = int(at * POINTS // span_s)
            if step not in points:
                kept = range(step - POINTS + 1, step)  # The clock may also have been set back.
                points = self._tiers[span_s] = {s: p for s, p in points.items() if s in kept}
            point = points.setdefault(step, _Point())
            if figures:
                point.add(figures)
        if figures:  # A resource keeps its history even after all its nodes have gone.
            names = dict.fromkeys([*figures.resources, *self._resources])
            self._resources = list(names)[:_MAX_RESOURCES]

    def over(self, span_s: float) -> History:
        """Return the history of the shortest kept span that covers `span_s`, or none for 0."""
        if not span_s:
            return History(step_s=0, at=[], tasks_queued=[], tasks_running=[], used={}, total={})
        span_s = next(kept for kept in SPANS_S if kept >= span_s)
        if span_s not in self._answers:
            self._answers[span_s] = self._columns(span_s)
        return self._answers[span_s]

    def _columns(self, span_s: int) -> History:
        points, last = self._tiers[span_s], int(self._at * POINTS // span_s)
        steps = range(min(points, default=last + 1), last + 1)
        row = [points.get(step) or _Point() for step in steps]

        def column(group: str, name: str) -> list[float | None]:
            return [point.mean((group, name)) for point in row]

        totals = {name: column("total", name) for name in self._resources}
        offered = {name: total for name, total in totals.items() if any(total)}
        return History(
            step_s=span_s / POINTS,
            at=[step * span_s / POINTS for step in steps],
            tasks_queued=column("tasks", "queued"),
            tasks_running=column("tasks", "running"),
            used={name: column("used", name) for name in offered},
            total=offered,
        )


def _sample(figures: Figures) -> dict[_Series, float]:
    return {
        ("tasks", "queued"): figures.tasks_queued,
        ("tasks", "running"): figures.tasks_running,
        **{("used", name): use.used for name, use in figures.resources.items()},
        **{("total", name): use.total for name, use in figures.resources.items()},
    }

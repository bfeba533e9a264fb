"""Raises an alert once its problem has lasted, and clears it once that stays away. It is pure."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from volery.messages.events import AlertEvent
from volery.messages.overview import Alert, AlertKind, Alerts
from volery.messages.statistics import EXAMPLES
from volery_services.dashboard.monitor import checks
from volery_services.dashboard.monitor.checks import Key
from volery_services.dashboard.monitor.observation import Observation


class Delays(NamedTuple):
    """How long a problem must be present to raise its alert, and absent to clear it."""

    raise_s: float
    clear_s: float


DELAYS = {
    AlertKind.NO_LEADER: Delays(5, 5),
    AlertKind.NODE_FAILED: Delays(0, 10),  # The detector has already waited.
    AlertKind.NODE_QUARANTINED: Delays(0, 10),
    AlertKind.PARTITION: Delays(10, 10),
    AlertKind.STORE_FILLING: Delays(0, 10),
    AlertKind.CAPACITY: Delays(60, 30),
    AlertKind.JOB_FITS_NO_NODE: Delays(10, 5),
}

_CLEARED_KEPT = 50
_FLAPPING_S = 900
_MAX_DOUBLINGS = 3


class _Change(Enum):
    WORSE = auto()
    BETTER = auto()
    OVER = auto()


@dataclass
class _ActiveAlert:
    latest: Alert
    announced: Alert
    """The version that was last announced. Only a worse one is announced again."""
    widest: Alert
    """The version with the highest count, which the history shows once the alert is cleared."""

    def update(self, found: Alert) -> None:
        self.latest = found.model_copy(update={"since": self.latest.since})
        self.widest = max(self.latest, self.widest, key=lambda alert: alert.count)


class AlertTracker:
    def __init__(self) -> None:
        self._active: dict[Key, _ActiveAlert] = {}
        self._cleared: deque[Alert] = deque(maxlen=_CLEARED_KEPT)
        self._pending: dict[tuple[Key, _Change], float] = {}
        """For each change that awaits its delay, the time since which it has been observed."""

    @property
    def alerts(self) -> Alerts:
        def sort_key(alert: Alert) -> tuple[object, ...]:
            return alert.severity != "critical", list(AlertKind).index(alert.kind), alert.about

        latest = (active.latest for active in self._active.values())
        return Alerts(active=sorted(latest, key=sort_key), cleared=list(self._cleared))

    def adopt(self, alerts: Alerts) -> None:
        """Replace all state with the alerts that the leading instance has published."""
        self._active = {(a.kind, a.about): _ActiveAlert(a, a, a) for a in alerts.active}
        self._cleared = deque(alerts.cleared, maxlen=_CLEARED_KEPT)
        self._pending.clear()

    def step(self, observation: Observation, now: float, at: float) -> list[AlertEvent]:
        """Update the alerts and return the events. `now` is monotonic, and `at` is wall time."""
        seen = checks.find(observation, {key: s.latest for key, s in self._active.items()})
        for key in seen.found.keys() & self._active.keys():
            self._active[key].update(seen.found[key])
        self._pending = {
            (key, change): self._pending.get((key, change), now)
            for key in sorted(seen.found.keys() | self._active.keys())
            if not seen.is_unknown(key) and (change := self._change_in(key, seen.found.get(key)))
        }
        events = []
        for (key, change), since in list(self._pending.items()):
            if now - since < self._delay_s(key, change, at):
                continue
            del self._pending[key, change]
            if change is _Change.WORSE:
                events.append(self._raise(key, seen.found[key], at - (now - since), at))
            elif change is _Change.OVER:
                events.append(self._clear(key, at))
            else:
                self._active[key].announced = seen.found[key]
        return events

    def _change_in(self, key: Key, found: Alert | None) -> _Change | None:
        if found is None:
            return _Change.OVER
        if not (active := self._active.get(key)) or _is_worse(found, than=active.announced):
            return _Change.WORSE
        return _Change.BETTER if _is_worse(active.announced, than=found) else None

    def _delay_s(self, key: Key, change: _Change, at: float) -> float:
        """Return how long a change must last. A flapping problem takes longer to clear."""
        if change is _Change.WORSE:
            return DELAYS[key[0]].raise_s
        ends = (past.cleared_at or 0 for past in self._cleared if (past.kind, past.about) == key)
        flaps = sum(at - end < _FLAPPING_S for end in ends)
        return DELAYS[key[0]].clear_s * (1 << min(flaps, _MAX_DOUBLINGS))

    def _raise(self, key: Key, found: Alert, since: float, at: float) -> AlertEvent:
        first = found.model_copy(update={"since": since})
        active = self._active.setdefault(key, _ActiveAlert(first, first, first))
        active.announced = active.latest
        return AlertEvent(at=at, state="raised", alert=active.latest)

    def _clear(self, key: Key, at: float) -> AlertEvent:
        past = self._active.pop(key).widest.model_copy(update={"cleared_at": at})
        self._cleared.appendleft(past)
        return AlertEvent(at=at, state="cleared", alert=past)


def _is_worse(alert: Alert, than: Alert) -> bool:
    """Return whether `alert` has a higher count or severity than `than`, or a new name."""
    # Names count only if `than` listed all of them, since others move up in a truncated list.
    names, known = ({*each.nodes, *each.hosts, *each.jobs} for each in (alert, than))
    has_new_name = than.count <= EXAMPLES and not names <= known
    is_more_severe = (alert.severity, than.severity) == ("critical", "warning")
    return alert.count > than.count or has_new_name or is_more_severe

"""Raises an alert once its trouble has lasted, and clears it once that has stayed away. Pure."""

from collections import deque
from typing import NamedTuple

from volery.events import AlertEvent
from volery.overview import Alert, AlertKind, Alerts
from volery_services.dashboard.monitor import troubles
from volery_services.dashboard.monitor.reading import Reading
from volery_services.dashboard.monitor.troubles import Key


class Delays(NamedTuple):
    raise_s: float
    clear_s: float


DELAYS = {
    AlertKind.NO_LEADER: Delays(5, 5),
    AlertKind.NODE_FAILED: Delays(0, 10),  # The detector has done the waiting.
    AlertKind.NODE_QUARANTINED: Delays(0, 10),
    AlertKind.PARTITION: Delays(10, 10),
    AlertKind.STORE_FILLING: Delays(0, 10),
    AlertKind.CAPACITY: Delays(60, 30),
    AlertKind.JOB_FITS_NO_NODE: Delays(10, 5),
}

_CLEARED_KEPT = 50
_RELAPSE_S = 900
_MOST_DOUBLINGS = 3


class Alarms:
    def __init__(self) -> None:
        self._active: dict[Key, Alert] = {}
        self._cleared: deque[Alert] = deque(maxlen=_CLEARED_KEPT)
        self._differs_since: dict[Key, float] = {}
        """Since when each reading has said other than `_active` does."""
        self._widest: dict[Key, tuple[int, float]] = {}
        """The most nodes that an alert has lately been about, and when."""
        self._worst: dict[Key, Alert] = {}
        """As it will be remembered: nodes come back one by one, and the last is not the story."""

    @property
    def alerts(self) -> Alerts:
        def gravity(alert: Alert) -> tuple[object, ...]:
            return alert.severity != "critical", list(AlertKind).index(alert.kind), alert.about

        return Alerts(
            active=sorted(self._active.values(), key=gravity), cleared=list(self._cleared)
        )

    def adopt(self, alerts: Alerts) -> None:
        """Carry on from what another instance has announced."""
        self._active = {(alert.kind, alert.about): alert for alert in alerts.active}
        self._cleared = deque(alerts.cleared, maxlen=_CLEARED_KEPT)
        self._differs_since.clear()
        self._widest.clear()
        self._worst.clear()

    def step(self, reading: Reading, now: float, at: float) -> list[AlertEvent]:
        """`now` is on a steady clock, and `at` the time of day."""
        seen = troubles.find(reading, self._active, at)
        self._differs_since = {
            key: self._differs_since.get(key, now)
            for key in sorted(seen.found.keys() ^ self._active.keys())
            if not seen.is_unknown(key)
        }
        events = []
        for key in sorted(seen.found.keys() & self._active.keys()):
            before = self._active[key]
            alert = self._active[key] = seen.found[key].model_copy(update={"since": before.since})
            self._worst[key] = max(alert, self._worst.get(key, before), key=lambda its: its.count)
            if alert.nodes and self._has_spread(key, before.count, now, at):
                events.append(AlertEvent(at=at, state="raised", alert=alert))
        for key, since in list(self._differs_since.items()):
            lasted_s = now - since
            if key in seen.found and lasted_s >= DELAYS[key[0]].raise_s:
                events.append(self._raise(key, seen.found[key], at, lasted_s))
            elif key not in seen.found and lasted_s >= self._clear_after_s(key, at):
                events.append(self._clear(key, at))
        return events

    def _has_spread(self, key: Key, count_before: int, now: float, at: float) -> bool:
        """A node that comes and goes beside one that stays away is news only once."""
        count = self._active[key].count
        most, seen_at = self._widest.setdefault(key, (count_before, now))
        if count >= most or now - seen_at >= self._clear_after_s(key, at):
            self._widest[key] = (count, now)
        return count > most

    def _clear_after_s(self, key: Key, at: float) -> float:
        """Longer for a trouble that keeps coming back, so that its alert comes to stand."""
        ends = (past.cleared_at or 0 for past in self._cleared if (past.kind, past.about) == key)
        relapses = sum(at - end < _RELAPSE_S for end in ends)
        return DELAYS[key[0]].clear_s * (1 << min(relapses, _MOST_DOUBLINGS))

    def _raise(self, key: Key, alert: Alert, at: float, lasted_s: float) -> AlertEvent:
        del self._differs_since[key]
        self._active[key] = alert.model_copy(update={"since": at - lasted_s})
        return AlertEvent(at=at, state="raised", alert=self._active[key])

    def _clear(self, key: Key, at: float) -> AlertEvent:
        del self._differs_since[key]
        self._widest.pop(key, None)
        worst = self._worst.pop(key, self._active.pop(key))
        self._cleared.appendleft(worst.model_copy(update={"cleared_at": at}))
        return AlertEvent(at=at, state="cleared", alert=self._cleared[0])

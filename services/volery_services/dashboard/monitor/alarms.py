"""Raises an alert once its trouble has lasted, and clears it once that has stayed away. Pure."""

from collections import deque
from collections.abc import Mapping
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


class Alarms:
    def __init__(self, delays: Mapping[AlertKind, Delays] = DELAYS) -> None:
        self._delays = delays
        self._active: dict[Key, Alert] = {}
        self._cleared: deque[Alert] = deque(maxlen=_CLEARED_KEPT)
        self._differs_since: dict[Key, float] = {}
        """Since when each reading has said other than `_active` does."""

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
            if alert.nodes and alert.count > before.count:
                events.append(AlertEvent(at=at, state="raised", alert=alert))
        for key, since in list(self._differs_since.items()):
            delays, lasted_s = self._delays[key[0]], now - since
            if key in seen.found and lasted_s >= delays.raise_s:
                events.append(self._raise(key, seen.found[key], at, lasted_s))
            elif key not in seen.found and lasted_s >= delays.clear_s:
                events.append(self._clear(key, at))
        return events

    def _raise(self, key: Key, alert: Alert, at: float, lasted_s: float) -> AlertEvent:
        del self._differs_since[key]
        self._active[key] = alert.model_copy(update={"since": at - lasted_s})
        return AlertEvent(at=at, state="raised", alert=self._active[key])

    def _clear(self, key: Key, at: float) -> AlertEvent:
        del self._differs_since[key]
        self._cleared.appendleft(self._active.pop(key).model_copy(update={"cleared_at": at}))
        return AlertEvent(at=at, state="cleared", alert=self._cleared[0])

"""Raises an alert once its trouble has lasted, and clears it once that has stayed away. Pure."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from volery.messages.events import AlertEvent
from volery.messages.overview import Alert, AlertKind, Alerts
from volery.messages.statistics import EXAMPLES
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


class _Change(Enum):
    WORSE = auto()
    BETTER = auto()
    OVER = auto()


@dataclass
class _Standing:
    latest: Alert
    told: Alert
    """What it must be worse than to be raised again."""
    widest: Alert
    """As it will be remembered: nodes come back one by one, and the last is not the story."""

    def follow(self, found: Alert) -> None:
        self.latest = found.model_copy(update={"since": self.latest.since})
        self.widest = max(self.latest, self.widest, key=lambda alert: alert.count)


class Alarms:
    def __init__(self) -> None:
        self._standing: dict[Key, _Standing] = {}
        self._cleared: deque[Alert] = deque(maxlen=_CLEARED_KEPT)
        self._pending: dict[tuple[Key, _Change], float] = {}
        """Since when every reading has shown each change."""

    @property
    def alerts(self) -> Alerts:
        def gravity(alert: Alert) -> tuple[object, ...]:
            return alert.severity != "critical", list(AlertKind).index(alert.kind), alert.about

        active = (standing.latest for standing in self._standing.values())
        return Alerts(active=sorted(active, key=gravity), cleared=list(self._cleared))

    def adopt(self, alerts: Alerts) -> None:
        """Carry on from what another instance has announced."""
        self._standing = {(a.kind, a.about): _Standing(a, a, a) for a in alerts.active}
        self._cleared = deque(alerts.cleared, maxlen=_CLEARED_KEPT)
        self._pending.clear()

    def step(self, reading: Reading, now: float, at: float) -> list[AlertEvent]:
        """`now` is on a steady clock, and `at` the time of day."""
        seen = troubles.find(reading, {key: s.latest for key, s in self._standing.items()}, at)
        for key in seen.found.keys() & self._standing.keys():
            self._standing[key].follow(seen.found[key])
        self._pending = {
            (key, change): self._pending.get((key, change), now)
            for key in sorted(seen.found.keys() | self._standing.keys())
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
                self._standing[key].told = seen.found[key]
        return events

    def _change_in(self, key: Key, found: Alert | None) -> _Change | None:
        if found is None:
            return _Change.OVER
        if not (standing := self._standing.get(key)) or _is_worse(found, than=standing.told):
            return _Change.WORSE
        return _Change.BETTER if _is_worse(standing.told, than=found) else None

    def _delay_s(self, key: Key, change: _Change, at: float) -> float:
        """A trouble that keeps coming back takes longer to end, so that its alert stands."""
        if change is _Change.WORSE:
            return DELAYS[key[0]].raise_s
        ends = (past.cleared_at or 0 for past in self._cleared if (past.kind, past.about) == key)
        relapses = sum(at - end < _RELAPSE_S for end in ends)
        return DELAYS[key[0]].clear_s * (1 << min(relapses, _MOST_DOUBLINGS))

    def _raise(self, key: Key, found: Alert, since: float, at: float) -> AlertEvent:
        first = found.model_copy(update={"since": since})
        standing = self._standing.setdefault(key, _Standing(first, first, first))
        standing.told = standing.latest
        return AlertEvent(at=at, state="raised", alert=standing.latest)

    def _clear(self, key: Key, at: float) -> AlertEvent:
        past = self._standing.pop(key).widest.model_copy(update={"cleared_at": at})
        self._cleared.appendleft(past)
        return AlertEvent(at=at, state="cleared", alert=past)


def _is_worse(alert: Alert, than: Alert) -> bool:
    """Names count only if all were given: in a list that was cut short, others move up."""
    names, known = ({*each.nodes, *each.hosts, *each.jobs} for each in (alert, than))
    has_new_name = than.count <= EXAMPLES and not names <= known
    is_graver = (alert.severity, than.severity) == ("critical", "warning")
    return alert.count > than.count or has_new_name or is_graver

"""The monitor's shell. Every instance takes readings; only the leader alerts and answers."""

import asyncio
import math
import time

import structlog

from volery.messages import subjects, verbs
from volery.messages.overview import Alerts, AskOverview, ListAlerts, Overview
from volery.runtime import clock, vitals
from volery.runtime.leadership import Leadership
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import listening, serving
from volery.transport.bus import Bus
from volery_services.dashboard.monitor import metrics
from volery_services.dashboard.monitor.alarms import Alarms
from volery_services.dashboard.monitor.history import Chronicle
from volery_services.dashboard.monitor.sources import EVERY_S, Sources

log = structlog.get_logger()

_ANNOUNCED = subjects.internal("alerts")
_ALERTS_FRESH_S = 5.0


class Monitor:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._sources = Sources(bus)
        self._alarms = Alarms()
        self._alerts_at = -math.inf
        self._followed_at = clock.now()
        self._chronicle = Chronicle()
        self._leadership: Leadership | None = None

    async def run(self) -> None:
        """Until cancelled."""
        bus = self._bus
        async with (
            listening(bus, _ANNOUNCED, Alerts, self._on_announced),
            RequestGate.following(bus) as gate,
            serving(bus, gate, verbs.OVERVIEW, self._overview),
            serving(bus, gate, verbs.ALERTS, self._alerts),
            asyncio.TaskGroup() as group,
        ):
            group.create_task(self._sources.run())
            group.create_task(self._campaign())
            while True:
                vitals.beat("monitor")
                await self._turn()
                await asyncio.sleep(EVERY_S)

    def metrics(self) -> bytes:
        are_fresh = clock.now() - self._alerts_at < _ALERTS_FRESH_S
        return metrics.render(self._sources.read(), self._alarms.alerts if are_fresh else None)

    async def _campaign(self) -> None:
        """Not vital: when JetStream is away, the page is what people come to look at."""
        async with Leadership.campaign(self._bus, "dashboard", is_vital=False) as self._leadership:
            await asyncio.Future()

    @property
    def _is_elected(self) -> bool:
        return bool(self._leadership and self._leadership.holds)

    @property
    def _leads(self) -> bool:
        """Without JetStream nobody is elected, and two that speak are better than none."""
        is_alone = clock.now() - self._followed_at > _ALERTS_FRESH_S
        return self._bus.is_connected and (self._is_elected or is_alone)

    async def _turn(self) -> None:
        reading, at = self._sources.read(), time.time()
        self._chronicle.add(reading.figures, at)
        if not self._leads:
            return
        events = self._alarms.step(reading, now := clock.now(), at)
        self._alerts_at = now
        # Standbys hear first, so that a successor never repeats an event.
        if self._is_elected:
            await self._bus.publish(_ANNOUNCED, self._alarms.alerts)
        for event in events:
            tell = log.warning if event.state == "raised" else log.info
            tell(f"alert {event.state}", kind=str(event.alert.kind), summary=event.alert.summary)
            await self._bus.publish(event.subject, event)

    async def _on_announced(self, _subject: str, alerts: Alerts) -> None:
        if not self._is_elected:
            self._alarms.adopt(alerts)
            self._alerts_at = self._followed_at = clock.now()

    async def _alerts(self, _subject: str, _request: ListAlerts) -> Alerts | None:
        return self._alarms.alerts if self._leads else None

    async def _overview(self, _subject: str, request: AskOverview) -> Overview | None:
        if not self._leads:
            return None
        reading = self._sources.read()
        return Overview(
            at=time.time(),
            figures=reading.figures,
            leaders=dict(reading.leaders),
            stores=dict(reading.stores),
            alerts=self._alarms.alerts.active,
            history=self._chronicle.over(request.span_s),
        )

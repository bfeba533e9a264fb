"""Runs the monitor on the bus. Every instance observes, but only the leader alerts and answers."""

import asyncio
import math
import time

import structlog

from volery.messages import subjects, verbs
from volery.messages.overview import Alerts, AskOverview, ListAlerts, Overview
from volery.runtime import clock, service_health
from volery.runtime.leadership import Leadership
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import listening, serving
from volery.transport.bus import Bus
from volery_services.dashboard.monitor import metrics
from volery_services.dashboard.monitor.alerting import AlertTracker
from volery_services.dashboard.monitor.history import HistoryRecorder
from volery_services.dashboard.monitor.sources import EVERY_S, Sources

log = structlog.get_logger()

_ANNOUNCED = subjects.internal("alerts")
_ALERTS_FRESH_S = 5.0


class Monitor:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._sources = Sources(bus)
        self._tracker = AlertTracker()
        self._alerts_at = -math.inf
        self._followed_at = clock.now()
        self._history = HistoryRecorder()
        self._leadership: Leadership | None = None

    async def run(self) -> None:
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
                service_health.mark_alive("monitor")
                await self._step()
                await asyncio.sleep(EVERY_S)

    def metrics(self) -> bytes:
        are_fresh = clock.now() - self._alerts_at < _ALERTS_FRESH_S
        return metrics.render(self._sources.read(), self._tracker.alerts if are_fresh else None)

    async def _campaign(self) -> None:
        """Take part in the election. Readiness ignores it, so the page works without JetStream."""
        async with Leadership.campaign(self._bus, "dashboard", is_vital=False) as self._leadership:
            await asyncio.Future()

    @property
    def _is_elected(self) -> bool:
        return bool(self._leadership and self._leadership.holds)

    @property
    def _leads(self) -> bool:
        """Return whether this instance is elected, or has not heard from a leader lately."""
        # Without JetStream nobody is elected, and two active monitors are better than none.
        is_alone = clock.now() - self._followed_at > _ALERTS_FRESH_S
        return self._bus.is_connected and (self._is_elected or is_alone)

    async def _step(self) -> None:
        observation, at = self._sources.read(), time.time()
        self._history.add(observation.figures, at)
        if not self._leads:
            return
        events = self._tracker.step(observation, now := clock.now(), at)
        self._alerts_at = now
        # Standbys are told first, so that a successor never repeats an event.
        if self._is_elected:
            await self._bus.publish(_ANNOUNCED, self._tracker.alerts)
        for event in events:
            write = log.warning if event.state == "raised" else log.info
            write(f"alert {event.state}", kind=str(event.alert.kind), summary=event.alert.summary)
            await self._bus.publish(event.subject, event)

    async def _on_announced(self, _subject: str, alerts: Alerts) -> None:
        if not self._is_elected:
            self._tracker.adopt(alerts)
            self._alerts_at = self._followed_at = clock.now()

    async def _alerts(self, _subject: str, _request: ListAlerts) -> Alerts | None:
        return self._tracker.alerts if self._leads else None

    async def _overview(self, _subject: str, request: AskOverview) -> Overview | None:
        if not self._leads:
            return None
        observation = self._sources.read()
        return Overview(
            at=time.time(),
            figures=observation.figures,
            leaders=dict(observation.leaders),
            stores=dict(observation.stores),
            alerts=self._tracker.alerts.active,
            history=self._history.over(request.span_s),
        )

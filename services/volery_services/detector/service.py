"""Runs the detector on the bus. It answers and reports only while it is sure that it leads."""

import asyncio

from volery.messages import subjects
from volery.messages.detection import Verdicts, WatchedNodes
from volery.messages.protocol import Heartbeat
from volery.runtime import clock, service_health
from volery.runtime.leadership import Leadership
from volery.runtime.requests import listening
from volery.transport.bus import Bus
from volery_services.detector.core import TICK_S, Detector


async def run(bus: Bus) -> None:
    async with Leadership.campaign(bus, "detector") as leadership:
        await _Shell(bus, leadership).run()


class _Shell:
    def __init__(self, bus: Bus, leadership: Leadership) -> None:
        self._bus = bus
        self._leadership = leadership
        self._detector = Detector(clock.now())
        self._term_and_connection = (0, 0)

    async def run(self) -> None:
        bus, watched = self._bus, subjects.internal(WatchedNodes.kind)
        async with listening(bus, watched, WatchedNodes, self._on_watched_nodes):
            while True:
                await self._leadership.until(holds=True)
                heartbeats = subjects.from_any_node(Heartbeat.kind)
                async with listening(bus, heartbeats, Heartbeat, self._on_heartbeat):
                    await self._publish_verdicts()

    async def _publish_verdicts(self) -> None:
        while self._leadership.holds:
            service_health.mark_alive("judging")
            if self._may_act(now := clock.now()) and (verdicts := self._detector.tick(now)):
                await self._bus.publish(subjects.internal(Verdicts.kind), verdicts)
            await asyncio.sleep(TICK_S)

    async def _on_watched_nodes(self, _subject: str, watched: WatchedNodes) -> None:
        self._detector.on_watched_nodes(watched, clock.now())

    async def _on_heartbeat(self, subject: str, heartbeat: Heartbeat) -> None:
        if self._may_act(now := clock.now()):
            node = subjects.node_of(subject)
            answer = self._detector.on_heartbeat(node, heartbeat, now)
            await self._bus.publish(subjects.to_agent(node, answer.kind), answer)

    def _may_act(self, now: float) -> bool:
        """Return whether it leads and is connected. A new term or connection resets silences."""
        if not (self._leadership.leads(now) and self._bus.is_connected):
            return False
        if (current := (self._leadership.term, self._bus.connections)) != self._term_and_connection:
            self._term_and_connection = current
            self._detector.doubt_self(now)
        return True

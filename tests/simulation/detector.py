"""Stands in for the detector's shell, around the real `Detector`."""

import math

from tests.simulation.leadership import Contender
from volery_services.detector.core import TICK_S, Detector


class DetectorProcess(Contender):
    FAULT_POINTS = ("before a verdict", "before a pulse")

    def __init__(self, cluster, name):
        super().__init__(cluster, name, cluster.detector_register)
        self._core = Detector(self.clock.now())
        self._standing = (0, 0)
        self.network.subscribe(self, "roster", self._on_roster)
        self.start(self.campaign())
        self.start(self._serve())

    def _serve(self):
        while True:
            while not self.candidate.holds:
                yield self.won.within(math.inf)
            self.world.count(self.name, "detector terms")
            self.network.subscribe(self, "heartbeat", self._on_heartbeat)
            yield from self._judge()
            self.network.unsubscribe(self, "heartbeat")

    def _judge(self):
        while self.candidate.holds:
            if self._may_act(now := self.clock.now()) and (verdicts := self._core.tick(now)):
                yield from self._publish("before a verdict", "scheduler", verdicts)
            yield TICK_S

    def _on_roster(self, _sender, roster):
        self._core.on_roster(roster, self.clock.now())

    def _on_heartbeat(self, node, heartbeat):
        if self._may_act(now := self.clock.now()):
            answer = self._core.on_heartbeat(node, heartbeat, now)
            self.advance(self._publish("before a pulse", node, answer))

    def _publish(self, point, subject, message):
        yield from self.fault_point(point)
        self.network.publish(self, subject, message)

    def _may_act(self, now):
        if not self.candidate.leads(now):
            return False
        standing = (self.candidate.term, self.network.reconnects[self.name])
        if standing != self._standing:
            self._standing = standing
            self._core.doubt_self(now)
        return True

"""Drives the real `Detector` in simulated time, in place of its shell."""

import math

from tests.simulation.leadership import Contender
from volery_services.detector.core import TICK_S, Detector


class DetectorProcess(Contender):
    FAULT_POINTS = ("before a verdict", "before an ack")

    def __init__(self, cluster, name):
        super().__init__(cluster, name, cluster.detector_register)
        self._core = Detector(self.clock.now())
        self._epoch = (0, 0)
        self.network.subscribe(self, "watched nodes", self._on_watched_nodes)
        self.start(self.campaign())
        self.start(self._serve())

    def _serve(self):
        while True:
            while not self.candidate.holds:
                yield self.won.within(math.inf)
            self.world.count(self.name, "detector terms")
            self.network.subscribe(self, "heartbeat", self._on_heartbeat)
            yield from self._send_verdicts()
            self.network.unsubscribe(self, "heartbeat")

    def _send_verdicts(self):
        while self.candidate.holds:
            if self._may_act(now := self.clock.now()) and (verdicts := self._core.tick(now)):
                yield from self._publish("before a verdict", "scheduler", verdicts)
            yield TICK_S

    def _on_watched_nodes(self, _sender, watched):
        self._core.on_watched_nodes(watched, self.clock.now())

    def _on_heartbeat(self, node, heartbeat):
        if self._may_act(now := self.clock.now()):
            answer = self._core.on_heartbeat(node, heartbeat, now)
            self.advance(self._publish("before an ack", node, answer))

    def _publish(self, point, subject, message):
        yield from self.fault_point(point)
        self.network.publish(self, subject, message)

    def _may_act(self, now):
        if not self.candidate.leads(now):
            return False
        epoch = (self.candidate.term, self.network.reconnects[self.name])
        if epoch != self._epoch:
            self._epoch = epoch
            self._core.doubt_self(now)
        return True

"""Runs the real cores of the agents' probes and the topology on a simulated network and clock."""

import random

import numpy as np

from volery.messages.events import ClusterEvent, ReachEvent
from volery.messages.topology import RttReport
from volery.topology.snapshot import Topology
from volery_services.agent.node.probe_paths import NetworkPaths
from volery_services.topology import core
from volery_services.topology.roster import Roster


def name(host: int) -> str:
    return f"h{host:03}"


class Simulation:
    """Change `matrix` (infinity cuts a pair), `jitter_us`, `loss` or `mute`, then call `run`."""

    def __init__(self, matrix: np.ndarray, seed: int = 0) -> None:
        self.matrix = matrix.astype(float)
        self.jitter_us = self.loss = 0.0
        self.mute: set[int] = set()
        """The hosts whose reports do not reach the service."""
        self.labels: dict[int, dict[str, str]] = {}
        self.now = 0.0
        self.roster = Roster(self.now)
        self.topology = Topology.empty()
        self.memory = core.CarriedState()
        self.events: list[ClusterEvent | ReachEvent] = []
        self._random = random.Random(seed)
        self._agents = [NetworkPaths(name(host), 0) for host in range(len(matrix))]
        self._followed: dict[int, str] = {}

    def run(self, seconds: int) -> Topology:
        for _ in range(seconds):
            self.now += 1
            for host in range(len(self._agents)):
                self._probe(host)
            if self.now % 2:
                self._take_snapshot()
        return self.topology

    def _probe(self, host: int) -> None:
        paths = self._agents[host]
        if (plan := self.memory.plans.get(name(host))) and plan.digest != self._followed.get(host):
            paths.set_targets(plan.targets, self.now)
            self._followed[host] = plan.digest
        for probe in paths.due(self.now):
            rtt = self.matrix[host, int(probe.path.target.host[1:])]
            if rtt < np.inf and self._random.random() >= self.loss:
                paths.answered(probe, rtt + self.jitter_us * self._random.random() ** 4, self.now)

    def _take_snapshot(self) -> None:
        for host, paths in enumerate(self._agents):
            if host not in self.mute:
                report = RttReport(
                    host=name(host),
                    address=f"10.0.0.{host * 37 % 251}",
                    port=1,
                    bus_rtt_us=400,
                    plan=self._followed.get(host, ""),
                    samples=paths.samples(self.now),
                    **self.labels.get(host, {}),
                )
                self.roster.hear(name(host), report, self.now)
        self.roster.forget_silent_nodes(self.now)
        members = list(self.roster.members.values())
        self.memory, table, events = core.recompute(members, self.memory, b"k", self.now, self.now)
        self.topology = Topology(table)
        self.events += events

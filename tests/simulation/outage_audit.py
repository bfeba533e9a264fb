"""Checks that work runs on through an outage of the head, and says when it must move."""

import math

from tests.simulation.promises import Promise, demand
from tests.simulation.world import DRIFT

_HEARTBEAT_S = 1.0
_LONGEST_LEASE_S = 15.0  # No attempt in a run gets old enough for more.
_LENIENT_S = 10.0  # Members keep confirming for this long after the head is back.
_TAKEOVER_S = 6.0
_SPREADING_S = 3.0  # A new committee has reached all nodes, and a new member has been heard.


class OutageAudit:
    def __init__(self, cluster, logged):
        self._cluster = cluster
        self._logged = logged

    def on_paused(self, program):
        cluster, now = self._cluster, self._cluster.world.now
        faults = [cluster.udp_faults, *(node.faults for node in cluster.nodes.values())]
        calm_since = max(periods.last_ended_at for periods in faults)
        began_at = cluster.control_plane_faults.first_since(max(calm_since - _TAKEOVER_S, 0))
        if calm_since + _SPREADING_S + _LONGEST_LEASE_S * bool(calm_since) < began_at < math.inf:
            is_overdue = now - began_at > (1 - DRIFT) * cluster.max_outage_s - 2 * _HEARTBEAT_S
            demand(Promise.RUNS_ON, is_overdue, f"{program.name} is paused on {program.node.name}")

    def unconfirmed_since(self, name, silent_since):
        """Return from when the scheduler can know that a silent node has no confirmations."""
        window_s = 1.1 * (1 + DRIFT) * self._cluster.max_outage_s
        committees = self._logged.head.committees.held_by(self._logged.nodes[name])
        vetoed_at = max(map(self._vetoed_at, committees), default=0)
        return max(silent_since, min(vetoed_at, silent_since + window_s))

    def _vetoed_at(self, committee):
        """Return when enough members to deny a majority had stopped confirming."""
        count, head = len(committee.members), self._cluster.control_plane_faults
        head_is_back_at = head.last_ended_at + _TAKEOVER_S if head.last_ended_at else 0
        back_at = sorted(
            max(node.faults.last_ended_at, head_is_back_at)
            if (node := self._cluster.nodes[member.node]).identity == member.identity
            else math.inf
            for member in committee.members
        )[count - (count // 2 + 1)]
        return back_at + _LENIENT_S + _SPREADING_S if back_at else _SPREADING_S

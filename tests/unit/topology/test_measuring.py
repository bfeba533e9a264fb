"""From probes to distances, clusters and events, on the simulated network."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.support.networks import racks
from tests.support.simulated_network import Simulation, name
from volery import limits
from volery.messages.events import ClusterEvent, ReachEvent
from volery.messages.topology import PROBE_EVERY_S
from volery.topology.selection import HostOffer, HostRequest, Selection, Shortfall, select
from volery_services.topology import planning
from volery_services.topology.roster import FORGET_AFTER_S

A, B = [name(host) for host in range(3)], [name(host) for host in range(3, 6)]


@pytest.fixture
def two_racks() -> Simulation:
    simulation = Simulation(racks(3, 3))
    simulation.run(20)
    simulation.events.clear()
    return simulation


def test_every_pair_of_a_small_cluster_is_measured(two_racks: Simulation) -> None:
    for a, b in np.argwhere(two_racks.matrix):
        found = two_racks.topology.distance(name(a), name(b))

        assert (found.rtt_us, found.source, found.loss) == (two_racks.matrix[a, b], "measured", 0)
    assert two_racks.topology.clusters() == {"c1": A, "c2": B}


def test_jitter_and_loss_change_no_cluster(two_racks: Simulation) -> None:
    two_racks.jitter_us, two_racks.loss = 2_000, 0.1

    topology = two_racks.run(300)

    assert two_racks.events == []
    assert topology.clusters() == {"c1": A, "c2": B}
    assert 0.03 < np.mean([found.loss for found in topology.distances(A[0]).values()]) < 0.3


def test_a_host_that_moves_is_an_event_within_30_s(two_racks: Simulation) -> None:
    two_racks.matrix = racks(2, 4)

    topology = two_racks.run(26)

    assert topology.clusters() == {"c1": A[:2], "c2": [A[2], *B]}
    moves = [(event.cluster, event.joined, event.left) for event in two_racks.events]
    assert moves == [("c1", [], [A[2]]), ("c2", [A[2]], [])]


@pytest.mark.parametrize("bus_cut_too", [False, True])
def test_a_partition_shows_and_heals(two_racks: Simulation, bus_cut_too: bool) -> None:
    two_racks.matrix[:3, 3:] = two_racks.matrix[3:, :3] = math.inf
    two_racks.mute = {3, 4, 5} if bus_cut_too else set()

    cut = two_racks.run(16)
    two_racks.matrix, two_racks.mute = racks(3, 3), set()
    healed = two_racks.run(6)

    assert {cut.distance(a, b).source for a in A for b in B} == {"unreachable"}
    assert {healed.distance(a, b).source for a in A for b in B} == {"measured"}
    assert cut.clusters() == healed.clusters() == {"c1": A, "c2": B}
    assert all(isinstance(event, ReachEvent) for event in two_racks.events)
    pairs = [(a, b) for a in A for b in B]
    assert sorted(pair for event in two_racks.events for pair in event.broken) == pairs
    assert sorted(pair for event in two_racks.events for pair in event.healed) == pairs


def test_a_host_cut_off_from_all_is_unreachable_not_estimated(two_racks: Simulation) -> None:
    two_racks.matrix[0] = two_racks.matrix[:, 0] = math.inf

    assert {found.source for found in two_racks.run(16).distances(A[0]).values()} == {"unreachable"}


def test_a_host_that_refuses_unasked_datagrams_is_measured_by_its_own_probes() -> None:
    matrix = racks(3)
    matrix[:, 0] = math.inf

    assert Simulation(matrix).run(20).distance(A[0], A[1]).source == "measured"


def test_a_silent_node_is_forgotten(two_racks: Simulation) -> None:
    two_racks.mute = {5}

    topology = two_racks.run(int(FORGET_AFTER_S) + 2)

    assert topology.clusters() == {"c1": A, "c2": B[:2]}
    assert [(e.cluster, e.left) for e in two_racks.events] == [("c2", [B[2]])]


def test_without_udp_the_bus_and_labels_give_an_estimate_that_says_so() -> None:
    simulation = Simulation(np.full((6, 6), math.inf))
    simulation.labels = {host: {"zone": "z", "rack": f"r{host // 3}"} for host in range(6)}

    topology = simulation.run(16)

    near, far = topology.distance(A[0], A[1]), topology.distance(A[0], B[0])
    assert (near.rtt_us, near.source, near.basis) == (100, "estimated", "bus")
    assert (far.rtt_us, far.source, far.basis) == (800, "estimated", "bus")
    assert topology.clusterize() == [A, B]
    assert topology.closest(3).hosts == A
    assert topology.closest(3).estimated


def test_labels_alone_do_not_satisfy_a_bound() -> None:
    simulation = Simulation(np.full((2, 2), math.inf))
    simulation.labels = {host: {"rack": "r"} for host in range(2)}
    topology, offers = simulation.run(16), [HostOffer(host, 1, 1) for host in A[:2]]

    assert isinstance(select(topology._table, offers, HostRequest(2, within_us=800)), Selection)
    assert select(topology._table, offers, HostRequest(2, within_us=200)) == Shortfall(
        "the closest 2 free hosts may be 800 us apart, over the 200 us asked for"
    )


def test_one_host_without_udp_leaves_the_others_measured() -> None:
    matrix = racks(3)
    matrix[0] = matrix[:, 0] = math.inf

    topology = Simulation(matrix).run(16)

    assert topology.distance(A[0], A[1]).basis == "bus"
    assert topology.distance(A[1], A[2]).source == "measured"


def test_a_firewall_put_up_everywhere_is_not_a_partition(two_racks: Simulation) -> None:
    two_racks.matrix[:] = math.inf

    assert two_racks.run(20).distance(A[0], B[0]).basis == "bus"


def test_a_cluster_too_large_to_probe_every_pair_stays_within_its_budget() -> None:
    simulation = Simulation(racks(33, 33))

    topology = simulation.run(9)

    assert len(topology.hosts) > planning.ALL_PAIRS_HOSTS
    for plan in simulation.memory.plans.values():
        assert planning.LANDMARKS - 1 <= len(plan.targets) <= limits.PROBE_TARGETS


@pytest.mark.slow
def test_a_large_cluster_finds_its_racks_and_a_partition_on_a_fixed_budget() -> None:
    simulation = Simulation(racks(*[20] * 6))
    everyone = [name(host) for host in range(120)]

    topology = simulation.run(40)

    assert topology.clusterize() == [everyone[start : start + 20] for start in range(0, 120, 20)]
    assert topology.closest(8).diameter_us <= 60
    sources = Counter(found.source for found in topology.distances(name(7)).values())
    assert sources.keys() <= {"measured", "estimated"}
    assert len(simulation.memory.measurements.links) <= 120 * limits.PROBE_TARGETS
    targets = [target for plan in simulation.memory.plans.values() for target in plan.targets]
    probers = Counter(target.host for target in targets if target.every_s == PROBE_EVERY_S)
    assert max(probers.values()) <= planning.MAX_PROBERS
    answers_per_s = Counter[str]()
    for target in targets:
        answers_per_s[target.host] += 1 / target.every_s
    assert max(answers_per_s.values()) <= planning.LANDMARK_ANSWERS_PER_S

    simulation.matrix[:40, 40:] = simulation.matrix[40:, :40] = math.inf
    cut = simulation.run(44)

    across = {cut.distance(a, b).source for a in everyone[:40] for b in everyone[40:]}
    assert across == {"unreachable"}


@pytest.mark.parametrize("hosts", [1, 2, 33, 34, planning.ALL_PAIRS_HOSTS])
def test_the_plan_of_a_small_cluster_covers_every_pair(hosts: int) -> None:
    simulation = Simulation(racks(hosts))
    simulation.run(1)

    pairs = {
        frozenset((n, t.host)) for n, plan in simulation.memory.plans.items() for t in plan.targets
    }

    assert len(pairs) == hosts * (hosts - 1) // 2


def test_a_new_host_gets_no_cluster_until_it_is_measured() -> None:
    simulation = Simulation(racks(3))

    unmeasured = simulation.run(1)
    simulation.run(10)

    assert (unmeasured.clusters(), unmeasured.clusterize()) == ({}, [[host] for host in A])
    assert simulation.events == [
        ClusterEvent(at=3, version=3000, cluster="c1", size=3, joined=A, left=[])
    ]

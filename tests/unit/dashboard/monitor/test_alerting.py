"""When alerts are raised and cleared. Each test feeds the tracker one observation a second."""

import math
import random
from dataclasses import replace

import pytest

from tests.support.bench import GIB
from tests.support.monitor import LEADERS, Counting
from tests.support.networks import racks
from tests.support.simulated_network import Simulation, name
from volery.messages.overview import Alerts, Use
from volery.wire import decode, encode
from volery_services.dashboard.monitor.alerting import AlertTracker
from volery_services.dashboard.monitor.observation import Network, Observation

A, B = ["a1", "a2"], ["b1", "b2"]
WHOLE = Network(clusters={"c1": A, "c2": B}, nodes_on={host: (host,) for host in A + B})
CUT = replace(WHOLE, broken=[(a, b) for a in A for b in B])


class MonitorLoop:
    def __init__(self):
        self.tracker, self.now, self.events = AlertTracker(), 0, []

    def see(self, observation, seconds=1):
        """Repeat an observation, and return each event with the second at which it came."""
        announced = []
        for second in range(seconds):
            self.now += 1
            for event in self.tracker.step(observation, self.now, at=1000 + self.now):
                self.events.append(event)
                announced.append((second, event.subject.removeprefix("volery.event.alert.")))
        return announced

    @property
    def summaries(self):
        return [alert.summary for alert in self.tracker.alerts.active]


@pytest.fixture
def monitor():
    return MonitorLoop()


def filled(store, used, total=100):
    return Observation(stores={store: Use(used=used * GIB, total=total * GIB)})


def test_a_healthy_cluster_has_no_alert(monitor):
    assert monitor.see(Counting(*A, *B).observation(network=WHOLE), 300) == []


def test_a_failed_node_is_raised_at_once_and_cleared_once_it_has_stayed_back(monitor):
    bench = Counting("a", "b")
    bench.fail("a")
    assert monitor.see(bench.observation(), 60) == [(0, "node_failed.raised")]
    assert monitor.summaries == ["node a has failed"]
    assert monitor.events[0].alert.severity == "warning"

    bench.join("a")
    assert monitor.see(bench.observation(), 60) == [(10, "node_failed.cleared")]
    (past,) = monitor.tracker.alerts.cleared
    assert (past.nodes, past.since, past.cleared_at) == (["a"], 1001, 1071)


def test_one_alert_covers_many_nodes_and_is_raised_again_as_it_spreads(monitor):
    bench = Counting(*(names := [f"n{number:02}" for number in range(30)]))
    bench.fail(names[0])
    monitor.see(bench.observation())
    bench.fail(*names[1:])

    assert monitor.see(bench.observation(), 30) == [(0, "node_failed.raised")]
    assert monitor.summaries == ["30 nodes have failed: n00, n01, n02, ..."]
    alert = monitor.events[-1].alert
    assert (alert.severity, alert.count, alert.nodes) == ("critical", 30, names[:10])

    for node in names:
        bench.join(node)
        monitor.see(bench.observation())
    monitor.see(bench.observation(), 30)
    assert [event.state for event in monitor.events] == ["raised", "raised", "cleared"]
    assert [(past.count, past.since) for past in monitor.tracker.alerts.cleared] == [
        (30, alert.since)
    ]


def test_a_node_that_comes_and_goes_beside_a_dead_one_raises_one_alert(monitor):
    bench = Counting("dead", "shaky", "well")
    bench.fail("dead")
    one = bench.observation()
    bench.fail("shaky")
    both = bench.observation()
    for _ in range(20):
        monitor.see(one, 4)
        monitor.see(both, 4)
    assert [event.alert.count for event in monitor.events] == [1, 2]

    monitor.see(one, 60)
    assert monitor.see(both) == [(0, "node_failed.raised")]


def test_another_node_or_job_with_the_same_problem_raises_the_alert_again(monitor):
    bench = Counting("a", "b", "c")
    bench.fail("a")
    bench.submit(gpus=1)
    monitor.see(bench.observation(), 30)
    bench.join("a")
    monitor.see(bench.observation(), 5)
    bench.fail("b")
    job = bench.submit(gpus=2)

    announced = monitor.see(bench.observation(), 60)
    assert announced == [(0, "node_failed.raised"), (10, "job_fits_no_node.raised")]
    assert (monitor.events[-2].alert.nodes, monitor.events[-1].alert.jobs[-1]) == (["b"], job)


def test_an_alert_that_becomes_critical_is_raised_again(monitor):
    bench = Counting("a", "b")
    bench.fail("a")
    monitor.see(bench.observation(), 30)
    bench.ask("drain", node="b")
    monitor.see(bench.observation(), 30)

    assert [event.alert.severity for event in monitor.events] == ["warning", "critical"]


def test_stopped_nodes_are_no_alert_until_none_is_left(monitor):
    bench, announced = Counting("a", "b"), []
    for node in "ab":
        bench.report(node, leaving=True)
        bench.fail(node)
        announced.append(monitor.see(bench.observation(), 30))

    assert announced == [[], [(0, "node_failed.raised")]]


def test_an_alert_that_keeps_coming_back_stays_active(monitor):
    bench = Counting("a", "b")
    well = bench.observation()
    bench.report("a", problem="too hot")
    for _ in range(14):
        monitor.see(bench.observation(), 10)
        monitor.see(well, 30)

    assert [event.state for event in monitor.events] == ["raised", "cleared"] * 2 + ["raised"]
    assert monitor.summaries == ["node a is quarantined"]
    assert monitor.see(well, 60) == [(10, "node_quarantined.cleared")]


def test_capacity_must_stay_high_to_raise_and_fall_well_back_to_clear(monitor):
    bench, at = Counting("a", cpus=20), {}
    for used in range(1, 21):
        bench.submit()
        at[used * 5] = bench.observation()
    bench.submit()

    assert monitor.see(at[100], 59) + monitor.see(at[85], 600) == []
    assert monitor.see(bench.observation(), 90) == [(60, "capacity.raised")]
    assert monitor.summaries == ["100% of the CPUs in use, and 1 task waits"]
    assert monitor.see(at[85], 600) + monitor.see(at[5], 29) + monitor.see(at[90]) == []
    assert monitor.see(at[75], 90) == [(30, "capacity.cleared")]


def test_a_job_that_fits_no_node_is_named_by_its_id_alone(monitor):
    bench = Counting("a")
    job = bench.submit(name="secret", gpus=1)
    assert monitor.see(bench.observation(), 30) == [(10, "job_fits_no_node.raised")]
    assert monitor.events[0].alert.jobs == [job]
    assert b"secret" not in encode(monitor.events[0])

    bench.ask("cancel", id=job)
    assert monitor.see(bench.observation(), 30) == [(5, "job_fits_no_node.cleared")]


@pytest.mark.parametrize("seed", range(5))
def test_a_level_that_hovers_at_the_limit_is_raised_once(monitor, seed):
    chance = random.Random(seed)
    for _ in range(500):
        monitor.see(filled("files", chance.gauss(88, 5)))

    assert [event.state for event in monitor.events] == ["raised"]


def test_a_large_disk_is_not_filling_while_it_has_ample_room(monitor):
    assert monitor.see(filled("disk", 3_800, of := 4_000), 60) == []
    assert monitor.see(filled("disk", 3_990, of)) == [(0, "store_filling.raised")]
    assert monitor.events[0].alert.severity == "critical"


def test_what_is_not_heard_neither_raises_nor_clears(monitor):
    bench = Counting("a", "b")
    bench.fail("a")
    monitor.see(bench.observation(stores=filled("output", 95).stores))

    assert monitor.see(Observation(), 600) == []
    assert len(monitor.summaries) == 2


def test_a_failover_is_no_alert_but_a_service_without_a_leader_is(monitor):
    leaderless = Observation(leaders=LEADERS | {"scheduler": None})
    counting = Observation(leaders=LEADERS, scheduler_answers=True)
    assert monitor.see(leaderless, 4) + monitor.see(counting, 60) == []
    assert monitor.see(leaderless, 30) == [(5, "no_leader.raised")]
    assert monitor.see(counting, 30) == [(5, "no_leader.cleared")]


def test_a_scheduler_that_leads_and_does_not_answer_is_an_alert(monitor):
    assert monitor.see(Observation(leaders=LEADERS), 30) == [(5, "no_leader.raised")]
    assert "has a leader that does not answer" in monitor.summaries[0]


def test_a_successor_repeats_nothing_and_clears_what_it_took_over(monitor):
    bench = Counting("a", "b")
    bench.fail("a")
    monitor.see(bench.observation(), 5)
    announced, monitor.tracker = encode(monitor.tracker.alerts), AlertTracker()
    monitor.tracker.adopt(decode(Alerts, announced))

    assert monitor.see(bench.observation(), 30) == []
    bench.join("a")
    assert monitor.see(bench.observation(), 30) == [(10, "node_failed.cleared")]
    assert monitor.events[-1].alert.since == monitor.events[0].alert.since


def test_hosts_that_are_up_and_cannot_reach_each_other_are_a_partition(monitor):
    bench = Counting(*A, *B)
    assert monitor.see(bench.observation(network=CUT), 30) == [(10, "partition.raised")]
    assert monitor.summaries == [
        "4 pairs of hosts, such as a1 and b1, are up but cannot reach each other"
    ]
    assert monitor.see(bench.observation(network=WHOLE), 30) == [(10, "partition.cleared")]


def test_the_broken_paths_of_a_dead_node_are_no_partition(monitor):
    bench, silent = Counting(*A, *B), frozenset(["b1"])
    network = replace(WHOLE, broken=[(a, "b1") for a in A])
    unnoticed = bench.observation(network=network, leaders=LEADERS | {"detector": None})
    bench.fail("b1")
    noticed = bench.observation(network=network, lately_silent=silent)
    bench.join("b1")
    not_yet_measured = bench.observation(network=network, lately_silent=silent)

    for observation in (unnoticed, noticed, not_yet_measured):
        monitor.see(observation, 60)
    assert {event.alert.kind for event in monitor.events} == {"no_leader", "node_failed"}


def test_late_heartbeats_do_not_clear_a_partition(monitor):
    bench = Counting(*A, *B)
    monitor.see(bench.observation(network=CUT), 30)

    assert monitor.see(bench.observation(network=CUT, lately_silent=frozenset(B)), 90) == []
    assert monitor.see(bench.observation(network=CUT), 30) == []


def test_a_rack_that_falls_silent_is_a_partition_until_one_of_it_is_back(monitor):
    bench = Counting(*A, *B)
    bench.fail(*B)
    announced = monitor.see(bench.observation(network=CUT, lately_silent=frozenset(B)), 60)
    assert announced == [(0, "node_failed.raised"), (10, "partition.raised")]
    assert monitor.summaries[0] == "all 2 hosts of cluster c2 are cut off or down"

    forgotten = Network(clusters={"c1": A}, nodes_on={host: (host,) for host in A})
    assert monitor.see(bench.observation(network=forgotten), 600) == []
    bench.join("b1")
    assert monitor.see(bench.observation(network=forgotten), 30) == [(10, "partition.cleared")]


@pytest.mark.parametrize("silent", [[], [3, 4, 5]])
def test_a_cut_that_the_real_topology_measures_is_raised_and_cleared_once(monitor, silent):
    world, bench = Simulation(racks(3, 3)), Counting(*map(name, range(6)))

    def run(seconds, lately_silent=()):
        for _ in range(seconds):
            world.run(1)
            network = Network.of(world.memory.measurements)
            monitor.see(bench.observation(network=network, lately_silent=frozenset(lately_silent)))

    run(20)
    world.matrix[:3, 3:] = world.matrix[3:, :3] = math.inf
    world.mute, nodes = set(silent), list(map(name, silent))
    bench.fail(*nodes)
    run(90, nodes)
    assert monitor.tracker.alerts.active[0].kind == "partition"
    world.matrix, world.mute = racks(3, 3), set()
    for node in nodes:
        bench.join(node)
    run(30, nodes)

    announced = [event.state for event in monitor.events if event.alert.kind == "partition"]
    assert announced == ["raised", "cleared"]


def test_a_drained_node_does_not_hide_its_racks_partition(monitor):
    bench = Counting(*A, *(rack := [*B, "b3"]))
    bench.ask("drain", node="b3")
    bench.fail(*rack)
    network = Network(clusters={"c1": A, "c2": rack}, nodes_on={h: (h,) for h in A + rack})
    assert (10, "partition.raised") in monitor.see(bench.observation(network=network), 30)

    bench.ask("drain", node="b2")
    assert monitor.see(bench.observation(network=network), 30) == []


def test_neither_a_rack_that_was_stopped_nor_the_end_of_all_nodes_is_a_partition(monitor):
    stopped, all_dead = Counting(*A, *B), Counting(*A, *B)
    for node in B:
        stopped.report(node, leaving=True)
    stopped.fail(*B)
    all_dead.fail(*A, *B)

    assert monitor.see(stopped.observation(network=CUT, lately_silent=frozenset(B)), 60) == []
    announced = monitor.see(all_dead.observation(network=CUT, lately_silent=frozenset(A + B)), 60)
    assert announced == [(0, "node_failed.raised")]


def test_however_many_racks_fall_silent_the_alerts_stay_few(monitor):
    pairs = {f"c{number}": [f"{number}a", f"{number}b"] for number in range(40)}
    hosts = [host for its in pairs.values() for host in its]
    bench = Counting(*hosts)
    bench.fail(*hosts[1:])
    network = Network(clusters=pairs, nodes_on={host: (host,) for host in hosts})

    announced = [subject for _, subject in monitor.see(bench.observation(network=network), 60)]
    assert announced == ["node_failed.raised"] + ["partition.raised"] * 10

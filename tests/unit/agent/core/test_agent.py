import itertools
import math

from tests.unit.agent.core.kit import EXITED, READY, RUN, Node, only, rank
from volery import JobSpec, limits
from volery.messages.protocol import (
    Cause,
    Heartbeat,
    HeartbeatAck,
    Join,
    Peer,
    RankStart,
    Refusal,
    Rendezvous,
    StatusReport,
    Storing,
    Wanted,
)
from volery_services.agent.core.effects import (
    Discard,
    GiveUp,
    Launch,
    Prepare,
    Renew,
    Resume,
    Stop,
    TryAnotherServer,
)
from volery_services.agent.core.starting import gpus_for


def test_a_lease_counts_from_when_the_heartbeat_was_sent_and_grows_with_age():
    node = Node()
    [launch] = only(Launch, node.welcome(1, rank("x"), sent_at=0))
    assert launch.lease_until == 4

    assert only(Renew, node.get(3, HeartbeatAck(epoch=1, sent_at=2))) == [Renew("x.0", 6)]
    assert only(Renew, node.get(1002, HeartbeatAck(epoch=1, sent_at=1001))) == [Renew("x.0", 1081)]


def test_a_job_that_continues_needs_a_lease_only_to_start():
    launch, renew = only(Launch | Renew, Node(on_disconnect="continue").welcome(0, rank("x")))

    assert (launch.lease_until, renew.until) == (4, math.inf)


def test_after_a_lapse_nothing_starts_until_the_node_has_rejoined():
    node = Node()
    node.welcome(0)
    assert only(Join, node.get(4.5, HeartbeatAck(epoch=1, sent_at=3.9)))
    assert not only(Launch, node.want(4.6, 11, 10, rank("x")))

    assert only(Launch, node.welcome(5, rank("x"), epoch=2))


def test_a_rejoin_resumes_what_is_current_and_kills_the_rest_before_anything_starts():
    node = Node()
    node.welcome(0, rank("kept"), rank("replaced"))
    effects = node.welcome(10, rank("kept"), rank("new"), epoch=2)
    assert only(Resume | Discard | Launch, effects) == [Discard("replaced.0"), Resume("kept.0", 14)]

    node.core.on_gone("replaced.0", 10)
    assert only(Launch, node.core.flush(10))


def test_a_welcome_that_is_late_or_anothers_grants_nothing():
    node = Node()
    node.welcome(0, rank("x"))

    assert not only(Resume, node.welcome(20, rank("x"), epoch=2, run="2" * 16))
    assert not only(Resume, node.welcome(20, rank("x"), epoch=2, sent_at=15))


def test_an_ended_attempt_is_not_started_again_by_an_old_or_repeated_set():
    node = Node()
    node.welcome(0)
    node.want(0, 11, 10, rank("x"))
    node.core.on_ended("x.0", EXITED, 0)
    assert not only(Launch, node.want(0, 11, None, rank("x")))
    assert only(Discard, node.want(0, 12, 11, removed=["x.0"]))

    assert not only(Launch, node.want(0, 11, None, rank("x")) + node.want(0, 11, 10, rank("x")))


def test_a_missed_change_asks_for_the_whole_set():
    node = Node()
    node.welcome(0)
    effects = node.want(0, 13, 12, rank("x"))

    assert not only(Launch, effects)
    assert only(StatusReport, effects)[0].needs_all


def test_an_end_is_resent_until_it_is_confirmed():
    node = Node()
    node.welcome(0, rank("x"))
    node.core.on_ended("x.0", EXITED, 0)
    reports = [only(StatusReport, node.core.flush(now))[0] for now in (0, 1, 3)]
    assert [report.ranks[0].end for report in reports] == [EXITED] * 3

    node.want(2, 10, 10, heard=reports[0].number)
    assert not any(report.ranks for report in only(StatusReport, node.core.flush(3)))


def test_resends_slow_down_until_the_scheduler_is_heard_from():
    def seconds_with_a_report(start, stop):
        times = (tenth / 10 for tenth in range(10 * start, 10 * stop))
        return [now for now in times if only(StatusReport, node.core.flush(now))]

    node = Node()
    node.welcome(0, rank("x"), rank("y"))
    node.core.on_ended("x.0", EXITED, 0)
    node.want(0, 10, 10, heard=1)
    assert seconds_with_a_report(0, 12) == [0.5, 1.5, 3.5, 7.5, 11.5]

    node.want(12, 10, 10, heard=7)
    node.core.on_ended("y.0", EXITED, 12)
    assert seconds_with_a_report(12, 14) == [12, 12.5, 13.5]


def test_a_restarted_agent_keeps_what_it_adopted_and_reports_what_it_lost():
    node = Node()
    node.core.adopt(rank("found"), RankStart(), started_at=0, pauses=True, devices=())
    effects = node.welcome(1, rank("found", started=True), rank("gone", started=True))

    assert only(Resume | Launch, effects) == [Resume("found.0", 5)]
    ends = {
        report.key: report.end and report.end.cause
        for report in only(StatusReport, effects)[0].ranks
    }
    assert ends == {"found.0": None, "gone.0": Cause.LOST}


def test_two_unanswered_heartbeats_send_it_to_another_server():
    node = Node()
    effects = node.welcome(0) + node.core.flush(1) + node.core.flush(2)

    kinds = [type(effect) for effect in only(Heartbeat | TryAnotherServer, effects)]
    assert kinds == [Heartbeat, Heartbeat, TryAnotherServer, Heartbeat]


def test_it_gives_up_a_name_only_when_its_holder_stays_alive():
    node = Node()
    waiting = Refusal(run=RUN, reason="grace", name_in_use=False)
    taken = Refusal(run=RUN, reason="taken", name_in_use=True)

    assert not only(GiveUp, node.get(0, waiting) + node.get(100, waiting) + node.get(105, taken))
    assert only(GiveUp, node.get(111, taken)) == [GiveUp("taken")]


def waiting_gang(**spec):
    """A node whose rank `x` is ready."""
    node = Node(nodes=2, **spec)
    assert only(Prepare | Launch, node.welcome(0, rank("x"))) == [Prepare(rank("x"), node.job)]
    node.core.on_prepared("x.0", READY, 0)
    assert only(StatusReport, effects := node.core.flush(0))[0].ranks[0].ready == READY
    assert not only(Launch, effects)
    return node


def rendezvous(*nodes):
    peers = [Peer(node, node, node, 2000 + n) for n, node in enumerate(nodes or "ab")]
    return Rendezvous(token="x", peers=peers, master_port=3000, secret="s", links=[])


def test_a_gangs_rank_starts_on_the_rendezvous_and_only_once():
    node = waiting_gang()

    assert [launch.rendezvous for launch in only(Launch, node.get(1, rendezvous()))] == [
        rendezvous()
    ]
    assert not only(Launch, node.get(1, rendezvous()))


def test_a_rendezvous_starts_nothing_without_a_lease_or_after_a_stop():
    lapsed, stopped = waiting_gang(), waiting_gang()
    assert not only(Launch, lapsed.get(5, rendezvous()))
    assert only(Launch | Resume, lapsed.welcome(6, rank("x"), epoch=2))[0].lease_until == 10

    assert only(Stop, stopped.want(1, 11, 10, rank("x", stop=True))) == [Stop("x.0")]
    assert not only(Launch, stopped.get(1, rendezvous()))


def test_a_dropped_rendezvous_is_requested_at_growing_intervals():
    node, asked_at = waiting_gang(), []
    for now in range(1, 200):
        effects = node.get(now, HeartbeatAck(epoch=1, sent_at=now))
        asked_at += [now for report in only(StatusReport, effects) if report.needs_all]

    gaps = [later - earlier for earlier, later in itertools.pairwise([0, *asked_at])]
    assert (gaps[0], gaps[-1]) == (1, 10)
    assert gaps == sorted(gaps)


def test_a_rank_that_was_replaced_while_it_prepared_never_starts():
    node = Node(packages="six")
    node.welcome(0, rank("x"))
    node.core.on_prepared("x.0", None, 9)
    assert not only(Launch, node.core.flush(9))

    assert only(Launch | Discard, node.welcome(10, epoch=2)) == [Discard("x.0")]


def test_a_device_is_given_again_only_when_its_holder_has_ended():
    node = Node(devices="ABC", gpus=2)
    node.core.adopt(rank("old"), RankStart(), started_at=0, pauses=True, devices=("B",))
    [launch] = only(Launch, node.welcome(0, rank("old"), rank("x"), rank("y")))
    assert launch.devices == ("A", "C")

    node.core.on_ended("x.0", EXITED, 0)
    assert [launch.devices for launch in only(Launch, node.core.flush(0))] == [("A", "C")]


def test_a_rank_is_returned_by_an_agent_that_no_longer_has_its_gpus():
    effects = Node(devices="A", gpus=2).welcome(0, rank("x"))

    assert only(StatusReport, effects)[0].ranks[0].end.cause is Cause.RETURNED


def test_under_one_launcher_a_nodes_lowest_rank_holds_its_gpus():
    spec = JobSpec(command=["mpirun"], ranks=3, gpus=2, launch="first")

    assert [gpus_for(spec, rank, rendezvous("a", "b", "a")) for rank in range(3)] == [4, 2, 0]


def test_a_drain_lets_a_job_finish_and_returns_what_comes_after():
    node = Node()
    node.welcome(0, rank("running"))
    node.core.drain(1)
    effects = node.want(1, 11, 10, rank("late"))

    [report] = only(StatusReport, effects)
    assert not only(Stop | Launch, effects)
    assert report.condition.leaving
    assert [report.end.cause for report in report.ranks if report.end] == [Cause.RETURNED]
    assert only(Heartbeat, node.core.flush(3))
    assert not node.core.is_idle

    node.core.on_ended("running.0", EXITED, 3)
    assert node.core.is_idle


def test_a_drain_evicts_a_replica_at_once():
    node = Node(service=True)
    node.welcome(0, rank("x"))
    node.core.drain(1)

    assert only(Stop, node.core.flush(1)) == [Stop("x.0", Cause.EVICTED)]


def test_one_users_waiting_ranks_leave_another_users_free_to_wait():
    node, floods = Node(), [rank(f"x{n}", user="ann") for n in range(limits.WAITING_RANKS + 1)]
    node.welcome(0, *floods, rank("y", user="bob"))

    for assignment in floods:
        node.core.on_storing(assignment.key, Storing(end=EXITED, why="no room"), 1)

    assert (node.core.may_wait(floods[-1].key), node.core.may_wait("y.0")) == (False, True)


def test_ranks_start_a_few_at_a_time_and_heartbeats_go_on_meanwhile():
    node = Node()
    node.welcome(0)
    ranks = [rank(f"t{number}") for number in range(20)]
    node.core.receive(node.job, 0)
    node.core.receive(Wanted(epoch=1, version=11, base=10, assignments=ranks), 0)

    held_back = node.core.flush(1, starts=0)
    assert node.core.next_deadline < 1.01
    rounds = [only(Launch, node.core.flush(1.1, starts=8)) for _ in range(4)]

    assert (len(only(Heartbeat, held_back)), only(Launch, held_back)) == (1, [])
    assert [len(launches) for launches in rounds] == [8, 8, 4, 0]

import pytest

from tests.support.bench import Bench
from volery import VoleryError
from volery.messages.detection import Verdicts
from volery.messages.protocol import (
    Cause,
    JobDescriptor,
    Refusal,
    Rejoin,
    StatusReport,
    Wanted,
    Welcome,
)
from volery_services.scheduler.core import HighWaterMark
from volery_services.scheduler.state import snapshot

OTHER = "f" * 16


def test_a_late_node_gets_no_work_until_it_is_heard(cluster_of):
    bench = cluster_of("a")
    bench.silence("a", 2.5)
    job = bench.submit()
    assert (bench.node("a").state, bench.nodes_of(job)) == ("unreachable", [])

    bench.scheduler.on_verdicts(Verdicts(late=[]))
    bench.flush()
    assert bench.nodes_of(job) == ["a"]


@pytest.mark.parametrize(
    ("age_s", "fixed", "grace_s"),
    [
        (0, None, 5),
        (50, None, 5),
        (600, None, 60),
        (172_800, None, 300),
        (0, "20s", 20),
        (600, "1s", 5),
    ],
)
def test_the_grace_is_a_tenth_of_the_age_within_bounds(cluster_of, age_s, fixed, grace_s):
    bench = cluster_of("a", "b")
    job = bench.submit(grace=fixed)
    bench.wait(age_s + grace_s - 0.01)
    bench.silence("a", grace_s - 0.01)
    assert bench.nodes_of(job) == ["a"]

    bench.wait(0.02)
    bench.silence("a", grace_s + 0.01)
    assert (bench.nodes_of(job), bench.node("a").state) == (["b"], "failed")


def test_a_failed_node_that_returns_within_the_grace_keeps_its_attempt(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit()
    bench.wait(3600)
    bench.silence("a", 30)
    bench.join("a")

    node, welcome = bench.sent[-1]
    assert (node, [a.attempt for a in welcome.wanted.assignments]) == ("a", [1])
    assert bench.nodes_of(job) == ["a"]


def test_nothing_from_an_older_epoch_counts(cluster_of):
    bench = cluster_of("a", "b")
    job, old = bench.submit(), bench.state.nodes["a"].epoch
    bench.join("a")
    bench.silence("a", 1000, epoch=old)
    bench.report("a", epoch=old, leaving=True)

    assert (bench.node("a").state, bench.nodes_of(job)) == ("busy", ["a"])
    assert bench.sent[-1] == ("a", Rejoin(epoch=old))


def test_a_node_that_can_send_but_not_receive_fails_however_often_it_joins(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit()
    bench.join("a", run=OTHER)
    epoch, (_, welcome) = bench.state.nodes["a"].epoch, bench.sent[-1]
    bench.join("a", run=OTHER)
    assert bench.sent[-1] == ("a", welcome)
    bench.silence("a", 5, epoch=epoch)

    assert bench.nodes_of(job) == ["b"]


def test_another_agent_gets_a_name_only_once_nothing_can_run_under_it(cluster_of):
    bench = cluster_of("a")
    bench.submit(grace="60s")

    def answer():
        bench.join("a", identity=OTHER)
        return next(m for _, m in reversed(bench.sent) if isinstance(m, Refusal | Welcome))

    assert answer().name_in_use
    bench.silence("a", 10)
    assert not answer().name_in_use
    bench.silence("a", 60)
    assert isinstance(answer(), Welcome)


def test_a_drain_waits_for_the_work_and_outlasts_a_rejoin(cluster_of):
    bench = cluster_of("a")
    job, waiting = bench.submit(), bench.submit()
    assert bench.ask("drain", node="a", reason="new disk").state == "draining"
    bench.wait(10_000)
    assert not bench.attempt(job).stopping

    bench.end(job)
    bench.join("a")
    assert (bench.node("a").state, bench.node("a").reason) == ("maintenance", "new disk")
    bench.ask("resume", node="a")
    assert bench.nodes_of(waiting) == ["a"]


def test_a_drain_evicts_at_its_deadline_even_after_a_restart(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit()
    bench.ask("drain", node="a", deadline="1m")
    bench.restart()
    bench.wait(59)
    assert not bench.attempt(job).stopping
    bench.wait(1)
    bench.obey_stop(job)

    assert bench.nodes_of(job) == ["b"]


def test_only_a_failed_node_can_be_removed_and_one_that_stays_gone_is_forgotten(cluster_of):
    bench = cluster_of("a", "b")
    with pytest.raises(VoleryError, match="is alive"):
        bench.ask("remove", node="a")
    bench.silence("a", 5)
    bench.silence("b", 5)
    bench.ask("remove", node="a")
    assert [node.name for node in bench.ask("nodes").nodes] == ["b"]

    bench.wait(86_401)
    assert bench.ask("nodes").nodes == []


def test_a_set_that_is_not_acknowledged_is_sent_again_whole(cluster_of):
    bench = cluster_of("a")
    bench.submit()
    change = bench.sent[-1][1]
    bench.wait(1)
    whole = bench.sent[-1][1]
    assert isinstance(whole, Wanted)
    assert (change.base is not None, whole.base) == (True, None)
    assert whole.assignments == change.assignments

    bench.report("a")
    bench.sent.clear()
    bench.wait(10)
    assert bench.sent == []


def test_resends_slow_down_and_a_late_answer_to_the_first_copy_ends_them(cluster_of):
    def seconds_with_a_resend(count):
        for second in range(1, count + 1):
            bench.sent.clear()
            bench.submit(gpus=1)  # The log moves on, though not for this node.
            bench.wait(1)
            yield from [second] * bool(bench.sent)

    bench = cluster_of("a")
    bench.report("a")
    bench.submit()
    first = bench.sent[-1][1]
    assert list(seconds_with_a_resend(12)) == [1, 3, 7, 11]

    late = StatusReport(epoch=first.epoch, number=10**6, version=first.version, ranks=[])
    bench.scheduler.on_report("a", late)
    assert list(seconds_with_a_resend(12)) == []


@pytest.mark.parametrize("is_backup", [True, False])
def test_a_log_that_was_rewound_skips_ids_and_waits_for_every_node(cluster_of, is_backup):
    bench = cluster_of("a", "b")
    saved = snapshot.dump(bench.state)
    forgotten = bench.submit()
    head = bench.state.head
    state, bench.standby = snapshot.load(saved), snapshot.load(saved)
    if is_backup:
        state.head.lineage = ""
    bench.now += 600
    bench.elect(state, HighWaterMark(head.lineage, head.position, head.last_job))

    job = bench.submit()
    assert job > forgotten
    assert "2 node(s) have yet to rejoin" in bench.status(job).reason
    bench.join("a")
    bench.report("a", clearing=True)
    bench.silence("b", 60)
    assert bench.nodes_of(job) == []
    bench.report("a", clearing=False)
    assert bench.nodes_of(job) == ["a"]


def test_a_slow_node_is_not_sent_a_jobs_descriptor_again_until_it_asks():
    def descriptors():
        return sum(isinstance(message, JobDescriptor) for _, message in bench.sent)

    bench = Bench("a")
    bench.report("a")
    bench.submit()
    for _ in range(10):
        bench.wait(5)
    assert descriptors() == 1

    node, position = bench.state.nodes["a"], bench.state.head.position
    asking = StatusReport(epoch=node.epoch, number=10**6, version=position, needs_all=True)
    bench.scheduler.on_report("a", asking)
    bench.flush()
    assert descriptors() == 2


def test_a_task_that_did_not_fit_on_a_nodes_disk_tries_another_and_blames_neither():
    bench = Bench("a", "b", cpus=2)
    [first] = bench.nodes_of(job := bench.submit(retries=0))

    bench.end(job, cause=Cause.NODE_FAULT, code=None, detail="its disk is too small")
    assert bench.nodes_of(job) == sorted({"a", "b"} - {first})
    bench.finish(job)

    assert (
        bench.status(job).attempts[0].reason
        == f"node {first} could not run it: its disk is too small"
    )
    assert bench.state.nodes[first].strikes == 0

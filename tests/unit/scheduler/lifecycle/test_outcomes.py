"""Whether a task runs again after an attempt, and whether that uses a retry or a requeue."""

import pytest

from volery.messages.protocol import Cause, RankEnd, RankReport


def lose(bench, node):
    bench.silence(node, 5)
    bench.join(node)


def test_by_default_a_failure_is_final(cluster_of):
    bench = cluster_of("a")
    job = bench.submit()
    bench.end(job, code=3)

    status = bench.status(job)
    assert (status.state, status.exit_code, status.reason) == ("failed", 3, "exited with code 3")


def test_retries_back_off_and_run_out(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(retries=2)
    for backoff_s in (1, 2):
        bench.end(job, code=1)
        bench.wait(backoff_s - 0.25)
        assert bench.status(job).reason == "exited with code 1; trying again in 250 ms"
        bench.wait(0.25)
    bench.end(job, code=1)

    assert bench.status(job).reason == "exited with code 1; all 3 tries failed"


def test_a_retry_waits_a_while_for_another_node_and_then_takes_its_own(cluster_of):
    bench = cluster_of("a", "b")
    job, other = bench.submit(retries=2), bench.submit()
    bench.end(job, code=1)
    bench.wait(10)
    assert bench.nodes_of(job) == []
    bench.wait(25)
    assert bench.nodes_of(job) == ["a"]

    bench.end(job, code=1)
    bench.end(other)
    bench.wait(2)
    assert bench.nodes_of(job) == ["b"]


def test_lost_nodes_spend_their_own_budget_and_stop_at_it(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(retries=0)
    for attempt in range(1, 7):
        assert bench.attempt(job).number == attempt
        lose(bench, "a")

    status = bench.status(job)
    assert status.state == "failed"
    assert status.reason == (
        "node a was lost: silent for 5 s; that makes 6 faults of nodes, and the job allows 5"
    )


def test_a_lost_node_spends_no_retry(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(retries=1)
    lose(bench, "a")
    bench.end(job, code=1)
    bench.wait(1)

    assert bench.attempt(job).number == 3


def test_eviction_spends_nothing(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(requeues=1)
    for _ in range(10):
        bench.ask("drain", node="a", deadline=0)
        bench.obey_stop(job)
        bench.ask("resume", node="a")
    bench.end(job)

    assert bench.status(job).state == "completed"


@pytest.mark.parametrize("is_evicted", [False, True])
def test_without_requeue_nothing_starts_a_job_twice(cluster_of, is_evicted):
    bench = cluster_of("a", "b")
    job = bench.submit(requeues=0)
    if is_evicted:
        bench.ask("drain", node="a", deadline=0)
        bench.obey_stop(job)
    else:
        bench.silence("a", 5)

    assert bench.status(job).state == "failed"
    assert "node a" in bench.status(job).reason


def test_a_task_that_was_never_started_may_move_even_without_requeue(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(requeues=0)
    bench.end(job, code=None, cause=Cause.RETURNED)

    assert bench.nodes_of(job) == ["b"]


def test_a_failure_after_a_pause_counts_as_a_lost_node(cluster_of):
    bench = cluster_of("a")
    job = bench.submit()
    bench.end(job, code=1, was_paused=True)

    assert bench.attempt(job).number == 2


def test_a_replaced_attempt_cannot_finish_the_job(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit()
    late = RankReport(key=bench.attempt(job).key(0), end=RankEnd(cause=Cause.EXIT, exit_code=0))
    lose(bench, "a")
    bench.report("a", late)

    assert (bench.status(job).state, bench.nodes_of(job)) == ("scheduled", ["b"])


def test_a_node_cannot_end_another_nodes_rank(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit()
    end = RankEnd(cause=Cause.EXIT, exit_code=0)
    bench.report("b", RankReport(key=bench.attempt(job).key(0), end=end))

    assert bench.status(job).state == "scheduled"


def test_a_failing_rank_stops_its_gang_and_is_named(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    bench.end(job, rank=1, code=7)
    assert not bench.status(job).state.ended
    bench.obey_stop(job, rank=0)

    status = bench.status(job)
    assert (status.state, status.exit_code) == ("failed", 7)
    assert status.reason == "rank 1: exited with code 7"


def test_a_rank_that_fails_because_its_peer_has_gone_is_not_charged(cluster_of):
    bench = cluster_of("a", "b", "c")
    job = bench.submit(nodes=2)
    gone = bench.nodes_of(job)[1]
    bench.end(job, rank=0, code=1)
    assert bench.attempt(job).number == 1
    bench.silence(gone, 5)

    assert bench.attempt(job).number == 2
    assert gone not in bench.nodes_of(job)


def test_a_rank_that_fails_while_its_peer_is_late_is_not_charged(cluster_of):
    bench = cluster_of("a", "b", "c")
    job = bench.submit(nodes=2)
    bench.silence(bench.nodes_of(job)[1], 2.5)
    bench.end(job, rank=0, code=1)
    bench.obey_stop(job, rank=1)

    assert bench.attempt(job).number == 2


def run_array(bench, job, fails_on):
    """A node that fails answers at once, and so sees far more tasks than one that works."""
    while not bench.status(job).state.ended:
        for _ in range(20):
            for attempt in [a for a in bench.running() if a.ranks[0].node in fails_on]:
                bench.end(job, attempt.task, code=1)
        for attempt in [a for a in bench.running() if a.ranks[0].node not in fails_on]:
            bench.end(job, attempt.task)
        bench.wait(0.2)


def test_a_node_that_fails_what_others_complete_is_quarantined_until_resumed(cluster_of):
    bench = cluster_of("a", "b", "c", "d")
    job = bench.submit(array="1-1000", retries=2)
    run_array(bench, job, fails_on={"c"})

    assert bench.status(job).tasks["completed"] == 1000
    assert [n.name for n in bench.ask("nodes").nodes if n.state == "maintenance"] == ["c"]
    assert "failed here and completed elsewhere" in bench.node("c").reason
    assert bench.ask("resume", node="c").state == "available"


def test_a_job_that_fails_everywhere_quarantines_nobody(cluster_of):
    bench = cluster_of("a", "b", "c", "d")
    job = bench.submit(array="1-100", retries=2)
    run_array(bench, job, fails_on=set("abcd"))

    assert bench.status(job).reason.startswith("100 of 100 tasks failed: exited with code 1")
    assert {node.state for node in bench.ask("nodes").nodes} == {"available"}

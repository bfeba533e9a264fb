import pytest

from volery import Topology, VoleryError
from volery.messages.protocol import (
    Cause,
    Commit,
    RankEnd,
    RankProgress,
    RankReady,
    Rendezvous,
    Storing,
    Wanted,
)
from volery_services.scheduler.lifecycle import checkpoints


def ready(bench, job, rank):
    bench.tell(
        job, rank=rank, start=None, ready=RankReady(port=7000 + rank, master_port=8000 + rank)
    )


def rendezvous_sent(bench):
    return [(node, message) for node, message in bench.sent if isinstance(message, Rendezvous)]


def commit(bench, job, rank, number, attempt=None):
    attempt = attempt or bench.attempt(job)
    request = Commit(
        token=attempt.token, rank=rank, number=number, ref=f"{attempt.number}.{number}.{rank}"
    )
    answer = checkpoints.commit(bench.scheduler.ledger, attempt.ranks[rank].node, request)
    bench.flush()
    return answer


def restored(bench, job):
    """Return the checkpoint that each rank of the current attempt was told to restore."""
    told = (a for _, m in bench.sent if isinstance(m, Wanted) for a in m.assignments)
    refs = {a.rank: a.checkpoint for a in told if a.token == bench.attempt(job).token}
    return [refs[rank] for rank in sorted(refs)]


def lose(bench, job):
    for rank in range(len(bench.attempt(job).ranks)):
        bench.end(job, rank=rank, cause=Cause.LOST)


def test_a_gang_gets_its_rendezvous_once_every_rank_is_ready_and_again_by_a_new_leader(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2, packages="numpy")
    ready(bench, job, 1)
    assert not rendezvous_sent(bench)
    assert bench.status(job).reason == (
        "starting on 2 nodes; getting its packages; rank 0, on node a, is not ready"
    )
    ready(bench, job, 0)
    (_, rendezvous), _ = rendezvous_sent(bench)
    assert [(peer.node, peer.port) for peer in rendezvous.peers] == [("a", 7000), ("b", 7001)]
    assert rendezvous.master_port == 8000

    bench.tell(job, rank=0)
    bench.sent.clear()
    bench.restart()
    assert rendezvous_sent(bench) == [("b", rendezvous)]


def test_the_links_of_a_rendezvous_cross_between_racks_once(cluster_of):
    hosts = ["a1", "b1", "a2", "b2", "unmeasured"]
    rows = [[0 if x == y else 50 if x[0] == y[0] else 900 for y in hosts[:4]] for x in hosts[:4]]
    bench = cluster_of(*hosts)
    bench.scheduler.placer.searches.topology = Topology.from_matrix(rows, hosts[:4])
    job = bench.submit(nodes=5)
    for rank in range(5):
        ready(bench, job, rank)

    links = bench.attempt(job).rendezvous.links
    assert sorted(link.rtt_us or -1 for link in links) == [-1, 50, 50, 900]
    assert {host for link in links for host in link[:2]} == set(hosts)


def test_a_gang_whose_rendezvous_the_log_has_lost_starts_afresh(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    bench.tell(job, rank=0)
    ready(bench, job, 1)

    assert bench.attempt(job).stopping.reason == "the log was restored as it started"


def test_two_gangs_never_hold_half_of_their_nodes_each(cluster_of):
    bench = cluster_of("a", "b", "c")
    blockers = bench.submit(array="0-2")
    first, second = bench.submit(nodes=2), bench.submit("bob", nodes=2)
    for task in range(3):
        bench.end(blockers, task)
        assert sorted(map(len, (bench.nodes_of(first), bench.nodes_of(second)))) in ([0, 0], [0, 2])
    for _ in range(2):
        (attempt,) = bench.running()
        bench.finish(attempt.job)


@pytest.mark.parametrize(("code", "state"), [(0, "completed"), (3, "failed")])
def test_with_launch_first_rank_0_decides(cluster_of, code, state):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2, launch="first")
    bench.end(job, rank=0, code=code)
    bench.obey_stop(job, rank=1)

    assert (bench.status(job).state, bench.status(job).exit_code) == (state, code)


def test_a_checkpoint_counts_once_every_rank_has_committed_it(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2, checkpoint_by="all")
    assert [commit(bench, job, 0, 1).whole, commit(bench, job, 0, 2).whole] == [0, 0]
    answer = commit(bench, job, 1, 1)
    assert (answer.whole, answer.kept) == (1, ["1.1.1"])
    assert commit(bench, job, 0, 2).kept == ["1.1.0", "1.2.0"]
    lose(bench, job)

    assert restored(bench, job) == ["1.1.0", "1.1.1"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"checkpoint_by": "first"}, "1.1.0"),
        ({"launch": "first"}, "1.1.0"),
        ({"launch": "first", "checkpoint_by": "all"}, None),
    ],
)
def test_where_rank_0_alone_commits_all_ranks_get_its_checkpoint(cluster_of, spec, expected):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2, **spec)
    commit(bench, job, 0, 1)
    commit(bench, job, 1, 2)
    lose(bench, job)

    assert restored(bench, job) == [expected, expected]


def test_a_superseded_attempt_cannot_commit(cluster_of):
    bench = cluster_of("a")
    old = bench.attempt(job := bench.submit())
    lose(bench, job)
    with pytest.raises(VoleryError, match="superseded"):
        commit(bench, job, 0, 1, old)


def test_a_rank_cannot_run_ahead_of_the_others_without_bound(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2, checkpoint_by="all")
    for number in range(1, 17):
        commit(bench, job, 0, number)
    with pytest.raises(VoleryError, match="16 checkpoints ahead"):
        commit(bench, job, 0, 17)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_at_no_cost(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(requeues=1)
    for number in (1, 2, 3):
        commit(bench, job, 0, number)
    lose(bench, job)
    for expected in ("1.3.0", "1.2.0"):
        assert restored(bench, job) == [expected]
        bench.end(job, cause=Cause.BAD_CHECKPOINT, code=None)

    assert restored(bench, job) == [None]


def test_a_retry_goes_on_from_the_checkpoint_and_completing_keeps_only_the_last(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(time="1m")
    commit(bench, job, 0, 1)
    bench.end(job, cause=Cause.TIME_LIMIT, code=143)
    bench.ask("retry", id=job)
    assert restored(bench, job) == ["1.1.0"]

    commit(bench, job, 0, 1)
    bench.end(job)
    assert bench.state.jobs[job].checkpoints == {0: [["2.1.0"]]}


def test_a_second_commit_waits_for_the_other_ranks_first(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    commit(bench, job, 0, 1)
    with pytest.raises(VoleryError) as held:
        commit(bench, job, 0, 2)
    assert held.value.code == "rate_limited"

    commit(bench, job, 1, 1)
    bench.wait(3600)

    assert [commit(bench, job, 0, number).whole for number in (2, 3, 4)] == [1, 1, 1]


def test_a_gang_whose_other_rank_ended_without_a_commit_fails_and_names_the_remedy(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    commit(bench, job, 0, 1)
    bench.end(job, rank=1)

    with pytest.raises(VoleryError, match="--checkpoint-by first"):
        commit(bench, job, 0, 2)
    bench.obey_stop(job, rank=0)

    assert bench.status(job).state == "failed"
    assert "--checkpoint-by first" in bench.status(job).reason


def test_a_second_commit_is_refused_unless_the_late_rank_is_shipping_its_first(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    commit(bench, job, 0, 1)
    bench.wait(checkpoints.FIRST_ROUND_S)
    with pytest.raises(VoleryError, match="--checkpoint-by first"):
        commit(bench, job, 0, 2)

    bench.tell(job, rank=1, progress=RankProgress(activity="saving checkpoint 1: 1 MiB of 9 MiB"))
    bench.wait(3600)

    with pytest.raises(VoleryError, match="has yet to commit"):
        commit(bench, job, 0, 2)
    assert commit(bench, job, 1, 1).whole == 1


def test_a_rank_that_has_exited_may_still_ship_its_first_commit(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    commit(bench, job, 0, 1)
    end = RankEnd(cause=Cause.EXIT, exit_code=0)
    bench.tell(job, rank=1, storing=Storing(end=end, why="they are being sent"))
    bench.wait(3600)

    with pytest.raises(VoleryError, match="has yet to commit"):
        commit(bench, job, 0, 2)


def test_a_rank_that_is_cut_off_is_not_taken_for_one_that_never_commits(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2, grace="1h")
    commit(bench, job, 0, 1)
    bench.wait(3700)
    bench.silence(bench.nodes_of(job)[1], 3)

    with pytest.raises(VoleryError, match="has yet to commit"):
        commit(bench, job, 0, 2)


def test_a_restart_from_nothing_shows_in_the_status_to_the_end(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(nodes=2)
    commit(bench, job, 0, 1)
    lose(bench, job)
    assert restored(bench, job) == [None, None]
    assert "restarted from nothing" in bench.status(job).reason

    bench.finish(job)

    status = bench.status(job)
    assert (status.state, status.attempts[-1].from_checkpoint) == ("completed", False)
    assert "restarted from nothing" in status.reason
    assert "--checkpoint-by first" in status.reason


def test_what_rank_0_alone_committed_at_the_end_can_be_fetched(cluster_of):
    bench = cluster_of("a", "b")
    commit(bench, job := bench.submit(nodes=2), 0, 1)

    bench.finish(job)

    assert bench.state.jobs[job].checkpoints == {0: [["1.1.0"]]}

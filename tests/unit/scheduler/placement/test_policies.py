import heapq
from collections import Counter

import pytest
from hypothesis import strategies as st

from tests.support.bench import Bench
from tests.unit.scheduler.sampling import for_examples
from volery import VoleryError
from volery_services.scheduler.state.policy import Policy
from volery_services.scheduler.state.rules import Rules

HOUR = 3600


def play(bench, until, run_s=60, rounds=500, each_round=lambda: None):
    """End tasks `run_s` after they start, a little apart. Returns the jobs in order of starting."""
    started, ends = {}, []
    for _ in range(rounds):
        for attempt in bench.running():
            if attempt.token not in started:
                started[attempt.token] = attempt.job
                due = bench.now + run_s * (1 - len(started) % 7 / 20)
                heapq.heappush(ends, (due, attempt.job, attempt.task))
        if until():
            return list(started.values())
        due, job, task = heapq.heappop(ends)
        each_round()
        bench.wait(due - bench.now)
        bench.finish(job, task)
    raise AssertionError(f"not within {rounds} rounds")


def test_policies_are_parts_that_combine():
    assert Policy.parse("fcfs") == Policy()
    assert Policy.parse("EASY + fair") == Policy(backfill=True, fair=True)
    with pytest.raises(VoleryError, match="'fifo' is none of fcfs"):
        Policy.parse("fifo")
    with pytest.raises(VoleryError, match="pack cannot be combined with spread"):
        Policy.parse("spread+pack")


def test_first_come_first_served_lets_nothing_pass_on_the_nodes_that_the_first_could_use(
    cluster_of,
):
    bench = cluster_of("a", "b", policy="fcfs", cpus=2, gpus=1)
    bench.submit(array="0-1", gpus=1, time="1h")
    bench.submit(memory="1T")
    bench.submit(gpus=1)
    small = bench.submit(time="1s", priority=9)
    assert not bench.nodes_of(small)

    bench.join("c")
    assert bench.nodes_of(small) == ["c"]


def test_backfill_admits_what_ends_in_time_or_fits_beside_the_reservation(cluster_of):
    bench = cluster_of("a", policy="easy", cpus=10)
    first = bench.submit(cpus=6, time="1h")
    wide = bench.submit(cpus=8, time="1h")
    too_wide, beside, too_many = (bench.submit(cpus=cpus, time="2h") for cpus in (3, 2, 1))
    in_time, endless = bench.submit(time="1h"), bench.submit()

    assert {a.job for a in bench.running()} == {first, beside, in_time}
    assert bench.status(endless).reason == "waiting for room (nodes: 1 reserved for job 2)"
    bench.end(in_time)
    bench.end(first)
    assert {a.job for a in bench.running()} == {beside, wide}
    assert not any(map(bench.nodes_of, (too_wide, too_many)))


def test_a_job_that_waits_for_gpus_leaves_the_cpus_to_others(cluster_of):
    bench = cluster_of("a", policy="easy", cpus=4, gpus=1)
    bench.submit(array="0-1", gpus=1)

    assert bench.status(bench.submit(array="0-9")).tasks["scheduled"] == 2


def test_waiting_for_one_kind_of_node_does_not_use_up_the_only_reservation(cluster_of):
    bench = cluster_of("cpu", policy="easy", cpus=2)
    bench.join("gpu", gpus=1)
    bench.submit(array="0-1", gpus=1)
    bench.submit()
    wide = bench.submit(cpus=2)

    assert (
        bench.status(bench.submit()).reason
        == f"waiting for room (nodes: 1 reserved for job {wide}, 1 busy)"
    )


@pytest.mark.parametrize("time", [None, "2m"])
@pytest.mark.parametrize("flood", ["alice", "bob"])
@pytest.mark.parametrize("wide", [{"nodes": 4}, {"cpus": 2}, {"exclusive": True}, {"ranks": 8}])
def test_a_wide_job_never_starves(cluster_of, wide, flood, time):
    bench = cluster_of("a", "b", "c", "d", cpus=2)
    for _ in range(9):
        bench.submit(flood, time=time)
    job = bench.submit(time=time, **wide)
    order = play(
        bench, lambda: bench.nodes_of(job), each_round=lambda: bench.submit(flood, time=time)
    )

    virtual_time = 8 if time else 1
    assert len(order) <= 9 + 8 * (virtual_time + 3)


def test_a_wide_job_does_not_wait_for_a_task_that_has_run_for_weeks(cluster_of):
    bench = cluster_of("a", "b", cpus=4)
    notebook = bench.submit("carol")
    bench.wait(500 * HOUR)
    small = bench.submit("bob", array="0-999")
    wide = bench.submit(cpus=4)
    for _ in range(30):
        bench.wait(10)
        if not bench.nodes_of(wide):
            bench.end(small, min(bench.state.jobs[small].running))

    assert {*bench.nodes_of(wide), *bench.nodes_of(notebook)} == {"a", "b"}


def test_a_reservation_moves_on_from_a_task_that_turns_out_never_to_end(cluster_of):
    bench = cluster_of("a", "b", policy="easy", cpus=2)
    older = bench.submit(array="0-1", near="b")
    bench.wait(5)
    bench.end(older, 1)
    notebook = bench.submit("carol", near="a")
    wide = bench.submit(cpus=2)
    small = bench.submit("bob", array="0-999")
    bench.end(older, 0)
    for _ in range(20):
        bench.wait(5)
        if running := bench.state.jobs[small].running:
            bench.end(small, min(running))

    assert (bench.nodes_of(notebook), bench.nodes_of(wide)) == (["a"], ["b"])


@pytest.mark.parametrize("cpus", [1, 2, 8])
@pytest.mark.parametrize("age_h", [0, 100])
@pytest.mark.parametrize("as_array", [True, False])
def test_a_flood_does_not_hold_up_a_colleague(cluster_of, as_array, age_h, cpus):
    bench = cluster_of("a", cpus=cpus)
    for number in range(1 if as_array else 60):
        bench.submit(array="1-1000000" if as_array else None, memory=number)
    bench.wait(age_h * HOUR)
    play(bench, lambda: sum(job.table.ended for job in bench.state.jobs.values()) >= 20)
    colleague = bench.submit("bob", time="10h")

    assert len(play(bench, lambda: bench.nodes_of(colleague))) - cpus <= 5


def test_nor_does_an_overdue_flood_take_back_the_node_that_is_reserved_for_a_colleague(cluster_of):
    bench = cluster_of("a", "b", cpus=4)
    for _ in range(300):
        bench.submit()
    play(bench, lambda: len(bench.state.ended) >= 80)
    colleague = bench.submit("bob", cpus=4)

    assert len(play(bench, lambda: bench.nodes_of(colleague))) <= 3 * 8


def test_nor_do_two_floods_that_are_long_overdue(cluster_of):
    bench = cluster_of("a", cpus=2)
    for user in ["alice", "bob"] * 40:
        bench.submit(user)
    play(bench, lambda: len(bench.state.ended) >= 30)
    colleague = bench.submit("carol")

    assert len(play(bench, lambda: bench.nodes_of(colleague))) - 2 <= 5


@pytest.mark.parametrize(("shares", "expected"), [({}, (6, 6)), ({"bob": 2}, (4, 8))])
def test_two_floods_settle_on_their_shares(cluster_of, shares, expected):
    bench = cluster_of("a", "b", "c", cpus=4, rules=Rules(shares=shares))
    alices, bobs = bench.submit(array="1-9999"), bench.submit("bob", array="1-999")
    play(bench, lambda: bench.state.jobs[bobs].table.ended >= 30)

    assert (len(bench.state.jobs[alices].running), len(bench.state.jobs[bobs].running)) == expected


def test_past_use_counts_against_a_user_and_fades(cluster_of):
    bench = cluster_of("a", policy="fair")
    for user, hours, idle_hours in (("alice", 10, 5 * 24), ("bob", 1, 0)):
        job = bench.submit(user)
        bench.wait(hours * HOUR)
        bench.end(job)
        bench.wait(idle_hours * HOUR)
    blocker = bench.submit("dave")
    bobs, alices, carols = (bench.submit(user) for user in ("bob", "alice", "carol"))
    bench.restart()

    assert play(bench, lambda: bench.nodes_of(bobs)) == [blocker, carols, alices, bobs]


def test_a_gpu_counts_for_the_cpus_that_it_leaves_idle(cluster_of):
    bench = cluster_of("a", cpus=64, gpus=4)
    bench.submit(gpus=2)

    assert bench.state.usage_of("alice").held == 32


def test_less_work_goes_first_even_before_ones_own_array(cluster_of):
    bench = cluster_of("a")
    sweep = bench.submit(array="1-100", time="1m")
    long, short = bench.submit("alice", time="1h"), bench.submit("alice", time="5m")

    assert play(bench, lambda: bench.nodes_of(long)) == [sweep, short, long]


def test_a_job_with_no_time_limit_backfills_on_a_guess_only_where_the_reservation_is_one(
    cluster_of,
):
    for time, may_pass in ((None, True), ("1h", False)):
        bench = cluster_of("a", cpus=2)
        bench.end(bench.submit("bob"))
        bench.submit(time=time)
        bench.wait(600)
        bench.submit(cpus=2, priority=1)

        assert bool(bench.nodes_of(bench.submit("bob"))) is may_pass


def test_priority_goes_first_and_waiting_catches_up_with_it(cluster_of):
    bench = cluster_of("a", policy="priority")
    blocker, aged = bench.submit(), bench.submit(priority=-1)
    bench.wait(3 * HOUR)
    plain, high = bench.submit(), bench.submit(priority=2)

    assert play(bench, lambda: bench.nodes_of(plain)) == [blocker, aged, high, plain]


def stopping(bench):
    return sorted((a.job, a.task) for a in bench.running() if a.stopping)


def test_only_preemptible_tasks_of_lower_priority_are_evicted_and_no_more_than_needed(cluster_of):
    bench = cluster_of("a", cpus=5)
    bench.submit(priority=-9)
    bench.submit(priority=5, preemptible=True)
    old = bench.submit(preemptible=True)
    bench.wait(60)
    young, lowest = bench.submit(preemptible=True), bench.submit(priority=-1, preemptible=True)
    urgent = bench.submit("bob", priority=5, cpus=2)
    bench.wait(5)
    assert stopping(bench) == [(young, 0), (lowest, 0)]

    bench.obey_stop(young)
    bench.wait(5)
    bench.obey_stop(lowest)
    assert bench.nodes_of(urgent)
    assert bench.status(young).reason.startswith(f"preempted by job {urgent}; waiting for room")
    assert not bench.attempt(old).stopping

    bench.end(urgent)
    assert (bench.attempt(young).number, bench.attempt(lowest).number) == (2, 2)


def test_nothing_is_evicted_unless_that_makes_room(cluster_of):
    bench = cluster_of("a", cpus=3, gpus=1)
    bench.submit(gpus=1)
    bench.submit(array="0-1", preemptible=True)
    bench.submit(priority=1, gpus=1)
    bench.submit(priority=1, cpus=3)
    bench.wait(5)

    assert stopping(bench) == []


@pytest.mark.parametrize(
    ("urgent", "evicted"),
    [({"array": "0-2"}, 3), ({"nodes": 2, "cpus": 2}, 4), ({"exclusive": True}, 2)],
)
def test_room_is_made_for_a_whole_array_or_gang_at_once(cluster_of, urgent, evicted):
    bench = cluster_of("a", "b", "c", cpus=2)
    low = bench.submit(array="0-99", preemptible=True)
    bench.wait(100 * HOUR)
    job = bench.submit(priority=1, **urgent)
    bench.wait(5)
    assert len(stopping(bench)) == evicted
    for _, task in stopping(bench):
        bench.obey_stop(low, task)
        bench.wait(5)

    assert (bench.status(job).tasks["queued"], stopping(bench)) == (0, [])


@pytest.mark.parametrize(
    "urgent", [{"cpus": 2, "array": "0-3"}, {"ranks": 8}, {"nodes": 2, "cpus": 4}]
)
@pytest.mark.parametrize("time", [None, "1m"])
def test_the_evicted_do_not_take_back_room_that_is_still_being_made(cluster_of, urgent, time):
    bench = cluster_of("a", "b", "c", cpus=4)
    low = bench.submit(array="0-999", preemptible=True, time=time)
    job = bench.submit("bob", priority=1, **urgent)
    for _ in range(8):
        bench.obey_stop(*stopping(bench)[0])
        bench.wait(0.6)

    assert (bench.status(job).tasks["queued"], stopping(bench)) == (0, [])
    assert len(bench.state.jobs[low].running) == 4


def test_a_gang_that_is_evicted_makes_room_on_all_its_nodes(cluster_of):
    bench = cluster_of("a", "b", "c")
    gang = bench.submit(nodes=2, priority=-1, preemptible=True)
    bench.submit(preemptible=True)
    bench.submit(array="0-1", priority=1)

    assert stopping(bench) == [(gang, 0)]


def test_a_job_ages_although_a_preemptible_one_like_it_does_not(cluster_of):
    bench = cluster_of("a")
    bench.submit("bob", array="0-999", priority=1)
    bench.submit(preemptible=True)
    plain = bench.submit()

    assert len(play(bench, lambda: bench.nodes_of(plain), run_s=HOUR)) < 10


def test_a_policy_without_preempt_evicts_nothing(cluster_of):
    bench = cluster_of("a", policy="priority")
    bench.submit(preemptible=True)
    bench.submit(priority=1)

    assert stopping(bench) == []


PARTS = ["priority", "preempt", "fair", "short", "backfill", "pack"]
jobs = st.fixed_dictionaries(
    {"user": st.sampled_from(["alice", "bob"]), "cpus": st.sampled_from([0.5, 1, 2])},
    optional={
        "gpus": st.integers(0, 2),
        "ranks": st.integers(1, 4),
        "exclusive": st.booleans(),
        "array": st.sampled_from(["0-2", "0-3%2"]),
        "time": st.sampled_from(["1m", "1h"]),
        "priority": st.integers(-1, 1),
        "preemptible": st.booleans(),
    },
)


@for_examples(
    st.sets(st.sampled_from(PARTS)),
    st.lists(jobs, max_size=10),
    st.randoms(use_true_random=False),
    quick=30,
    full=120,
)
def test_under_any_policy_no_node_is_overfull_and_all_that_fits_ends(parts, specs, random):
    bench = Bench("a1", "a2", host="a", policy="+".join(["fcfs", *parts]), cpus=2)
    bench.join("g", cpus=4, gpus=2)
    ids = [bench.submit(**spec) for spec in specs]
    while running := bench.running():
        used, guests = Counter(), {}
        for attempt in running:
            spec = bench.state.jobs[attempt.job].spec
            for rank in attempt.ranks:
                used.update({(rank.node, "cpus"): spec.cpus, (rank.node, "gpus"): spec.gpus})
                guests.setdefault(rank.host, {})[attempt.token] = spec.exclusive
        assert used <= Counter(
            {("a1", "cpus"): 2, ("a2", "cpus"): 2, ("g", "cpus"): 4, ("g", "gpus"): 2}
        )
        assert all(len(here) == 1 or not any(here.values()) for here in guests.values())
        bench.ask("why", id=random.choice(ids))
        attempt = random.choice(running)
        for rank in range(len(attempt.ranks)):
            (bench.obey_stop if attempt.stopping else bench.end)(attempt.job, attempt.task, rank)
        bench.wait(random.choice([0, 30]))
        if random.random() < 0.1:
            bench.restart()

    for status in map(bench.status, ids):
        assert (
            status.state == "completed" or "no room even if all other jobs ended" in status.reason
        )
    bench.check()

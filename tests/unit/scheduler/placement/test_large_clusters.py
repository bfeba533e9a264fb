"""With many nodes open, placing takes short cuts. They must change no answer that matters."""

import random
from collections import Counter

import pytest

from tests.support.bench import Bench
from tests.unit.scheduler.sampling import for_seeds

NODES = [f"n{number:03}" for number in range(200)]


def ranks_by_node(bench):
    return Counter(rank.node for attempt in bench.running() for rank in attempt.ranks)


@pytest.mark.parametrize(("policy", "ranks"), [("spread", [1] * 200), ("pack", [4] * 50)])
def test_tasks_are_still_spread_or_packed(policy, ranks):
    bench = Bench(*NODES, cpus=4, policy=policy)
    bench.submit(array="1-200")
    assert list(ranks_by_node(bench).values()) == ranks


def test_a_limit_on_running_tasks_is_kept_exactly():
    bench = Bench(*NODES, cpus=4)
    for most in range(1, 10):
        job = bench.submit(array="1-200", max_running=most)
        assert len(bench.state.jobs[job].running) == most


def test_users_who_wait_together_get_equal_parts_and_priority_goes_first():
    bench = Bench(*NODES, cpus=4)
    with bench.in_one_batch():
        users = {user: bench.submit(user, array="1-1000") for user in ("bob", "carol")}
        urgent = bench.submit(array="1-200", priority=1)

    assert len(bench.state.jobs[urgent].running) == 200
    assert all(abs(len(bench.state.jobs[job].running) - 300) <= 4 for job in users.values())


@for_seeds(quick=1, full=5)
def test_no_task_waits_while_a_node_has_room_for_it(seed):
    chance = random.Random(seed)
    bench = Bench(*NODES, cpus=4)
    for _ in range(12):
        with bench.in_one_batch():
            for _ in range(5):
                size = f"1-{chance.randint(1, 60)}"
                bench.submit(chance.choice(["alice", "bob"]), array=size, cpus=1)
            for attempt in chance.sample(bench.running(), len(bench.running()) // 8):
                bench.finish(attempt.job, attempt.task)
        queued = sum(job.startable for job in bench.state.jobs.values())
        assert max(ranks_by_node(bench).values()) <= 4
        assert not queued or ranks_by_node(bench).total() == 4 * len(NODES)
    assert queued
    bench.check()

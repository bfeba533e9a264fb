import pytest

from tests.support.bench import Bench
from volery.messages.protocol import Cause, RankEnd, RankReport

DONE = RankEnd(cause=Cause.EXIT, exit_code=0)
GIVEN_BACK = RankEnd(cause=Cause.RETURNED, detail="its turn did not come")


@pytest.fixture
def bench():
    yield (bench := Bench("a"))
    bench.check()


def allocated(bench, job):
    return [attempt.task for attempt in bench.state.jobs[job].allocated()]


def prefetched(bench, job):
    return [a.task for a in bench.state.jobs[job].running.values() if a.allocated_at is None]


def counts(bench, job):
    return {state: count for state, count in bench.status(job).tasks.items() if count}


def finish_one(bench, job, took_s=0.01):
    bench.tell(job, allocated(bench, job)[0], end=DONE, took_s=took_s)


def test_a_prefetch_queue_holds_a_tenth_of_a_second_of_work_and_takes_no_room(bench):
    job = bench.submit(array="1-1000")
    assert prefetched(bench, job) == []
    finish_one(bench, job, took_s=0.01)
    assert (allocated(bench, job), prefetched(bench, job)) == ([2], list(range(3, 13)))
    assert bench.node("a").cpus_used == 1
    assert counts(bench, job) == {"completed": 1, "scheduled": 1, "queued": 998}


@pytest.mark.parametrize(
    ("fields", "took_s"),
    [
        ({}, 0.2),
        ({"max_running": 1}, 0.001),
        ({"max_fails": 3}, 0.001),
        ({"preemptible": True}, 0.001),
        ({"requeues": 0}, 0.001),
        ({"exclusive": True}, 0.001),
    ],
)
def test_slow_tasks_and_those_that_the_scheduler_must_watch_are_not_prefetched(
    bench, fields, took_s
):
    job = bench.submit(array="1-1000", **fields)
    finish_one(bench, job, took_s)
    assert (allocated(bench, job), prefetched(bench, job)) == ([2], [])


@pytest.mark.parametrize("rival", [{"priority": 1}, {"user": "bob"}])
def test_a_job_that_goes_first_waits_only_for_the_tasks_already_prefetched(bench, rival):
    job = bench.submit(array="1-1000")
    finish_one(bench, job)
    bench.wait(1)
    urgent, ahead = bench.submit(**rival), len(prefetched(bench, job))
    for _ in range(1 + ahead):
        assert not bench.attempt(urgent)
        finish_one(bench, job)
    assert bench.nodes_of(urgent) == ["a"]


def test_a_rival_that_could_not_use_the_node_does_not_stop_prefetching(bench):
    bench.join("big", cpus=2)
    bench.submit(cpus=2)
    job = bench.submit(array="1-1000")
    bench.submit(cpus=2, priority=1)
    finish_one(bench, job)
    assert len(prefetched(bench, job)) == 10


def test_prefetch_queues_shrink_as_the_job_runs_out_so_that_no_node_idles_beside_a_backlog(bench):
    bench.join("b")
    job = bench.submit(array="1-200")
    while tasks := allocated(bench, job):
        for task in tasks:
            bench.tell(job, task, end=DONE, took_s=0.001)
        assert len(allocated(bench, job)) == 2 or len(prefetched(bench, job)) <= 1
    assert counts(bench, job) == {"completed": 200}


def test_a_task_that_is_returned_has_used_no_attempt(bench):
    job = bench.submit(array="1-1000")
    finish_one(bench, job)
    returned = [bench.attempt(job, task).key(0) for task in prefetched(bench, job)]
    bench.report("a", *(RankReport(key=key, end=GIVEN_BACK) for key in returned))
    assert prefetched(bench, job) == []
    bench.join("b")
    assert (bench.nodes_of(job, 3), bench.attempt(job, 3).number) == (["b"], 1)


def test_a_cancel_stops_prefetched_tasks_too(bench):
    job = bench.submit(array="1-1000")
    finish_one(bench, job)
    bench.ask("cancel", id=job)
    for attempt in bench.running():
        bench.obey_stop(job, attempt.task)
    assert counts(bench, job) == {"completed": 1, "cancelled": 999}
    assert bench.node("a").cpus_used == 0


def test_a_prefetch_queue_outlives_a_restart_and_is_requeued_with_its_node(bench):
    job = bench.submit(array="1-1000")
    finish_one(bench, job)
    bench.restart()
    assert len(prefetched(bench, job)) == 10
    bench.wait(600)
    bench.silence("a", 600)
    assert counts(bench, job) == {"completed": 1, "queued": 999}
    bench.join("b")
    assert allocated(bench, job) == [2]


def test_a_task_that_was_only_prefetched_spends_nothing_when_its_node_is_lost(bench):
    job = bench.submit(array="1-1000", requeues=1)
    finish_one(bench, job)
    waiting = prefetched(bench, job)

    bench.silence("a", 600)

    reruns = bench.state.jobs[job].reruns
    assert [reruns[task].losses for task in waiting] == [0] * 10

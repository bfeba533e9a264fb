import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery import VoleryError
from volery.indices import Indices
from volery.messages.protocol import Cause

STORED = {"digest": "0" * 64, "count": 5}


def counts(bench, job):
    return {state: count for state, count in bench.status(job).tasks.items() if count}


def run_all(bench, job, failing=()):
    """End tasks until none runs, and return them in the order in which they were placed."""
    ran = []
    while running := list(bench.state.jobs[job].running):
        ran.append(task := running[0])
        bench.end(job, task, code=int(task in failing))
    return ran


@pytest.mark.parametrize("throttle", [{"array": "0-9%3"}, {"array": "0-9", "max_running": 3}])
def test_no_more_than_max_running_run_and_others_may_have_the_rest(cluster_of, throttle):
    bench = cluster_of("a", cpus=4)
    job, other = bench.submit(**throttle), bench.submit()
    assert bench.nodes_of(other)
    assert bench.status(job).reason == "0 of 10 tasks ended; it may run 3 at once"

    bench.end(other)
    for task in range(8):
        assert list(bench.state.jobs[job].running) == [task, task + 1, task + 2]
        bench.end(job, task)


def test_reruns_count_against_max_running_too(cluster_of):
    bench = cluster_of("a", cpus=4)
    job = bench.submit(array="0-2%1", retries=1)
    bench.end(job, 0, code=1)
    bench.wait(5)
    bench.restart()

    assert run_all(bench, job) == [1, 0, 2]


def test_past_max_fails_the_rest_are_cancelled_and_the_job_has_failed(cluster_of):
    bench = cluster_of("a", cpus=2)
    job = bench.submit(array="0-99", max_fails=1)
    bench.end(job, 0, code=3)
    assert not bench.state.jobs[job].abandoned
    bench.end(job, 1, code=3)
    bench.obey_stop(job, 2)

    status = bench.status(job)
    assert (status.state, status.exit_code) == ("failed", 3)
    assert counts(bench, job) == {"failed": 2, "cancelled": 98}
    assert (
        status.reason
        == "2 of 100 tasks failed: exited with code 3; the rest were cancelled for that"
    )


def test_failures_are_grouped_by_cause_with_their_lines(cluster_of):
    bench = cluster_of("a", cpus=8)
    job = bench.submit(each_line=["a", "b b", "c", "d"])
    for task, code in {3: 2, 2: 1, 1: 2, 0: 0}.items():
        bench.end(job, task, code=code)

    found = [
        (f.exit_code, f.count, [(t.task, t.entry) for t in f.first])
        for f in bench.status(job).failures
    ]
    assert found == [(2, 2, [(1, "b b"), (3, "d")]), (1, 1, [(2, "c")])]
    assert bench.status(job).reason == "3 of 4 tasks failed: exited with code 2, and other causes"


def test_a_stored_line_comes_from_the_node_and_only_a_few_are_kept(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(stored_lines=STORED | {"count": 30})
    for task in range(30):
        bench.end(job, task, code=1, entry=f"line {task}")

    (failures,) = bench.status(job).failures
    assert (failures.count, len(failures.first), failures.first[9].entry) == (30, 10, "line 9")


def test_endless_causes_of_failure_are_lumped_together(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="1-300")
    for task in range(1, 301):
        bench.end(job, task, code=126, cause=Cause.UNSTARTABLE, detail=f"no file {task}")

    assert counts(bench, job) == {"failed": 300}
    assert (bench.status(job).failures[0].reason, len(bench.status(job).failures)) == (
        "other causes",
        10,
    )


def test_success_is_never_among_the_other_causes(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="1-210")
    for task in range(1, 211):
        bench.end(job, task, code=task)
    bench.ask("retry", id=job)
    run_all(bench, job)

    assert bench.status(job).exit_code == 0


def test_cancelled_indices_stop_or_never_run_and_the_others_go_on(cluster_of):
    bench = cluster_of("a", cpus=2)
    job = bench.submit(array="0-18:2", retries=1)
    bench.end(job, 0, code=1)
    bench.ask("cancel", id=job, tasks="0-2,7-12")
    bench.obey_stop(job, 2)
    bench.wait(60)

    assert run_all(bench, job) == [4, 6, 14, 16, 18]
    assert counts(bench, job) == {"completed": 5, "cancelled": 5}
    assert bench.status(job).reason == "5 of 10 tasks cancelled: cancelled by alice"


def test_a_task_that_is_cancelled_while_it_is_evicted_does_not_come_back(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(array="0-1")
    bench.ask("drain", node="a", deadline=0)
    bench.ask("cancel", id=job, tasks="0")
    bench.obey_stop(job, 0)

    assert run_all(bench, job) == [1]


def test_cancelling_indices_that_the_job_lacks_is_refused(cluster_of):
    bench = cluster_of()
    with pytest.raises(VoleryError, match="job 1 has no task among 1-9:2"):
        bench.ask("cancel", id=bench.submit(array="0-10:2"), tasks="1-9:2")


def test_millions_of_tasks_are_cancelled_and_skipped_without_an_object_each(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="0-9999999")
    bench.ask("cancel", id=job, tasks="1-1999999")
    bench.end(job, 0)

    assert counts(bench, job) == {
        "completed": 1,
        "cancelled": 1_999_999,
        "scheduled": 1,
        "queued": 7_999_999,
    }
    bench.end(job, 2_000_000)
    assert sum(map(len, bench.state.jobs[job].table.pages.values())) < 10_000


def test_retry_reruns_only_the_failures_under_the_same_id(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="0-5")
    bench.ask("cancel", id=job, tasks="5")
    run_all(bench, job, failing={1, 3})

    status = bench.ask("retry", id=job)
    assert (status.state, status.ended_at, status.failures) == ("running", None, [])
    assert bench.attempt(job, 1).number == 2
    assert run_all(bench, job) == [1, 3]
    assert counts(bench, job) == {"completed": 5, "cancelled": 1}


def test_retry_goes_on_from_where_max_fails_or_a_cancel_stopped_the_job(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="0-4", max_fails=0)
    assert run_all(bench, job, failing={1}) == [0, 1]
    bench.ask("retry", id=job)
    bench.end(job, 1)
    bench.ask("cancel", id=job)
    with pytest.raises(VoleryError, match="it is still stopping"):
        bench.ask("retry", id=job)
    bench.obey_stop(job, 2)
    bench.ask("retry", id=job)

    assert run_all(bench, job) == [2, 3, 4]
    assert bench.status(job).state == "completed"


def test_a_resent_retry_starts_nothing_more(cluster_of):
    bench = cluster_of("a")
    job = bench.submit()
    bench.end(job, code=1)
    bench.ask("retry", id=job, key="k")
    bench.end(job, code=1)

    assert bench.ask("retry", id=job, key="k").state == "failed"
    assert bench.ask("retry", id=job, key="other").state == "scheduled"


def test_retry_of_a_job_with_no_failure_is_refused(cluster_of):
    bench = cluster_of("a")
    bench.end(job := bench.submit())
    with pytest.raises(VoleryError, match="job 1 cannot be retried: none of its tasks has failed"):
        bench.ask("retry", id=job)


ranges = st.lists(
    st.tuples(st.integers(0, 60), st.integers(0, 40), st.integers(1, 7)), min_size=1, max_size=3
).map(lambda parts: Indices.parse(",".join(f"{a}-{a + n}:{step}" for a, n, step in parts)))


@given(ranges, ranges)
def test_the_intersection_of_ranges_is_that_of_their_sets(own, other):
    shared, listed = own.intersection(other), list(own)

    assert list(shared) == sorted(set(own) & set(other))
    assert [index for part in shared.ranges for index in listed[own.places(part)]] == list(shared)

import pytest

from volery import VoleryError
from volery.messages.events import JobEvent
from volery_services.scheduler.state.rules import Rules


def test_a_job_passes_through_each_state_and_announces_it(cluster_of):
    bench = cluster_of("a")
    job = bench.submit()
    bench.tell(job)
    bench.end(job)

    states = [event.state for event in bench.events if isinstance(event, JobEvent)]
    assert states == ["queued", "scheduled", "running", "completed"]
    assert (bench.status(job).exit_code, bench.node("a").cpus_used) == (0, 0)


def test_a_key_names_one_job_for_each_user_even_after_a_restart(cluster_of):
    bench = cluster_of()
    first = bench.submit(key="k")
    bench.restart()

    assert bench.submit(key="k") == first
    assert bench.submit(key="k", user="bob") != first


def test_cancelling_a_running_job_frees_nothing_until_its_processes_are_gone(cluster_of):
    bench = cluster_of("a")
    job, waiting = bench.submit(retries=3), bench.submit()

    assert bench.ask("cancel", id=job).reason == "stopping: cancelled by alice"
    assert bench.nodes_of(waiting) == []
    bench.obey_stop(job)
    assert (bench.status(job).state, bench.status(job).exit_code) == ("cancelled", 143)
    assert bench.nodes_of(waiting) == ["a"]


def test_a_task_that_completes_before_the_cancel_reaches_it_keeps_its_result(cluster_of):
    bench = cluster_of("a")
    job = bench.submit()
    bench.ask("cancel", id=job)
    bench.end(job)

    assert bench.status(job).state == "completed"


def test_cancelling_ten_million_tasks_expands_none(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="1-10000000")
    bench.end(job, task=1)
    bench.ask("cancel", id=job)
    bench.obey_stop(job, task=2)

    tasks = bench.status(job).tasks
    assert (tasks["completed"], tasks["cancelled"], tasks["queued"]) == (1, 9_999_999, 0)
    assert len(bench.state.jobs[job].table) == 2


@pytest.mark.parametrize(
    ("field", "code", "runs"),
    [
        ("after", 0, True),
        ("after", 1, False),
        ("after_any", 0, True),
        ("after_any", 1, True),
        ("after_failure", 0, False),
        ("after_failure", 1, True),
    ],
)
@pytest.mark.parametrize("parent_ends_first", [False, True])
def test_a_dependant_runs_only_if_its_parent_ended_as_asked(
    cluster_of, field, code, runs, parent_ends_first
):
    bench = cluster_of("a", "b")
    parent = bench.submit()
    if parent_ends_first:
        bench.end(parent, code=code)
    child = bench.submit(**{field: [parent]})
    if not parent_ends_first:
        assert bench.status(child).reason == f"waiting for job {parent}"
        bench.end(parent, code=code)

    status = bench.status(child)
    assert status.state == ("scheduled" if runs else "cancelled")
    assert runs or f"job {parent}" in status.reason


def test_a_failure_reaches_the_end_of_a_long_chain(cluster_of):
    bench = cluster_of("a")
    first = last = bench.submit()
    for _ in range(1500):
        last = bench.submit(after=[last])
    bench.end(first, code=1)

    assert bench.status(last).state == "cancelled"


def test_retention_drops_only_ended_jobs_and_never_reuses_an_id(cluster_of):
    bench = cluster_of("a", rules=Rules(keep_jobs_s=10))
    done, running = bench.submit(key="k"), bench.submit()
    bench.end(done)
    bench.wait(11)
    bench.restart()

    with pytest.raises(VoleryError, match="is no longer kept"):
        bench.status(done)
    assert bench.status(running).state == "scheduled"
    assert bench.submit(key="k") == running + 1


def test_retention_keeps_no_more_than_its_count(cluster_of):
    bench = cluster_of("a", rules=Rules(keep_jobs_count=3))
    for _ in range(10):
        bench.end(bench.submit())
    bench.wait(1)

    assert [job.id for job in bench.ask("jobs").jobs] == [10, 9, 8]


def test_lists_come_in_pages_that_miss_nothing(cluster_of):
    bench = cluster_of(*(f"n{number}" for number in range(600)))
    for _ in range(600):
        bench.submit(cpus=2)

    jobs, nodes = bench.ask("jobs"), bench.ask("nodes")
    more_jobs, more_nodes = (
        bench.ask("jobs", cursor=jobs.cursor),
        bench.ask("nodes", cursor=nodes.cursor),
    )
    assert [job.id for job in jobs.jobs + more_jobs.jobs] == list(range(600, 0, -1))
    assert len({node.name for node in nodes.nodes + more_nodes.nodes}) == 600
    assert more_jobs.cursor is more_nodes.cursor is None

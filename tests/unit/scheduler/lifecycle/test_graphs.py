import pytest
from hypothesis import strategies as st

from tests.support.bench import Bench
from tests.unit.scheduler.sampling import for_examples
from volery import VoleryError
from volery.messages.graph import Graph
from volery.wire import build
from volery_services.scheduler.state.rules import Rules


def named(name, **fields):
    return {"name": name, "command": ["true"], **fields}


def running(bench, job):
    return sorted(bench.state.jobs[job].running)


def test_a_graph_gets_its_ids_in_the_order_of_the_request_whatever_waits_for_what(cluster_of):
    bench = cluster_of("a", cpus=4)
    jobs = [named("last", after=["b", "a"]), named("a"), named("b", after=["a"])]
    last, a, b = bench.ask("graph", jobs=jobs, submit_dir="/home/alice").ids

    assert bench.state.jobs[last].spec.after == (b, a)
    assert bench.state.jobs[a].spec.submit_dir == "/home/alice"
    for job in (a, b, last):
        assert [attempt.job for attempt in bench.running()] == [job]
        bench.end(job)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"after": [7]}, "job bad: job 7 does not exist"),
        ({"near": "nowhere"}, "job bad: near: there is no host"),
        ({"after_each": ["good"], "array": "0-3"}, "job good has no task for 3 of this job's 4"),
    ],
)
def test_one_bad_job_keeps_the_whole_graph_out(cluster_of, flaw, message):
    bench = cluster_of()
    with pytest.raises(VoleryError, match=message):
        bench.ask("graph", jobs=[named("good"), named("bad", **flaw)])

    assert bench.submit() == 1


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        (
            [named("a", after=["c"]), named("b", after_any=["a"]), named("c", after_each=["b"])],
            "a -> c -> b -> a",
        ),
        ([named("a", after=["a"])], "a -> a"),
        ([named("a", after=["typo"])], "job a: its parent 'typo' is no job's name"),
        ([named("a"), named("a"), named("b", after=["a"])], "'a' is the name of several jobs"),
        ([named("a", key="k"), named("b", key="k")], "2 of them have the key 'k'"),
    ],
)
def test_a_graph_that_cannot_be_ordered_is_refused_by_name(jobs, message):
    with pytest.raises(VoleryError, match=message):
        build(Graph, jobs=jobs)


def test_a_resent_graph_gives_the_same_jobs(cluster_of):
    bench = cluster_of()
    request = {"jobs": [named("b", after=["a"]), named("a")], "key": "k"}

    assert bench.ask("graph", **request).ids == bench.ask("graph", **request).ids == [2, 1]


def test_a_long_chain_is_ordered_and_cancelled_without_recursion(cluster_of):
    bench = cluster_of()
    jobs = [named(str(n), after=[str(n + 1)]) for n in range(1200)] + [named("1200")]
    ids = bench.ask("graph", jobs=jobs).ids
    bench.ask("cancel", id=ids[-1])

    assert bench.status(ids[0]).reason == f"its dependency, job {ids[1]}, ended as cancelled"


def test_each_task_follows_its_parents_same_task_and_falls_with_it(cluster_of):
    bench = cluster_of("a", cpus=16)
    first = bench.submit(array="0-5")
    second = bench.submit(array="1-5:2", after_each=[first])
    third = bench.submit(array="1,3", after_each=[first, second])
    assert bench.status(second).reason == "0 of 3 tasks ended; waiting for the same tasks of job 1"

    bench.end(first, 3)
    bench.end(first, 1, code=1)
    assert (running(bench, second), running(bench, third)) == ([3], [])
    bench.end(second, 3)
    bench.end(third, 3)

    assert bench.status(third).reason == (
        "1 of 2 tasks cancelled: its dependency, the same task of job 1, did not complete"
    )


def test_a_job_can_follow_one_that_has_ended_or_is_cancelled_later(cluster_of):
    bench = cluster_of("a", cpus=2)
    parent = bench.submit(array="0-9")
    bench.end(parent, 0)
    early = bench.submit(array="0-9", after_each=[parent])
    bench.ask("cancel", id=parent)
    assert bench.status(early).tasks["cancelled"] == 7
    bench.end(parent, 1)  # It finished before the order to stop reached it.
    bench.obey_stop(parent, 2)
    late = bench.submit(array="0-9", after_each=[parent])

    assert running(bench, early) == [0, 1]
    assert [bench.status(job).tasks["cancelled"] for job in (early, late)] == [8, 8]


def test_retry_revives_what_was_cancelled_for_the_failure_and_nothing_else(cluster_of):
    bench = cluster_of("a", cpus=16)
    sweep, broken = bench.submit(array="0-1"), bench.submit()
    each = bench.submit(array="0-1", after_each=[sweep])
    reduce = bench.submit(after=[each])
    unwanted, doomed = bench.submit(after=[sweep]), bench.submit(after=[sweep, broken])
    bench.ask("cancel", id=unwanted)
    bench.end(sweep, 0)
    bench.end(each, 0)
    bench.end(sweep, 1, code=1)
    bench.end(broken, code=1)
    with pytest.raises(VoleryError, match="its dependency, job 3, ended as cancelled"):
        bench.ask("retry", id=reduce)

    bench.ask("retry", id=sweep)
    for job, task in ((sweep, 1), (each, 1), (reduce, 0)):
        assert [(attempt.job, attempt.task) for attempt in bench.running()] == [(job, task)]
        bench.end(job, task)
    assert {bench.status(job).state for job in (unwanted, doomed)} == {"cancelled"}


def test_dependants_that_have_not_started_wait_again_for_a_parent_that_is_retried(cluster_of):
    bench = cluster_of("a")
    parent = bench.submit()
    always, rescue = (bench.submit(gpus=1, **{kind: [parent]}) for kind in KINDS[1:3])
    bench.end(parent, code=1)
    bench.ask("retry", id=parent)
    bench.join("b", cpus=2, gpus=2)
    assert [attempt.job for attempt in bench.running()] == [parent]

    bench.end(parent)
    assert (bench.nodes_of(always), bench.status(rescue).state) == (["b"], "cancelled")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"jobs": [named("a")] * 200, "submit_path": "x" * 200_000}, "the jobs are over 32 MiB"),
        (
            {
                "jobs": [
                    named("a", array="1-9999999"),
                    *[named("b", array="1-9999999", after_each=["a"])] * 4,
                ]
            },
            "after_each: one request may have 30,000,000",
        ),
    ],
    ids=["bytes", "tasks"],
)
def test_a_small_request_cannot_grow_without_bound(cluster_of, request_, message):
    with pytest.raises(VoleryError, match=message):
        cluster_of().ask("graph", **request_)


def test_a_parent_is_kept_until_its_dependants_have_ended(cluster_of):
    bench = cluster_of("a", rules=Rules(keep_jobs_s=10))
    parent = bench.submit()
    child = bench.submit(after=[parent])
    bench.end(parent)
    bench.wait(60)
    assert parent in bench.state.jobs

    bench.end(child, code=1)
    bench.wait(1)
    assert list(bench.state.jobs) == [child]
    with pytest.raises(VoleryError, match="its dependency, job 1, is no longer kept"):
        bench.ask("retry", id=child)


KINDS = ("after", "after_any", "after_failure", "after_each")
parents = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 20)), max_size=3)


@for_examples(
    st.lists(parents, min_size=2, max_size=6), st.randoms(use_true_random=False), quick=40, full=150
)
def test_no_task_starts_before_its_dependencies_allow_and_every_job_ends(edges, random):
    bench, jobs, completed = Bench("a", cpus=3), [], set()
    for place, links in enumerate(edges):
        jobs.append(job := named(str(place), array="0-2", max_fails=random.choice([None, 0])))
        for kind, parent in links if place else ():
            job.setdefault(kind, []).append(str(parent % place))
    ids, seen, meddling = bench.ask("graph", jobs=jobs).ids, set(), 4
    while attempts := bench.running():
        for attempt in (a for a in attempts if a.token not in seen):
            job = bench.state.jobs[attempt.job]
            assert (job.id, attempt.task) not in completed
            assert all((parent, attempt.task) in completed for parent in job.spec.after_each)
            assert all(bench.status(parent).state == "completed" for parent in job.spec.after)
            seen.add(attempt.token)
        attempt, roll = random.choice(attempts), random.random()
        if attempt.stopping:
            bench.obey_stop(attempt.job, attempt.task)
        elif roll < 0.25 and (meddling := meddling - 1) >= 0:
            verb, fields = random.choice([("retry", {}), ("cancel", {}), ("cancel", {"tasks": 1})])
            try:
                bench.ask(verb, id=random.choice(ids), **fields)
            except VoleryError as error:
                assert error.code == "conflict"  # noqa: PT017
            bench.restart()
        else:
            bench.end(attempt.job, attempt.task, code=int(roll > 0.8))
            completed |= set() if roll > 0.8 else {(attempt.job, attempt.task)}

    for status in map(bench.status, ids):
        assert status.state.ended
        assert sum(status.tasks.values()) == 3
        assert status.tasks["completed"] == sum(job == status.id for job, _ in completed)
    bench.check()

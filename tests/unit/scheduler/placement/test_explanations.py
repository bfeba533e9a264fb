import pytest
from hypothesis import strategies as st

from tests.support.bench import Bench
from tests.unit.scheduler.placement.test_placement import racks
from tests.unit.scheduler.placement.test_policies import PARTS, jobs
from tests.unit.scheduler.sampling import for_examples
from volery import VoleryError
from volery_services.scheduler.state import snapshot


def plan(bench, user="alice", **fields):
    return bench.ask("plan", user, command=["true"], **fields)


def minutes_until(bench, told):
    return (told.expected_start - bench.now) / 60


def test_why_names_the_nodes_that_are_ruled_out_and_for_what(cluster_of):
    bench = cluster_of("plain1", "plain2", cpus=4)
    for name, labels in {"busy": {"disk": "ssd"}, "drained": {"disk": "ssd"}, "slow": {}}.items():
        bench.join(name, gpus=1, labels=labels)
    bench.ask("drain", node="drained")
    job = bench.submit(array="0-1", gpus=1, require={"disk": "ssd"})

    assert {group.cause: group.names for group in bench.ask("why", id=job).nodes} == {
        "with under 1 GPU": ["plain1", "plain2"],
        "with under 1 GPU free": ["busy"],
        "out of service": ["drained"],
        "without the label disk=ssd": ["slow"],
    }


def test_why_lists_who_is_ahead_and_for_what_and_adds_up_their_time(cluster_of):
    bench = cluster_of("a")
    bench.join("elsewhere", cpus=0.5, gpus=1)
    bench.submit(time="10m")
    bench.submit(array="0-5", gpus=1, cpus=0.5, priority=9)
    bench.submit(memory="1T")
    bench.wait(60)
    earlier, job, _later = (bench.submit(time="20m") for _ in range(3))
    shorter, bobs = bench.submit(time="5m"), bench.submit("bob", time="1h")
    urgent = bench.submit(array="0-1", time="2m", priority=9)

    told = bench.ask("why", id=job)
    assert [(ahead.id, ahead.cause) for ahead in told.ahead] == [
        (urgent, "higher priority"),
        (bobs, "its user has used less recently"),
        (shorter, "less work"),
        (earlier, "submitted earlier"),
    ]
    assert minutes_until(bench, told) == 9 + 2 * 2 + 60 + 5 + 20


def test_the_first_in_the_queue_is_told_the_time_of_its_reservation(cluster_of):
    bench = cluster_of("a", "b", "c")
    for time in ("3h", "1h", "2h"):
        bench.submit(time=time)
    told = bench.ask("why", id=bench.submit(nodes=2))

    assert (minutes_until(bench, told), told.jobs_ahead) == (120, 0)
    assert told.expectation == "if the work before it runs to its time limits"


def test_with_no_time_limits_the_start_is_a_guess_or_unknown(cluster_of):
    bench = cluster_of("a")
    sweep = bench.submit(array="0-1")
    job = bench.submit(array="0-5")
    told = bench.ask("why", id=job)
    assert (told.expected_start, told.expectation) == (None, "work before it has no time limit")

    bench.wait(600)
    bench.end(sweep, 0)
    told = bench.ask("why", id=job)
    assert (minutes_until(bench, told), told.expectation[:7]) == (10, "a guess")


def test_why_tells_what_else_a_job_may_be_waiting_for(cluster_of):
    bench = cluster_of("a", cpus=4)
    running, throttled = bench.submit(), bench.submit(array="0-5%1")
    child, misfit = bench.submit(after=[running]), bench.submit(gpus=1)

    told = [bench.ask("why", id=job) for job in (running, throttled, child, misfit)]
    assert [(one.reason, one.expected_start) for one in told] == [
        ("starting on node a", None),
        ("0 of 6 tasks ended; it may run 1 at once", None),
        ("waiting for job 1", None),
        ("no room even if all other jobs ended (nodes: 1 with under 1 GPU)", None),
    ]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"nodes": 3}, "it needs 3 hosts, and 2 would do"),
        ({"ranks": 5}, "4 of its 5 ranks would fit"),
        ({"ranks": 3, "single_host": True}, "2 of its 3 ranks would fit"),
    ],
)
def test_a_gang_that_is_wider_than_the_cluster_is_told_so(cluster_of, spec, cause):
    assert f"ended: {cause} (nodes: 2 free)" in plan(cluster_of("a", "b", cpus=2), **spec).reason


def test_a_plan_says_that_a_job_would_preempt_and_evicts_nobody(cluster_of):
    bench = cluster_of("a")
    low = bench.submit(time="1d", preemptible=True)
    told = plan(bench, priority=1)

    assert (minutes_until(bench, told), told.expectation) == (
        0,
        "once preempted tasks have stopped",
    )
    assert not bench.attempt(low).stopping


def test_a_plan_knows_of_distances_and_dependencies(cluster_of):
    bench = cluster_of()
    racks(bench, 60, 60)
    assert len({name[0] for name in plan(bench, nodes=3).starts_on}) == 1
    assert "5 ms apart, over the 1 ms asked for" in plan(bench, nodes=61, within="1ms").reason

    parent = bench.submit()
    assert plan(bench, after=[parent]).reason == "it would wait for job 1"
    bench.end(parent)
    assert plan(bench, after_failure=[parent]).state == "cancelled"
    with pytest.raises(VoleryError, match="job 9 does not exist"):
        plan(bench, after=[9])


@for_examples(st.sets(st.sampled_from(PARTS)), st.lists(jobs, max_size=8), quick=40, full=150)
def test_a_plan_changes_nothing_and_is_what_a_submit_then_does(parts, specs):
    bench = Bench("a", "b", policy="+".join(["fcfs", *parts]), cpus=2)
    bench.join("g", cpus=4, gpus=2)
    for spec in specs:
        before = snapshot.dump(bench.state)
        told = plan(bench, **spec)
        assert snapshot.dump(bench.state) == before

        assert set(told.starts_on) == set(bench.nodes_of(bench.submit(**spec)))
        bench.wait(1)

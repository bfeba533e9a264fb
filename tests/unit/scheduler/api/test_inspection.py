"""The descriptions of jobs and nodes that the dashboard shows."""

import pytest

from tests.support.bench import Bench
from volery import VoleryError, limits
from volery.topology.heatmap import HeatmapRequest
from volery.wire import encode


def test_a_job_names_those_before_and_after_it():
    bench = Bench("a")
    first = bench.submit(name="first")
    middle = bench.submit(after_any=[first])
    last = bench.submit(name="last", after_failure=[middle])

    described = bench.ask("describe", id=middle)

    relatives = [(r.id, r.name, r.relation) for r in described.parents + described.children]
    assert relatives == [(first, "first", "after_any"), (last, "last", "after_failure")]


def test_a_job_keeps_its_relatives_once_it_has_ended():
    bench = Bench("a")
    parent = bench.submit()
    child = bench.submit(after=[parent])
    bench.finish(parent)
    bench.finish(child)

    assert [job.id for job in bench.ask("describe", id=parent).children] == [child]
    assert [job.state for job in bench.ask("describe", id=child).parents] == ["completed"]


def test_attempts_follow_a_job_from_node_to_node():
    bench = Bench("a")
    job = bench.submit()
    bench.tell(job)
    bench.join("b")
    bench.silence("a", 6)
    bench.wait(10)

    described = bench.ask("describe", id=job)

    assert [(a.attempt, a.nodes) for a in described.attempts] == [(1, ["a"]), (2, ["b"])]
    assert described.hosts == ["b"]


def test_only_a_job_that_went_wrong_can_be_retried_and_only_by_its_owner():
    bench = Bench("a", cpus=3)
    failed, completed, running = (bench.submit("lab") for _ in range(3))
    bench.end(failed, code=1)
    bench.finish(completed)

    def can_retry(job, user):
        return bench.ask("describe", user, id=job).can_retry

    assert [can_retry(job, "lab") for job in (failed, completed, running)] == [True, False, False]
    assert not can_retry(failed, "ci")


def test_another_user_learns_neither_name_nor_command():
    bench = Bench("a")
    job = bench.submit("lab", name="secret-name", command=["secret-program"])
    own = bench.submit("ci", after=[job])

    def replies(user):
        asked = [bench.ask("describe", user, id=shown) for shown in (job, own)]
        return b"".join(map(encode, [*asked, bench.ask("node", user, node="a")]))

    assert b"secret-name" in replies("lab")
    assert b"secret-" not in replies("ci")
    assert bench.ask("jobs", "ci", search="secret").jobs == []


def test_the_widest_job_fits_in_a_reply_and_its_hosts_in_a_request():
    bench = Bench(*(f"{number:é>200}" for number in range(700)))
    job = bench.submit(nodes=10, array="1-70", command=["x" * 4000] * 60)

    described = bench.ask("describe", id=job)

    assert len(encode(described)) < limits.MESSAGE_BYTES
    assert described.command == ["x" * 200 + "…"] * 40 + ["…"]
    assert 300 < len(described.hosts) < 700
    assert len(encode(HeatmapRequest(marked=described.hosts))) < limits.JOB_BYTES


def test_an_explanation_says_whether_the_job_waits_for_room():
    bench = Bench("a")

    assert bench.ask("why", id=bench.submit(after=[bench.submit()])).is_blocked
    assert not bench.ask("why", id=bench.submit(cpus=1000)).is_blocked


def test_a_node_lists_its_work_by_job():
    bench = Bench("a", cpus=4)
    array, single = bench.submit(array="1-3", cpus=0.5), bench.submit(cpus=2)
    bench.ask("drain", node="a")

    described = bench.ask("node", node="a")

    assert [(w.job, w.ranks, w.cpus) for w in described.work] == [(array, 3, 1.5), (single, 1, 2)]
    assert described.is_held
    with pytest.raises(VoleryError, match="nowhere"):
        bench.ask("node", node="nowhere")


def test_jobs_are_found_by_name_id_or_user_a_page_at_a_time():
    bench = Bench()
    train, other, again = (bench.submit("lab", name=n) for n in ("Train", "other", "retrain"))
    build = bench.submit("ci")
    bench.ask("cancel", id=again)

    def found(**request):
        return [job.id for job in bench.ask("jobs", **request).jobs]

    assert found(search="TRAIN") == [again, train]
    assert found(search="train", states=["queued"]) == [train]
    assert (found(search=f"#{other}"), found(search="ci")) == ([other], [build])
    cursor = bench.ask("jobs", search="train", limit=1).cursor
    assert found(search="train", cursor=cursor) == [train]


def test_a_retried_job_is_listed_by_its_new_end():
    bench = Bench("a")
    bench.end(job := bench.submit(), code=1)
    assert [found.id for found in bench.ask("jobs", states=["failed"]).jobs] == [job]

    bench.ask("retry", id=job)
    bench.finish(job)

    assert bench.ask("jobs", states=["failed"]).jobs == []


def test_nodes_are_found_by_name_or_label_and_state():
    bench = Bench("gpu-1", "gpu-2")
    bench.join("cpu-1", labels={"rack": "B"})
    bench.ask("drain", node="gpu-2")

    def found(**request):
        return [node.name for node in bench.ask("nodes", **request).nodes]

    assert found(search="GPU") == ["gpu-1", "gpu-2"]
    assert found(search="rack=b") == ["cpu-1"]
    assert found(states=["maintenance"]) == ["gpu-2"]


@pytest.mark.parametrize(
    ("fields", "end", "is_plain"),
    [
        ({}, {}, True),
        ({}, {"code": 3}, True),
        ({}, {"code": 137, "signal": 9}, False),
        ({}, {"notes": ["a link was left out"]}, False),
        ({"array": "0-1"}, {}, True),
        ({"array": "0-1"}, {"notes": ["a link was left out"]}, False),
        ({"array": "0-1"}, {"code": 3}, False),
    ],
)
def test_a_status_says_whether_its_reason_adds_to_its_exit_code(fields, end, is_plain):
    bench = Bench("a", cpus=2)
    job = bench.submit(**fields)
    assert not bench.status(job).is_plain_exit

    for attempt in bench.running():
        bench.end(job, attempt.task, **end)

    assert bench.status(job).state.ended
    assert bench.status(job).is_plain_exit == is_plain

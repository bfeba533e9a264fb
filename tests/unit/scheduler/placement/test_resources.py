import pytest

from tests.support.bench import GIB
from tests.unit.scheduler.placement.test_placement import racks

FILES = "f" * 64


@pytest.mark.parametrize(
    ("offered", "asked", "words"),
    [
        ({"gpus": 5}, {"gpus": 2}, "2 GPUs"),
        ({"disk_bytes": 5 * GIB}, {"disk": "2G"}, "2 GiB of disk"),
        ({"bandwidth": 10**9}, {"bandwidth": "50MB/s"}, "400 Mbit/s of bandwidth"),
        ({"resources": {"cpus": 2}}, {"resource": {"cpus": 1}}, "1 cpus"),
    ],
)
def test_each_resource_is_counted_and_named_when_it_is_short(cluster_of, offered, asked, words):
    bench = cluster_of("plain", cpus=8)
    bench.join("rich", cpus=8, **offered)
    job = bench.submit(array="1-3", **asked)
    assert [attempt.ranks[0].node for attempt in bench.running()] == ["rich", "rich"]
    assert f"(nodes: 1 with under {words}, 1 with under {words} free)" in bench.status(job).reason

    bench.end(job, 1)
    assert bench.nodes_of(job, 3) == ["rich"]


def test_a_node_shows_what_is_in_use(cluster_of):
    bench = cluster_of("a", cpus=4, gpus=4, resources={"licence": 3, "fpga": 1}, data=["census"])
    bench.submit(ranks=2, gpus=1, resource={"licence": 1})

    node = bench.node("a")
    assert (node.gpus_used, node.resources_used, node.data) == (
        2,
        {"licence": 2, "fpga": 0},
        ["census"],
    )


def test_a_node_that_rejoins_smaller_takes_nothing_until_its_work_has_shrunk(cluster_of):
    bench = cluster_of("a", cpus=4, gpus=2)
    job = bench.submit(array="1-3", gpus=1)
    bench.join("a", cpus=4, gpus=1)
    bench.end(job, 1)
    assert not bench.nodes_of(job, 3)

    bench.end(job, 2)
    assert bench.nodes_of(job, 3)


def test_a_host_stays_reserved_when_its_node_comes_back_under_another_host_name(cluster_of):
    bench = cluster_of("a", cpus=4)
    job = bench.submit(exclusive=True)
    bench.join("a", cpus=4, host="renamed")
    other = bench.submit()
    assert not bench.nodes_of(other)

    bench.end(job)
    assert bench.nodes_of(other)


@pytest.mark.parametrize("policy", ["default", "default+pack"])
def test_plain_work_goes_to_gpu_nodes_last(cluster_of, policy):
    bench = cluster_of(*(f"gpu{n}" for n in range(20)), policy=policy, cpus=2, gpus=1)
    bench.join("plain", cpus=2)
    job = bench.submit(array="0-2")

    assert [bench.nodes_of(job, task)[0][:3] for task in range(3)] == ["pla", "pla", "gpu"]


@pytest.mark.parametrize(("policy", "expected"), [("spread", "abcabc"), ("pack", "cccbbb")])
def test_tasks_are_spread_or_packed(cluster_of, policy, expected):
    bench = cluster_of("a", "b", "c", policy=policy, cpus=3)
    job = bench.submit(array="0-5")

    assert "".join(bench.nodes_of(job, task)[0] for task in range(6)) == expected


def test_fullness_is_judged_by_what_the_task_asks_for(cluster_of):
    bench = cluster_of("a", "b", cpus=8, memory=8 * GIB)
    hungry, busy = bench.submit(memory="6G"), bench.submit(cpus=4)

    assert bench.nodes_of(bench.submit(memory="1G")) == bench.nodes_of(busy)
    assert bench.nodes_of(bench.submit()) == bench.nodes_of(hungry)


def test_a_required_data_set_rules_out_the_other_nodes(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(require_data=["census"])
    assert "1 without the data set census" in bench.status(job).reason

    bench.join("b", data=["census"])
    assert bench.nodes_of(job) == ["b"]


def test_preferred_data_draws_tasks_to_its_holder_and_then_to_the_nearest_hosts(cluster_of):
    bench = cluster_of()
    racks(bench, 30, 2)
    bench.join("1-1", data=["census"])
    job = bench.submit(array="0-2", prefer_data=["census"])

    assert [bench.nodes_of(job, task)[0] for task in range(3)] == ["1-1", "1-0", "0-0"]


@pytest.mark.parametrize("size", [3, 120])
def test_a_gang_gathers_around_its_data(cluster_of, size):
    bench = cluster_of()
    racks(bench, size, size)
    bench.join("1-2", data=["census"])

    chosen = bench.nodes_of(bench.submit(nodes=2, prefer_data=["census"]))
    assert "1-2" in chosen
    assert {name[0] for name in chosen} == {"1"}


def test_data_that_nobody_holds_holds_nothing_up(cluster_of):
    bench = cluster_of("a")
    assert bench.nodes_of(bench.submit(prefer_data=["census"])) == ["a"]


def test_among_equals_a_node_with_the_files_cached_wins(cluster_of):
    bench = cluster_of(*(f"n{n}" for n in range(40)), cpus=2)
    bench.report("n30", cached=[FILES])
    bench.restart()
    job = bench.submit(array="0-1", files=FILES)

    assert bench.nodes_of(job, 0) == ["n30"]
    assert bench.nodes_of(job, 1) != ["n30"], "it is no longer an equal, being the fullest"

import json

import pytest
from hypothesis import strategies as st

from tests.support.bench import GIB, Bench
from tests.support.paths import DATA
from tests.unit.scheduler.sampling import for_examples
from volery import Topology

CASES = DATA / "topology-cases.json"


def racks(bench, *sizes, inside=50, across=5000):
    """Join hosts `0-0`, `1-0`, ... alternately, so that joining order says nothing of racks."""
    places = sorted((host, rack) for rack, size in enumerate(sizes) for host in range(size))
    names = [f"{rack}-{host}" for host, rack in places]
    rows = [[0 if a == b else inside if a[1] == b[1] else across for b in places] for a in places]
    bench.scheduler.placer.searches.topology = Topology.from_matrix(rows, names)
    for name in names:
        bench.join(name)


def racks_of(bench, job):
    return {node.partition("-")[0] for node in bench.nodes_of(job)}


def test_fractions_of_a_cpu_add_up_exactly(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(array="1-11", cpus=0.1)

    assert bench.status(job).tasks["scheduled"] == 10
    assert bench.node("a").state == "busy"


def test_memory_and_labels_decide_where_a_job_fits(cluster_of):
    bench = cluster_of("small", cpus=8)
    bench.join("big", cpus=8, memory=8 * GIB, labels={"disk": "ssd"})
    first, second = bench.submit(memory="5G"), bench.submit(memory="5G")

    assert (bench.nodes_of(first), bench.nodes_of(second)) == (["big"], [])
    assert bench.status(second).reason == (
        "waiting for room (nodes: 1 with under 5 GiB of memory, 1 with under 5 GiB of memory free)"
    )


def test_a_job_that_fits_nowhere_says_so_blocks_nobody_and_takes_a_node_that_joins(cluster_of):
    bench = cluster_of("a")
    odd, plain = bench.submit(require={"disk": "ssd"}), bench.submit()
    assert bench.nodes_of(plain) == ["a"]
    assert bench.status(odd).reason == (
        "no room even if all other jobs ended (nodes: 1 without the label disk=ssd)"
    )

    bench.join("b", labels={"disk": "ssd"})
    assert bench.nodes_of(odd) == ["b"]


@pytest.mark.parametrize("time", [None, "10m"])
@pytest.mark.parametrize("wide", [{"nodes": 4}, {"cpus": 2}, {"exclusive": True}, {"ranks": 7}])
def test_under_easy_a_wide_job_starts_once_what_was_running_has_ended(cluster_of, wide, time):
    bench = cluster_of("a", "b", "c", "d", cpus=2, policy="easy")
    before = [bench.submit(time=time) for _ in range(8)]
    job = bench.submit(time=time, **wide)
    for small in before:
        bench.submit(time=time)
        bench.wait(1)
        bench.end(small)

    assert bench.nodes_of(job)


def test_a_wide_job_that_services_shut_out_keeps_no_nodes_idle(cluster_of):
    bench = cluster_of("a", "b")
    bench.submit(service=True)
    bench.submit(nodes=2)

    assert bench.nodes_of(bench.submit()) == ["b"]


def test_nodes_means_hosts_and_ranks_may_share_one(cluster_of):
    bench = cluster_of("a1", "a2", host="a")
    apart = bench.submit(nodes=2)
    together = bench.submit(ranks=2)

    assert (bench.nodes_of(apart), bench.nodes_of(together)) == ([], ["a1", "a2"])


def test_an_exclusive_job_keeps_every_node_of_its_host(cluster_of):
    bench = cluster_of("a1", "a2", host="a", cpus=4)
    job, other = bench.submit(exclusive=True), bench.submit()
    assert bench.nodes_of(other) == []
    assert bench.node("a2").reason == "an exclusive job has its host"

    bench.end(job)
    assert bench.nodes_of(other)


@pytest.mark.parametrize("size", [3, 80])
def test_a_gang_lands_in_one_rack_whether_searched_inline_or_in_the_background(cluster_of, size):
    bench = cluster_of()
    racks(bench, size, size)
    job = bench.submit(nodes=3)

    assert len(racks_of(bench, job)) == 1
    assert bench.status(job).diameter_us == 50


def test_a_search_that_has_gone_stale_is_rechecked_and_its_hosts_are_reserved(cluster_of):
    bench = cluster_of(policy="easy")
    racks(bench, 60, 60)
    bench.holds_searches = True
    wide = bench.submit(nodes=60)
    small = bench.submit(array="1-120")
    bench.holds_searches = False
    bench.submit(array="1-1000")
    assert bench.nodes_of(wide) == []

    for task, attempt in list(bench.state.jobs[small].running.items()):
        if attempt.ranks[0].node.startswith("0-"):
            bench.end(small, task)
    assert racks_of(bench, wide) == {"0"}


def test_within_is_never_violated_and_says_what_is_on_offer(cluster_of):
    bench = cluster_of()
    racks(bench, 2, 2)
    job = bench.submit(nodes=3, within="1ms")
    assert bench.nodes_of(job) == []
    assert "5 ms" in bench.status(job).reason
    assert bench.nodes_of(bench.submit(nodes=4, within="5ms"))


def test_within_waits_for_its_rack_rather_than_starve(cluster_of):
    bench = cluster_of(policy="easy")
    racks(bench, 3, 2)
    before = bench.submit(array="1-5")
    job = bench.submit(nodes=3, within="1ms")
    bench.submit(array="1-1000")
    for task in range(1, 6):
        bench.wait(2)
        bench.end(before, task)
    bench.wait(2)

    assert racks_of(bench, job) == {"0"}


def test_hosts_that_were_reserved_for_a_gang_are_released_when_they_move_apart(cluster_of):
    bench = cluster_of()
    racks(bench, 2, 2)
    before = bench.submit(array="1-4")
    job = bench.submit(nodes=2, within="1ms")
    after = bench.submit(array="1-1000")
    bench.end(before, 1)
    hosts = list(bench.state.nodes)
    apart = [[0 if a == b else 5000 for b in hosts] for a in hosts]
    bench.scheduler.placer.searches.topology = Topology.from_matrix(apart, hosts)
    for task in (2, 3, 4):
        bench.end(before, task)
    bench.wait(2)

    assert bench.nodes_of(job) == []
    assert bench.status(after).tasks["scheduled"] == 4


def test_near_follows_a_host_or_a_job(cluster_of):
    bench = cluster_of()
    racks(bench, 3, 3)
    first = bench.submit(near="1-2")
    second = bench.submit(near=first, nodes=2)

    assert (bench.nodes_of(first), racks_of(bench, second)) == (["1-2"], {"1"})


def proactive_cases():
    if not CASES.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="the case file is absent"))]
    return json.loads(CASES.read_text())["place"]


@pytest.mark.parametrize("case", proactive_cases())
def test_each_proactive_descriptor_has_a_spelling(case):
    bench, k, hosts = Bench(), case["k"], [str(host) for host in range(len(case["cpus"]))]
    rows = case.get("matrix") or [[0 if a == b else 100 for b in hosts] for a in hosts]
    bench.scheduler.placer.searches.topology = Topology.from_matrix(rows, hosts)
    for host, cpus in zip(hosts, case["cpus"], strict=True):
        bench.join(host, cpus=cpus)
    job = bench.submit(
        **{
            "arbitrary": {"ranks": k, "anywhere": True},
            "best proximity": {"ranks": k},
            "threshold proximity": {"ranks": k, "within": f"{case.get('threshold', 10**9)}us"},
            "single host": {"ranks": k, "single_host": True},
            "single host exclusive": {"ranks": k, "single_host": True, "exclusive": True},
            "multiple hosts exclusive": {"ranks": k, "exclusive": True},
            "different hosts exclusive": {"nodes": k, "exclusive": True},
        }[case["descriptor"]]
    )

    chosen = [int(host) for host in bench.nodes_of(job)]
    assert len(chosen) == (k if case["placed"] else 0)
    assert set(chosen) <= set(case.get("hosts_within", chosen))
    if "diameter" in case:
        assert bench.status(job).diameter_us == case["diameter"]
    if "unused_cpus_at_most" in case:
        reserved = sum(case["cpus"][int(host)] for host in bench.state.exclusive) or k
        assert reserved - k <= case["unused_cpus_at_most"]


specs = st.fixed_dictionaries(
    {"cpus": st.sampled_from([0.25, 1, 2]), "memory": st.sampled_from(["0", "300M", "1G"])},
    optional={"ranks": st.integers(1, 3), "exclusive": st.booleans(), "array": st.just("0-2")},
)


@for_examples(st.lists(specs, max_size=10), st.randoms(use_true_random=False), quick=15, full=60)
def test_no_node_is_ever_overfull_and_all_work_ends(jobs, random):
    bench = Bench("a", "b", "c", cpus=2)
    ids = [bench.submit(**spec) for spec in jobs]
    while running := bench.running():
        for name in "abc":
            here = [jobs[a.job - 1] for a in running for rank in a.ranks if rank.node == name]
            assert sum(spec["cpus"] for spec in here) <= 2
            assert sum({"0": 0, "300M": 300, "1G": 1024}[spec["memory"]] for spec in here) <= 1024
            guests = {a.token for a in running if any(rank.node == name for rank in a.ranks)}
            assert len(guests) == 1 or not any(spec.get("exclusive") for spec in here)
        attempt = random.choice(running)
        bench.finish(attempt.job, attempt.task)
        if random.random() < 0.1:
            bench.restart()

    assert {bench.status(job).state for job in ids} <= {"completed"}
    bench.check()

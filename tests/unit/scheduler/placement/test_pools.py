"""Pools: where a job may run, what it says while it waits, and how many nodes each pool needs."""

import random

import pytest

from tests.support.monitor import Counting, samples
from tests.support.rights import add_user
from volery.messages.pools import PoolSettings
from volery.messages.profile import Sharing
from volery_services.dashboard.monitor import checks
from volery_services.dashboard.monitor.metrics import render
from volery_services.scheduler.state.rules import Rules

CPU = {"max_nodes": 10, "cpus": 4, "memory": "8G"}
GPU = CPU | {"gpus": 2}


def cluster(**pools):
    return Counting(rules=Rules(pools={name: PoolSettings(**it) for name, it in pools.items()}))


def needed(bench):
    return {name: pool.needed for name, pool in bench.statistics().pools.items()}


def grow(bench, pool, name, **profile):
    declared = bench.rules.pools[pool]
    sizes = {"cpus": declared.cpus, "memory": declared.memory, "gpus": declared.gpus}
    bench.join(name, pool=pool, **sizes | profile)


def test_a_job_runs_in_the_pool_that_it_asks_for_and_otherwise_in_any(cluster_of):
    bench = cluster_of("plain", cpus=2)
    bench.join("fast", pool="ssd", cpus=2)

    assert bench.nodes_of(bench.submit(pool="ssd")) == ["fast"]
    assert [bench.nodes_of(bench.submit()) for _ in range(3)] == [["plain"], ["plain"], ["fast"]]
    assert "1 outside the pool ssd" in bench.status(bench.submit(pool="ssd")).reason


def test_a_job_for_an_empty_pool_waits_for_it_to_grow_and_raises_no_alarm():
    bench = cluster(gpu=GPU)
    grow(bench, "gpu", "old")
    bench.report("old", leaving=True)
    bench.fail("old")

    submitted = bench.ask("submit", command=["true"], pool="gpu")

    assert submitted.warning is None
    reason = "waiting for pool gpu to grow (it has 0 of at most 10 nodes)"
    assert bench.status(submitted.id).reason == bench.ask("why", id=submitted.id).reason == reason
    assert checks.find(bench.observation(), {}).found == {}
    found = samples(render(bench.observation(), None).decode())
    assert (found["pool_nodes{gpu}"], found["pool_nodes_needed{gpu}"]) == (0, 1)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (
            {"pool": "gpus"},
            "no nodes and no autoscaler (other pools: gpu); did you mean the pool gpu?",
        ),
        ({"pool": "gpu", "gpus": 3}, "pool gpu cannot grow for it (nodes with under 3 GPUs)"),
        ({"pool": "gpu", "nodes": 11}, "at most 10 node(s)"),
        ({"cpus": 5}, "no pool can grow for it (gpu, nodes with under 5 CPUs)"),
    ],
)
def test_a_job_that_no_growth_would_start_is_told_so(job, words):
    bench = cluster(gpu=GPU)

    assert words in bench.ask("submit", command=["true"], **job).warning
    assert needed(bench) == {"gpu": 0}
    assert bench.statistics().misfits.count == 1


@pytest.mark.parametrize(
    ("job", "nodes"),
    [
        ({}, 1),
        ({"array": "1-9"}, 3),
        ({"array": "1-12", "cpus": 1.333}, 4),
        ({"array": "1-3", "cpus": 3}, 3),
        ({"array": "1-4", "memory": "5G"}, 4),
        ({"array": "1-1000000"}, 10),
        ({"array": "1-77", "max_running": 1}, 1),
        ({"begin": "+1h"}, 0),
        ({"ranks": 9}, 3),
        ({"nodes": 3}, 3),
        ({"nodes": 3, "array": "1-8"}, 6),
        ({"ranks": 3, "single_host": True, "array": "1-4"}, 4),
        ({"exclusive": True, "array": "1-2"}, 2),
        ({"service": True, "replicas": 5}, 2),
    ],
)
def test_a_pool_that_grows_as_it_is_told_starts_the_work_and_needs_no_more(job, nodes):
    bench = cluster(cpu=CPU)
    submitted = bench.state.jobs[bench.submit(**job)]
    assert needed(bench) == {"cpu": nodes}

    with bench.in_one_batch():
        for number in range(nodes):
            grow(bench, "cpu", f"n{number}")

    assert needed(bench) == {"cpu": nodes}
    assert submitted.startable == 0 or nodes == 10


def test_tasks_that_no_new_node_would_help_are_not_counted():
    bench = Counting("a", cpus=4)
    first = bench.submit(array="1-50", max_running=1)
    bench.submit(array="1-25", after=[first])
    bench.submit(gpus=1)
    bench.submit(require={"rack": "9"})

    assert bench.statistics().figures.tasks_queued == 76
    assert needed(bench) == {"default": 1}


def test_the_jobs_of_one_team_count_only_up_to_its_limit():
    bench = cluster(cpu=CPU)
    bench.ask("add-team", team="ml", limits={"cpus": 8})
    for user in ("bob", "cat"):
        add_user(bench, user, team="ml")
        bench.submit(user, array="1-100")
    assert needed(bench) == {"cpu": 2}

    bench.ask("set-user", user="cat", team=None)

    assert needed(bench) == {"cpu": 10}
    assert bench.statistics().teams["ml"].tasks_queued == 100


def test_work_grows_the_pool_that_suits_it_best_and_never_gpus_that_it_would_not_use():
    bench = cluster(gpu=GPU, spare=CPU, default=CPU, theirs=CPU | {"team": "ml", "lend": True})
    bench.submit(array="1-48", preemptible=True)
    assert needed(bench) == {"default": 10, "spare": 2, "gpu": 0, "theirs": 0}

    bench.submit(array="1-999")
    bench.submit(gpus=1, array="1-3")

    assert needed(bench) == {"default": 10, "spare": 10, "gpu": 2, "theirs": 0}


def test_idle_nodes_are_not_needed_and_one_that_is_out_of_service_is_made_up_for():
    bench = cluster(cpu=CPU)
    grow(bench, "cpu", "a")
    assert needed(bench) == {"cpu": 0}

    bench.ask("drain", node="a")
    bench.submit()

    assert needed(bench) == {"cpu": 2}


def test_a_node_that_is_reserved_apart_does_not_keep_its_pool_from_growing():
    bench = cluster(cpu=CPU)
    bench.ask("add-team", team="ml")
    grow(bench, "cpu", "by-admin")
    grow(bench, "cpu", "by-agent", team="ml", cpus=8)
    bench.ask("reserve", nodes=["by-admin"], team="ml")
    bench.submit()

    assert needed(bench) == {"cpu": 3}


def test_borrowers_keep_no_node_and_a_crashing_service_only_one():
    bench = cluster(cpu=CPU, theirs=CPU | {"team": "ml", "lend": True})
    grow(bench, "theirs", "a", team="ml", lend=True)
    assert bench.nodes_of(bench.submit(preemptible=True)) == ["a"]
    grow(bench, "cpu", "b")
    bench.end(bench.submit(service=True), code=1)

    assert needed(bench) == {"cpu": 1, "theirs": 0}


def test_a_pool_does_not_grow_again_for_what_its_nodes_turned_out_not_to_hold():
    bench = cluster(cpu=CPU)
    add_user(bench, "bob", limits={"cpus": 2})
    bench.submit("bob", exclusive=True)
    assert needed(bench) == {"cpu": 0}
    bench.submit(memory="8G")
    assert needed(bench) == {"cpu": 1}

    grow(bench, "cpu", "a", memory=7 << 30)
    assert needed(bench) == {"cpu": 0}
    bench.fail("a")

    assert needed(bench) == {"cpu": 0}


def test_a_pool_does_not_grow_again_for_an_image_that_its_nodes_cannot_run():
    bench = cluster(cpu=CPU)
    bench.submit(image="tool")
    assert needed(bench) == {"cpu": 1}

    grow(bench, "cpu", "a", features=(), image_problem="umoci is not installed")
    assert needed(bench) == {"cpu": 0}
    bench.fail("a")

    assert needed(bench) == {"cpu": 0}


def test_a_gang_grows_no_pool_whose_services_leave_it_too_little():
    bench = cluster(default=CPU | {"max_nodes": 4}, spare=CPU)
    for name in "abc":
        grow(bench, "default", name)
    bench.submit(service=True, replicas=3, cpus=4)
    job = bench.submit(nodes=3)

    assert needed(bench) == {"default": 3, "spare": 3}
    assert "pool spare to grow" in bench.status(job).reason


def test_a_gang_asks_only_for_the_hosts_that_it_lacks():
    bench = cluster(cpu=CPU)
    bench.join("static", cpus=4)
    bench.submit(nodes=3)
    assert needed(bench) == {"cpu": 2, "default": 0}

    for name in ("pod-1", "pod-2"):
        grow(bench, "cpu", name, host="shared")

    assert needed(bench)["cpu"] == 3


def test_users_who_cannot_share_a_node_need_one_each():
    bench = cluster(cpu=CPU)
    grow(bench, "cpu", "a", sharing=Sharing.SERIAL)
    for user in ("bob", "cat", "dan"):
        bench.submit(user)

    assert needed(bench) == {"cpu": 3}


@pytest.mark.parametrize("seed", range(20))
def test_following_the_figure_runs_any_mix_of_work_and_ends_at_zero(seed):
    chance, bench, joined = random.Random(seed), cluster(cpu=CPU, gpu=GPU), 0
    for _ in range(8):
        shape = chance.choice(
            [{}, {"array": "1-7"}, {"ranks": 6}, {"nodes": 4}, {"exclusive": True}]
        )
        size = chance.choice([{}, {"cpus": 3}, {"gpus": 1}, {"memory": "5G"}, {"pool": "gpu"}])
        bench.submit(chance.choice(["bob", "cat"]), **shape, **size)

    for _ in range(200):
        for pool, wanted in needed(bench).items():
            own = [name for name, node in bench.state.nodes.items() if node.profile.pool == pool]
            if len(own) < wanted:
                grow(bench, pool, f"n{(joined := joined + 1)}")
            for name in [name for name in own if not bench.state.loads[name].ranks][
                : max(len(own) - wanted, 0)
            ]:
                bench.silence(name, 60)
                bench.ask("remove", node=name)
        if bench.running() and chance.random() < 0.5:
            attempt = chance.choice(bench.running())
            bench.finish(attempt.job, attempt.task)
        bench.wait(1)

    assert {job.state for job in bench.state.jobs.values()} == {"completed"}
    assert not bench.state.nodes


def test_a_pool_does_not_grow_for_a_job_that_names_a_node():
    bench = cluster(cpu=CPU)
    grow(bench, "cpu", "a")
    bench.submit(node=["a"], array="0-99")
    assert needed(bench) == {"cpu": 1}

    bench.submit(exclude=["a"])

    assert needed(bench) == {"cpu": 2}

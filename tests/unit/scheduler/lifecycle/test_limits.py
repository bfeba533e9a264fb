"""Limits on what a user runs at once, on priority and on the queue."""

import contextlib
import random

import pytest

from tests.support.rights import limit, refused
from volery import VoleryError

HELD = "held by its user's limit: "


def tasks_of(bench, user):
    return [a for a in bench.running() if bench.state.jobs[a.job].user == user]


@pytest.mark.parametrize(
    ("limits", "asked", "words"),
    [
        ({"cpus": 2.5}, {}, "bob may use 2.5 CPUs at once, and is using 2 CPUs"),
        ({"cpus": 4}, {"ranks": 2}, "bob may use 4 CPUs at once, and is using 4 CPUs"),
        ({"gpus": 2}, {"gpus": 1}, "bob may use 2 GPUs at once, and is using 2 GPUs"),
        (
            {"memory": "2G"},
            {"memory": "1G"},
            "bob may use 2 GiB of memory at once, and is using 2 GiB of memory",
        ),
    ],
)
def test_tasks_run_up_to_the_limit_and_the_rest_say_why_they_wait(team, limits, asked, words):
    limit(team, "bob", **limits)
    array, later = team.submit("bob", array="0-2", **asked), team.submit("bob", **asked)

    assert len(team.running()) == 2
    assert team.status(array).reason == f"0 of 3 tasks ended; {HELD}{words}"
    why = team.ask("why", "bob", id=later)
    assert (why.reason, why.starts_on, why.expected_start) == (HELD + words, [], None)
    assert team.ask("plan", "bob", command=["true"], **asked).reason == HELD + words

    team.finish(array, 0)
    team.finish(array, 1)
    assert {(a.job, a.task) for a in team.running()} == {(array, 2), (later, 0)}


@pytest.mark.parametrize("policy", ["fcfs", "easy", "default"])
def test_a_job_that_its_limit_holds_back_keeps_nothing_from_others(cluster_of, policy):
    bench = cluster_of("a", cpus=4, policy=policy)
    bench.ask("set-defaults", limits={"cpus": 2})
    bench.submit("bob", cpus=2)
    held, other = bench.submit("bob", cpus=2), bench.submit("eve", cpus=2)

    assert (bench.nodes_of(held), bench.nodes_of(other)) == ([], ["a"])


def test_a_limit_on_gpus_holds_back_no_job_without_them(team):
    limit(team, "bob", gpus=1)
    team.submit("bob", gpus=1, array="0-1")

    assert team.attempt(team.submit("bob"))


def test_a_change_applies_at_once_and_stops_nothing_that_runs(team):
    array = team.submit("bob", array="0-99")
    limit(team, "bob", cpus=2)
    assert len(team.running()) == 8
    assert not any(attempt.stopping for attempt in team.running())

    for task in range(7):
        team.finish(array, task)
    assert len(team.running()) == 2

    limit(team, "bob", cpus=None)
    assert len(team.running()) == 8


def test_a_queued_job_that_a_lowered_limit_rules_out_says_so(team):
    team.submit("eve", cpus=4, nodes=2)
    wide = team.submit("bob", cpus=4)
    limit(team, "bob", cpus=3)

    assert team.status(wide).reason == f"{HELD}a task takes 4 CPUs, and bob may use 3 CPUs at once"


def test_own_limits_go_before_the_defaults_one_by_one(team):
    team.ask("set-defaults", limits={"cpus": 1, "priority": 0})
    limit(team, "bob", cpus=3)
    for user in ("bob", "eve", "unlisted"):
        team.submit(user, array="0-9")

    assert [len(tasks_of(team, user)) for user in ("bob", "eve", "unlisted")] == [3, 1, 1]
    limits = team.ask("whoami", "bob").limits
    assert (limits.cpus, limits.priority, limits.gpus) == (3, 0, None)


@pytest.mark.parametrize(
    ("limits", "asked", "words"),
    [
        ({"priority": 0}, {"priority": 1}, "priority: bob may use 0 at most"),
        ({"priority": -1}, {}, "priority: bob may use -1 at most"),
        ({"cpus": 3}, {"ranks": 4}, "could never run: a task takes 4 CPUs, and bob may use 3 CPUs"),
        ({"cpus": 0}, {}, "could never run"),
        ({"gpus": 0}, {"gpus": 1}, "a task takes 1 GPU, and bob may use 0 GPUs"),
        ({"memory": "1G"}, {"memory": "2G"}, "a task takes 2 GiB of memory"),
        ({"memory": "1G"}, {}, "memory: bob may use 1 GiB of memory, so each job must ask"),
        ({"queued_jobs": 0}, {}, r"bob may have 0 job\(s\) queued or running"),
    ],
)
def test_a_job_beyond_a_limit_is_refused_by_every_way_in(team, limits, asked, words):
    limit(team, "bob", **limits)
    job = {"command": ["true"]} | asked

    for verb, request in ("submit", job), ("plan", job), ("graph", {"jobs": [job]}):
        with refused("denied", words):
            team.ask(verb, "bob", **request)
    assert not team.state.jobs
    assert team.submit("eve", **asked)


def test_the_queue_takes_a_job_again_once_one_has_ended(team):
    limit(team, "bob", queued_jobs=2)
    first, _ = team.submit("bob", key="first"), team.submit("bob", array="1-1000")

    with refused("denied", "and has 2$"):
        team.submit("bob")
    assert team.submit("bob", key="first") == first
    team.finish(first)
    team.restart()
    assert team.submit("bob")
    with refused("denied"):
        team.submit("bob")


def test_a_graph_that_would_pass_the_limit_is_refused_whole(team):
    limit(team, "bob", queued_jobs=2)

    with refused("denied", "and has 0; this adds 3"):
        team.ask("graph", "bob", jobs=[{"command": ["true"]}] * 3)
    assert not team.state.jobs


def test_a_retry_is_held_to_the_owners_limits_with_the_dependants_that_it_brings_back(team):
    limit(team, "bob", queued_jobs=2)
    team.end(parent := team.submit("bob"), code=1)
    child = team.submit("bob", after=[parent])
    team.submit("bob", after=[child], priority=5)

    with refused("denied", "job 1 cannot be retried: .* this adds 3"):
        team.ask("retry", "ada", id=parent)
    limit(team, "bob", queued_jobs=3, priority=0)
    with refused("denied", "job 3 cannot be retried: priority"):
        team.ask("retry", "bob", id=parent)
    limit(team, "bob", priority=5)
    team.ask("retry", "bob", id=parent)
    assert team.state.unfinished["bob"] == 3


def test_a_service_is_scaled_only_as_far_as_the_limit(team):
    limit(team, "bob", cpus=1)
    service = team.submit("bob", service=True)

    assert HELD in team.ask("scale", "bob", id=service, replicas=2).reason
    assert len(team.running()) == 1


def test_an_exclusive_job_counts_for_its_whole_host(team):
    limit(team, "bob", cpus=3)
    whole = team.submit("bob", exclusive=True)
    assert team.status(whole).reason.startswith(f"{HELD}a task takes 4 CPUs")

    limit(team, "bob", cpus=4)
    assert team.attempt(whole)
    assert team.status(team.submit("bob")).reason.endswith("and is using 4 CPUs")


@pytest.mark.parametrize(
    ("limits", "asked", "running"),
    [
        ({"gpus": 0}, {}, 0),
        ({"gpus": 0}, {"require": {"size": "large"}}, 0),
        ({"gpus": 0}, {"require": {"size": "small"}}, 2),
        ({"gpus": 4}, {"require": {"size": "large"}}, 1),
        ({"cpus": 15}, {"nodes": 2}, 0),
        ({"cpus": 15}, {"ranks": 9, "require": {"size": "large"}}, 0),
        ({"cpus": 16}, {"ranks": 9, "require": {"size": "large"}}, 1),
    ],
)
def test_whole_hosts_of_mixed_sizes_never_take_a_user_over(cluster_of, limits, asked, running):
    bench = cluster_of("l1", "l2", "l3", "l4", cpus=8, gpus=4, labels={"size": "large"})
    bench.ask("set-defaults", limits=limits)
    whole = bench.submit("bob", exclusive=True, array="0-9", **asked)
    for name in ("s1", "s2"):
        bench.join(name, cpus=1, labels={"size": "small"})

    assert len(bench.running()) == running
    assert ("its largest possible hosts" in bench.status(whole).reason) == (not running)


def test_no_more_is_preempted_than_the_limit_lets_start(team):
    limit(team, "bob", cpus=2)
    team.submit("eve", array="1-8", preemptible=True)
    team.submit("bob", array="1-8", priority=1)
    team.wait(2)

    assert sum(bool(attempt.stopping) for attempt in team.running()) == 2


@pytest.mark.parametrize("seed", range(12))
def test_nothing_starts_beyond_a_limit_and_all_ends_once_it_is_lifted(team, seed):
    chance, caps = random.Random(seed), {"bob": None, "eve": None}

    def use(user):
        jobs = (team.state.jobs[attempt.job] for attempt in tasks_of(team, user))
        return sum(job.spec.cpus * job.spec.rank_count for job in jobs)

    for _ in range(60):
        before = {attempt.token for attempt in team.running()}
        _random_step(team, chance, caps)
        for user, cap in caps.items():
            if cap is not None and {attempt.token for attempt in tasks_of(team, user)} - before:
                assert use(user) <= cap
    for user in caps:
        limit(team, user, cpus=None)
    team.wait(3600)
    while running := team.running():
        team.finish(running[0].job, running[0].task)

    assert [job.reason for job in team.ask("jobs").jobs if not job.state.ended] == []
    assert not +team.state.unfinished


def _random_step(bench, chance, caps):
    user, draw = chance.choice(list(caps)), chance.random()
    with contextlib.suppress(VoleryError):
        if draw < 0.35:
            shape = chance.choice([{}, {"array": "0-3"}, {"ranks": 2}, {"memory": "1G"}])
            bench.submit(user, cpus=chance.choice([0.5, 1, 2]), retries=1, **shape)
        elif draw < 0.5:
            caps[user] = chance.choice([None, 1, 2, 3.5])
            limit(bench, user, cpus=caps[user])
        elif draw < 0.55:
            bench.restart()
        elif draw < 0.65:
            bench.ask(chance.choice(["cancel", "retry"]), id=chance.randint(1, 10))
        elif draw < 0.7:
            bench.wait(30)
        elif running := bench.running():
            attempt, code = chance.choice(running), chance.choice([0, 0, 1])
            for rank in range(len(attempt.ranks)):
                bench.end(attempt.job, attempt.task, rank, code=code)

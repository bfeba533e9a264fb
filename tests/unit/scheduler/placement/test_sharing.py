"""Whose jobs a node takes, and how users take turns on one that cannot keep them apart."""

import random

import pytest

from tests.support.rights import add_user
from volery.messages.profile import Sharing
from volery.messages.protocol import Cause, RankEnd
from volery_services.scheduler.placement.order import OVERDUE_AFTER_VIRTUAL

POLICIES = ["default", "fcfs", "easy", "fair", "default+pack"]


@pytest.fixture
def serial(cluster_of):
    def make(*nodes, **options):
        bench = cluster_of(*nodes, **{"cpus": 4, "sharing": Sharing.SERIAL} | options)
        add_user(bench, "bob")
        add_user(bench, "eve")
        return bench

    return make


def users_on(bench, node):
    return [bench.state.jobs[a.job].user for a in bench.state.attempts_on(node)]


def finish_oldest(bench):
    bench.wait(1)
    attempt = min(bench.running(), key=lambda attempt: attempt.placed_at)
    bench.finish(attempt.job, attempt.task)


@pytest.mark.parametrize(
    ("profile", "running", "shown"),
    [
        ({"sharing": "isolated"}, ["alice", "bob"], "any users, side by side"),
        ({"sharing": "trusted"}, ["alice", "bob"], "trusted users, side by side"),
        ({"sharing": "serial"}, ["bob"], "one user at a time, now bob"),
        ({"sharing": "admin"}, ["alice"], "isolate them or set `trust_users`"),
        ({"sharing": "admin", "hides_credential": True}, ["alice"], "set `clean` or"),
        ({"sharing": "of-a-later-release"}, ["alice"], "the first admin only"),
        ({"sharing": "", "isolation": "accounts"}, ["bob"], "one user at a time"),
        ({"sharing": "", "isolation": "landlock"}, ["bob"], "one user at a time"),
        ({"sharing": "", "isolation": "none"}, ["alice"], "upgrade the agent"),
    ],
)
def test_a_node_takes_the_users_that_it_can_keep_apart(serial, profile, running, shown):
    bench = serial("a", **profile)

    bench.submit("bob")
    bench.submit("alice")

    assert sorted(users_on(bench, "a")) == running
    assert shown in bench.node("a").sharing


def test_one_person_has_all_of_a_node_that_isolates_nothing(cluster_of):
    bench = cluster_of("a", cpus=2, sharing=Sharing.ADMIN)

    bench.submit(array="1-2")

    assert users_on(bench, "a") == ["alice", "alice"]
    assert bench.node("a").sharing == "the first admin only"


def test_why_says_that_a_node_is_the_first_admins(serial):
    bench = serial("a", sharing=Sharing.ADMIN)

    why = bench.ask("why", "bob", id=(job := bench.submit("bob")))

    assert "1 for the first admin only (jobs can read the agent's credential" in why.reason
    assert why.expectation == "not until a node that suits it is in service"
    bench.join("a", sharing=Sharing.TRUSTED)
    assert bench.nodes_of(job) == ["a"]


def test_why_says_whose_turn_it_is_and_when_it_ends(serial):
    bench = serial("a")
    first = bench.submit("bob", time="10m")

    why = bench.ask("why", "eve", id=(job := bench.submit("eve")))

    assert "1 taking one user at a time and running another user's jobs" in why.reason
    assert why.expected_start == bench.now + 600
    bench.finish(first)
    assert bench.nodes_of(job) == ["a"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_stream_of_one_users_jobs_does_not_starve_another(serial, policy):
    bench = serial("a", policy=policy)
    for _ in range(3):
        bench.submit("bob")
    waiting = bench.submit("eve")

    ended = 0
    while ended < 100 and not bench.nodes_of(waiting):
        bench.submit("bob")
        finish_oldest(bench)
        ended += 1

    # The default policy lets a job backfill if it should end in time, until the other is overdue.
    assert ended <= (4 * (OVERDUE_AFTER_VIRTUAL + 2) if "default" in policy else 3)


def test_short_tasks_are_not_prefetched_of_a_user_who_waits(serial):
    bench = serial("a", cpus=1)
    flood, done = bench.submit("bob", array="1-100000"), RankEnd(cause=Cause.EXIT, exit_code=0)

    def finish_one():
        bench.tell(
            flood, next(iter(bench.state.jobs[flood].allocated())).task, end=done, took_s=0.01
        )

    finish_one()
    waiting = bench.submit("eve")
    for _ in range(len(users_on(bench, "a"))):
        finish_one()

    assert bench.nodes_of(waiting) == ["a"]


@pytest.mark.parametrize("policy", ["default", "fair"])
def test_two_floods_take_turns_that_each_fill_the_node(serial, policy):
    bench = serial("a", policy=policy)
    for user in ("bob", "eve"):
        bench.submit(user, array="1-100")
    turns = []

    for _ in range(60):
        before = set(users_on(bench, "a"))
        finish_oldest(bench)
        if set(after := users_on(bench, "a")) != before:
            turns.append(after)

    assert {tuple(turn) for turn in turns} == {("bob",) * 4, ("eve",) * 4}


def test_a_user_fills_one_node_before_taking_an_empty_one(serial):
    bench = serial("a", "b")
    bench.submit("bob", array="1-3")

    job = bench.submit("eve")

    assert bench.nodes_of(job)


def test_one_persons_tasks_are_still_spread(cluster_of):
    bench = cluster_of("a", "b", cpus=4, sharing=Sharing.SERIAL)

    bench.submit(array="1-2")

    assert users_on(bench, "a") == users_on(bench, "b") == ["alice"]


def test_nobody_waits_for_a_node_that_runs_another_users_service(serial):
    bench = serial("a")
    service = bench.submit("bob", service=True)

    why = bench.ask("why", "eve", id=(job := bench.submit("eve")))

    assert "running another user's service" in why.reason
    assert bench.nodes_of(bench.submit("bob")) == ["a"]
    bench.finish(job + 1)
    bench.ask("cancel", "bob", id=service)
    bench.obey_stop(service)
    assert bench.nodes_of(job) == ["a"]


def test_preemption_clears_the_whole_node_of_the_other_user(serial):
    bench = serial("a")
    low = bench.submit("bob", array="0-1", preemptible=True)

    urgent = bench.submit("eve", priority=5)
    for task in (0, 1):
        bench.obey_stop(low, task)

    assert bench.nodes_of(urgent) == ["a"]
    assert users_on(bench, "a") == ["eve"]


@pytest.mark.parametrize("policy", POLICIES)
def test_users_never_meet_and_all_their_jobs_end(serial, policy):
    bench, chance = serial("a", "b", "c", policy=policy), random.Random(policy)
    shapes = [{}, {"array": "1-5"}, {"ranks": 6, "anywhere": True}, {"time": "1m"}, {"cpus": 3}]
    jobs = []

    while len(jobs) < 60 or bench.running():
        if len(jobs) < 60 and (chance.random() < 0.4 or not bench.running()):
            user = chance.choice(["alice", "bob", "eve"])
            jobs.append(bench.submit(user, **chance.choice(shapes)))
        else:
            finish_oldest(bench)
        assert all(len(set(users_on(bench, node))) <= 1 for node in "abc")

    assert {bench.status(job).state for job in jobs} == {"completed"}

"""Jobs that begin later, and schedules."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import ValidationError

from tests.support.rights import add_user, limit, refused
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner, ReviewBlobs
from volery_services.scheduler.api import store_queries

PARIS = ZoneInfo("Europe/Paris")
JOB = {"command": ["true"]}


@pytest.fixture
def bench(cluster_of):
    go_to(bench := cluster_of("a", cpus=8), "2030-01-01T00:00:30Z")
    return bench


def go_to(bench, time):
    bench.wait(datetime.fromisoformat(time).timestamp() - bench.now)


def add(bench, cron="*/10 * * * *", user="alice", **fields):
    return bench.ask("add-schedule", user, **{"schedule": "s", "cron": cron, "job": JOB} | fields)


def ticks(bench):
    return [job.spec.env["VOLERY_TICK"] for job in bench.state.jobs.values()]


@pytest.mark.parametrize("begin", ["+90s", "2030-01-01T01:02:00+01:00", 1893456120])
def test_a_job_starts_at_its_begin_and_no_sooner_through_a_failover(bench, begin):
    job = bench.submit(begin=begin, key="k")
    assert bench.status(job).reason == "it may begin at 2030-01-01T00:02:00Z, in 1 min 30 s"
    assert bench.ask("why", id=job).is_blocked

    bench.restart()
    bench.wait(89.9)
    assert bench.submit(begin=begin, key="k") == job
    assert not bench.running()

    bench.wait(0.1)
    assert bench.nodes_of(job) == ["a"]


def test_a_job_that_may_not_begin_yet_holds_up_nobody_and_plan_says_so(bench):
    bench.submit(begin="+1h", cpus=8, priority=9)

    assert bench.nodes_of(bench.submit(begin="2029-01-01T00:00Z", cpus=8))
    assert "it may begin at" in bench.ask("plan", **JOB, begin="+1h").reason


def test_a_retry_does_not_bring_the_begin_forward(bench):
    bench.ask("cancel", id=(job := bench.submit(begin="+1h")))
    bench.ask("retry", id=job)
    assert not bench.running()

    bench.wait(3600)
    assert bench.running()


def test_a_tick_makes_one_job_whichever_leader_sees_it(bench):
    add(bench, overlap="allow")

    for _ in range(35):
        bench.wait(60)
        bench.restart()

    assert ticks(bench) == [f"2030-01-01T00:{minute}:00Z" for minute in (10, 20, 30)]
    assert (bench.status(1).name, bench.status(1).tags) == ("s", {"schedule": "s"})


def test_a_tick_is_skipped_while_the_last_job_has_not_ended_and_the_feed_says_so(bench):
    add(bench)
    bench.wait(600)
    bench.wait(600)

    skipped = bench.changes()[-1]
    assert (skipped.state, skipped.tags) == ("refused", {"schedule": "s"})
    assert skipped.reason == "the tick of 2030-01-01T00:20:00Z made no job: job 1 has not ended"
    assert bench.ask("schedules").schedules[0].last_tick == skipped.reason

    bench.finish(1)
    bench.wait(600)
    assert ticks(bench) == ["2030-01-01T00:10:00Z", "2030-01-01T00:30:00Z"]


def test_the_ticks_that_downtime_has_missed_make_one_job_for_the_latest(bench):
    add(bench, overlap="allow")

    go_to(bench, "2030-03-05T07:15:00Z")
    bench.wait(1)

    assert ticks(bench) == ["2030-03-05T07:10:00Z"]


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 2 * * *", "2030-03-31", ["03:00+0200"]),
        ("30 2 * * *", "2030-10-27", ["02:30+0200"]),
        ("30 * * * *", "2030-03-31", ["01:30+0100", "03:30+0200", "04:30+0200", "05:30+0200"]),
        ("30 * * * *", "2030-10-27", ["02:30+0200", "02:30+0100", "03:30+0100", "04:30+0100"]),
    ],
)
def test_a_change_of_the_clocks(bench, cron, day, expected):
    go_to(bench, f"{day}T00:00:00Z")
    add(bench, cron, timezone="Europe/Paris", overlap="allow")

    for _ in range(4 * 12):
        bench.wait(300)

    local = (datetime.fromisoformat(tick).astimezone(PARIS) for tick in ticks(bench))
    assert [f"{tick:%H:%M%z}" for tick in local] == expected


def test_a_schedule_that_is_added_in_the_repeated_hour_waits_for_the_next_day(bench):
    go_to(bench, "2030-10-27T02:10:00+01:00")

    next_at = add(bench, "30 2 * * *", timezone="Europe/Paris").next_at

    assert datetime.fromtimestamp(next_at, PARIS).isoformat() == "2030-10-28T02:30:00+01:00"


def test_catching_up_in_the_repeated_hour_names_the_latest_tick(bench):
    add(bench, "0,30 1-3 * * *", timezone="europe/paris")

    go_to(bench, "2030-10-27T02:00:30+01:00")

    assert ticks(bench) == ["2030-10-27T00:30:00Z"]


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_new_leader_waits_for_the_nodes_reports_before_it_skips_a_tick(bench, has_ended):
    add(bench)
    bench.wait(600)
    bench.now += 600
    bench.restart()
    bench.wait(4)

    if has_ended:
        bench.finish(1)
    bench.wait(7)

    assert len(ticks(bench)) == 1 + has_ended
    assert ("made no job" in bench.ask("schedules").schedules[0].last_tick) != has_ended


def test_many_ticks_of_one_user_are_spread_out_and_hold_up_no_other(bench):
    for number in range(25):
        add(bench, schedule=str(number))
    add(bench, user="bob")

    bench.wait(600)
    assert [job.user for job in bench.state.jobs.values()] == ["alice"] * 10 + ["bob"]

    bench.wait(1)
    bench.wait(1)
    assert ticks(bench) == ["2030-01-01T00:10:00Z"] * 26


def test_adding_warns_of_a_job_that_fits_no_node_and_the_list_shows_its_command(bench):
    assert add(bench).warning is None
    job = {"command": ["echo", "a b"], "memory": 536870912}

    assert 'did you mean "512MiB"' in add(bench, job=job, replace=True).warning
    assert bench.ask("schedules").schedules[0].command == "echo 'a b'"


def test_a_pause_is_not_made_up_for(bench):
    add(bench)
    assert bench.ask("pause-schedule", schedule="s").next_at is None
    assert add(bench, "@hourly", replace=True).next_at is None
    bench.wait(4000)
    bench.ask("resume-schedule", schedule="s")
    bench.wait(1)
    assert ticks(bench) == []

    bench.wait(3600)
    bench.ask("remove-schedule", schedule="s")
    bench.finish(1)
    bench.wait(3600)
    assert ticks(bench) == ["2030-01-01T02:00:00Z"]


def test_a_resend_changes_nothing_and_another_schedule_needs_replace(bench):
    assert add(bench) == add(bench)
    for other in ({"cron": "@daily"}, {"job": {"command": ["false"]}}):
        with refused("conflict"):
            add(bench, **other)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cron": "61 * * * *"}, "cron: bad minute"),
        ({"cron": "0 0 30 2 *"}, "cron: bad day"),
        ({"cron": "daily"}, "cron: wrong number"),
        ({"timezone": "Paris"}, "timezone"),
        ({"timezone": "../../etc/passwd"}, "timezone"),
        ({"timezone": "Europe"}, "timezone"),
        ({"timezone": "__init__/x"}, "timezone"),
        ({"timezone": "localtime"}, "timezone"),
    ],
)
def test_a_bad_time_is_refused(bench, fields, words):
    with refused("invalid", words):
        add(bench, **fields)


def test_a_schedules_job_has_no_key(bench):
    with pytest.raises(ValidationError, match="key: a schedule's job cannot"):
        add(bench, job=JOB | {"key": "k"})


def test_a_tick_obeys_the_users_limits_and_revoking_ends_the_schedule(bench):
    add_user(bench, "bob")
    add(bench, user="bob", job=JOB | {"priority": 5})
    limit(bench, "bob", priority=0)
    bench.wait(600)
    assert [(it.state, it.error) for it in bench.changes("bob")] == [("refused", "denied")]

    bench.ask("revoke-user", user="bob")
    assert bench.ask("schedules").schedules == []


def test_only_its_user_and_admins_see_or_change_a_schedule(bench):
    add(bench, user="bob")

    assert bench.ask("schedules", "eve").schedules == []
    with refused("denied"):
        bench.ask("remove-schedule", "eve", schedule="s", user="bob")
    assert bench.ask("pause-schedule", "alice", schedule="s", user="bob").next_at is None


def test_the_files_of_a_schedule_are_needed_for_as_long_as_it_exists(bench):
    review = ReviewBlobs(claims=[BlobOwner("alice", BlobKind.SENT, digest := "a" * 64)])
    add(bench, job=JOB | {"files": digest})
    assert store_queries.review(bench.state, review).needed_until == [None]

    bench.ask("remove-schedule", schedule="s")
    assert store_queries.review(bench.state, review).needed_until == [0]

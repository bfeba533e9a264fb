"""The feed of changes and the audit."""

import random

import pytest

from tests.support.rights import add_node, add_user, hash_of, refused
from volery.wire import encode
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.rules import Rules


def read_all(bench, user="alice", cursor=None, limit=500):
    found = []
    while (page := bench.ask("changes", user, cursor=cursor, limit=limit)).changes:
        found, cursor = found + page.changes, page.cursor
    return found, page.cursor


def audit(bench, **request):
    entries = bench.ask("audit", **request).entries
    return [(it.user, it.action, it.target, it.details) for it in entries]


def flood(bench, user, count):
    chance = random.Random(count)
    with bench.in_one_batch():
        for _ in range(count):
            bench.submit(user, gpus=1, name=chance.randbytes(100).hex())
    bench.wait(1)


def test_the_feed_has_each_state_of_a_job_with_its_key_tags_and_reason(cluster_of):
    bench = cluster_of("a")
    job = bench.submit(key="k", tags={"order": "7"})
    bench.tell(job)
    bench.end(job, code=3)

    changes = bench.changes()

    assert [(it.state, it.reason, it.exit_code, it.ended) for it in changes] == [
        ("queued", "submitted", None, False),
        ("scheduled", "starting on node a", None, False),
        ("running", "running on node a", None, False),
        ("failed", "exited with code 3", 3, True),
    ]
    assert {(it.id, it.key, it.tags["order"], round(it.at)) for it in changes} == {
        (job, "k", "7", bench.now)
    }


def test_a_parents_end_comes_before_its_childs_start(cluster_of):
    bench = cluster_of("a", cpus=2)
    parents = [bench.submit(), bench.submit()]
    child = bench.submit(after=parents)
    _, cursor = read_all(bench)

    with bench.in_one_batch():
        for parent in parents:
            bench.finish(parent)

    assert [it.id for it in bench.changes(cursor=cursor)] == [*parents, child]


@pytest.mark.parametrize("limit", [7, 500])
def test_pages_and_failovers_neither_skip_nor_repeat_a_change(cluster_of, limit):
    bench = cluster_of()
    flood(bench, "alice", 300)
    first, cursor = read_all(bench, limit=limit)
    bench.restart()
    flood(bench, "bob", 10)
    flood(bench, "alice", 300)

    rest, _ = read_all(bench, cursor=cursor, limit=limit)

    assert [it.id for it in first + rest] == [*range(1, 301), *range(311, 611)]
    assert read_all(bench, cursor=first[99].cursor)[0] == first[100:] + rest
    assert bench.changes(since=rest[0].at, limit=3) == rest[:3]
    with refused("invalid", "since: it is in the future"):
        bench.changes(since=bench.now + 3600)


def test_the_end_of_a_job_that_is_forgotten_at_once_stays_in_the_feed(cluster_of):
    bench = cluster_of("a", rules=Rules(keep_jobs_s=0))
    job = bench.submit(key="k")

    with bench.in_one_batch():
        bench.wait(1)
        bench.finish(job)

    assert not bench.state.jobs
    assert (bench.changes()[-1].key, bench.changes()[-1].state) == ("k", "completed")


def test_a_flood_expires_only_its_own_users_cursor(cluster_of):
    bench = cluster_of(rules=Rules(changes_bytes=100_000))
    flood(bench, "bob", 300)
    bobs, alices = read_all(bench, "bob")[0], read_all(bench)[1]

    flood(bench, "alice", 2000)

    with refused("expired", "cursor: it is too old"):
        bench.changes(cursor=alices)
    with refused("expired", "since: it is too old"):
        bench.changes(since=0)
    kept = [it.id for it in read_all(bench)[0]]
    assert kept == list(range(kept[0], 2301))
    assert 100 < len(kept) < 1000
    assert read_all(bench, "bob", cursor="0")[0] == bobs


def test_a_cursor_from_after_a_backup_says_that_a_restore_undid_it(cluster_of):
    bench = cluster_of()
    bench.submit()
    before, backup = read_all(bench)[1], snapshot.load(snapshot.dump(bench.state))
    bench.submit()
    after = read_all(bench)[1]

    backup.head.lineage, bench.now = "", bench.now + 60
    bench.standby = snapshot.load(snapshot.dump(backup))
    bench.elect(backup)
    new = bench.submit()

    with refused("expired", "a restore has undone"):
        bench.changes(cursor=after)
    assert [it.id for it in bench.changes(cursor=before)] == [new]
    assert "restore" in [action for _, action, *_ in audit(bench)]


def test_a_new_user_under_an_old_name_does_not_get_the_old_feed(cluster_of):
    bench = cluster_of(rules=Rules(keep_jobs_s=0))
    add_user(bench, "bob")
    bench.submit("bob")
    bench.ask("revoke-user", user="bob")
    bench.wait(1)

    add_user(bench, "bob", "another password")

    assert bench.changes("bob") == []


def test_the_audit_still_says_who_cancelled_after_a_retry(team):
    since = team.now + 1
    team.wait(2)
    job = team.submit("bob", name="train", gpus=9)
    team.ask("cancel", "ada", id=job)
    team.ask("cancel", "bob", id=job)
    team.ask("retry", "bob", id=job)
    team.status(job)

    assert audit(team, since=since) == [
        ("bob", "submit", "job 1", "train"),
        ("ada", "cancel", "job 1", ""),
        ("bob", "retry", "job 1", ""),
    ]
    assert audit(team, user="ada") == [("ada", "cancel", "job 1", "")]


def test_the_audit_has_every_change_of_users_nodes_limits_and_secrets_but_no_value(cluster_of):
    bench = cluster_of("a")
    add_user(bench, "bob")
    bench.ask("set-user", user="bob", limits={"gpus": 2, "cpus": None})
    bench.ask("set-defaults", limits={"priority": 1})
    add_node(bench, "b")
    bench.ask("drain", node="a", reason="fan")
    bench.ask("set-secret", "bob", secret="TOKEN", value="hush-hush")
    bench.ask("remove-secret", "bob", secret="TOKEN")
    bench.ask("revoke-user", user="bob")

    assert audit(bench) == [
        ("volery-cluster", "join", "node a", "host a, at 127.0.0.1"),
        ("alice", "add-user", "user bob", '{"password_hash":"(not shown)"}'),
        ("alice", "set-user", "user bob", '{"limits":{"cpus":null,"gpus":2}}'),
        ("alice", "set-defaults", "the cluster", '{"limits":{"priority":1}}'),
        ("alice", "add-node", "node b", '{"password_hash":"(not shown)"}'),
        ("alice", "drain", "node a", '{"reason":"fan"}'),
        ("bob", "set-secret", "secret TOKEN", '{"value":"(not shown)"}'),
        ("bob", "remove-secret", "secret TOKEN", ""),
        ("alice", "revoke-user", "user bob", ""),
    ]
    assert hash_of("bob").encode() not in encode(bench.ask("audit"))


def test_a_flood_of_submits_pushes_nothing_else_out_of_the_audit_and_the_gap_is_told(cluster_of):
    bench = cluster_of(rules=Rules(audit_bytes=100_000))
    add_user(bench, "bob")
    assert bench.ask("audit").incomplete_until is None

    flood(bench, "alice", 2000)

    pages = [bench.ask("audit")]
    while pages[-1].cursor:
        pages.append(bench.ask("audit", cursor=pages[-1].cursor))
    first, *targets = [entry.target for page in pages for entry in page.entries]
    assert first == "user bob"
    assert targets == [f"job {job}" for job in range(2001 - len(targets), 2001)]
    assert 500 < len(targets) < 2000
    assert pages[0].incomplete_until

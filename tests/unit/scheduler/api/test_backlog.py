"""Enqueued jobs become jobs exactly once and in order, whichever leader takes them."""

import json
import random
from types import SimpleNamespace

import pytest

from tests.support.bench import Bench
from tests.support.rights import add_user, limit
from volery.messages.intake import EnqueuedBatch, EnqueuedJob, StoredBatch, seq_of
from volery.wire import decode, encode
from volery_services.scheduler.api import backlog
from volery_services.scheduler.api.leader import Leader
from volery_services.scheduler.state import fold, snapshot
from volery_services.scheduler.state.facts import Batch


def stored(sequence, *jobs, user="alice", writer="w", message_id=None):
    payloads = (
        job if isinstance(job, bytes) else json.dumps({"command": ["true"]} | job).encode()
        for job in jobs
    )
    enqueued = [EnqueuedJob(payload, message_id) for payload in payloads]
    batch = EnqueuedBatch(user=user, writer=writer, number=sequence, jobs=enqueued)
    return StoredBatch(sequence, batch)


class Term:
    """A leader that starts from the bench's log, and whose batches may never get there."""

    def __init__(self, bench):
        self.bench = bench
        bench.elect(snapshot.load(snapshot.dump(bench.standby)))
        ticks = iter(range(1 << 30))  # Each item uses up its user's turn.
        self.leader = Leader(bench.scheduler, election=1, cpu_time=lambda: next(ticks))
        self.backlog = self.leader.backlog

    def step(self, *batches, is_stored=True):
        for batch in batches:
            self.backlog.add(batch)
        outbox = self.leader.step(self.bench.now, election=1)
        if outbox.batch and is_stored:
            fold.replay(self.bench.standby, decode(Batch, encode(outbox.batch)))
        return dict(self.leader.messages_for(outbox, True))

    def drain(self, *batches):
        sent = self.step(*batches)
        while self.leader.has_work:
            sent |= self.step()
        return sent

    def send(self, verb, **fields):
        data, subject = json.dumps(fields).encode(), f"volery.api.alice.{verb}"
        self.leader.receive(SimpleNamespace(subject=subject, reply=verb, data=data), 0, None)


@pytest.fixture
def bench(cluster_of):
    return cluster_of()


def names(bench, user="alice"):
    return [job.name for job in bench.state.jobs.values() if job.user == user]


@pytest.mark.parametrize("seed", range(40))
def test_each_becomes_one_job_in_order_through_any_failover(seed):
    chance, bench = random.Random(seed), Bench()
    stream, sent = [], {"alice": [], "bob": [], "eve": []}
    for sequence in range(1, 40):
        own = sent[user := chance.choice(list(sent))]
        jobs = [{"name": f"{sequence}.{index}"} for index in range(chance.randint(1, 3))]
        own += [job["name"] for job in jobs]
        # The last write of a deposed store may land after its successor's first.
        writer = str(sequence // 10 + chance.randint(0, 1))
        stream.append(stored(sequence, *jobs, user=user, writer=writer))

    while stream:
        term = Term(bench)
        for _ in range(chance.randint(1, 12)):
            if chance.random() < 0.1:
                term.backlog.rewind()
            unread = [it for it in stream if it.sequence >= term.backlog.next_sequence]
            is_stored = chance.random() < 0.9
            term.step(*unread[: chance.randint(0, 6)], is_stored=is_stored)
            if not is_stored:
                break
            if chance.random() < 0.3:
                stream = [it for it in stream if it.sequence >= term.backlog.taken_before]

    Term(bench)
    assert {user: names(bench, user) for user in sent} == sent


def test_one_key_is_one_job_and_a_message_id_stands_in_for_a_key(bench):
    Term(bench).drain(
        stored(1, {"key": "a"}, {"key": "a"}),
        stored(2, {}, {}, message_id="b"),
        stored(3, {"key": "c"}, message_id="b"),
        stored(4, {}, user="bob", message_id="b"),
    )

    jobs = [(job.user, job.spec.key) for job in bench.state.jobs.values()]
    assert sorted(jobs) == [("alice", "a"), ("alice", "b"), ("alice", "c"), ("bob", "b")]


def test_refusals_reach_the_feed_in_their_place_with_what_identifies_them(bench):
    add_user(bench, "bob")
    limit(bench, "bob", priority=0)
    jobs = [
        {"key": "first"},
        {"key": "typo", "tags": {"order": "7"}, "cpu": 1},
        b"\xff not JSON",
        {"key": "first", "command": ["false"]},
        {"key": ["odd"], "tags": {"order": 7}},
        {"key": "eager", "priority": 5},
        {"key": "last"},
    ]

    Term(bench).drain(stored(3, *jobs, user="bob"))

    changes = bench.changes("bob")
    assert [(it.key, it.state, it.error) for it in changes] == [
        ("first", "queued", None),
        ("typo", "refused", "invalid"),
        (None, "refused", "invalid"),
        ("first", "refused", "conflict"),
        (None, "refused", "invalid"),
        ("eager", "refused", "denied"),
        ("last", "queued", None),
    ]
    assert (changes[1].tags, changes[1].reason) == ({"order": "7"}, "cpu: unknown field")
    assert changes[2].seq == seq_of(3, 2)
    assert bench.changes("alice") == []


def test_what_a_user_enqueued_before_being_revoked_is_refused(bench):
    add_user(bench, "bob")
    bench.ask("revoke-user", user="bob")

    Term(bench).drain(stored(1, {}, user="bob"))

    assert not bench.state.jobs


def test_a_long_backlog_does_not_delay_another_user(bench):
    flood = [stored(sequence, {}, user="bob") for sequence in range(1, 50)]

    (term := Term(bench)).step(*flood, stored(50, {"name": "mine"}))

    assert (names(bench), len(names(bench, "bob"))) == (["mine"], 1)
    assert term.backlog.taken_before == 2


@pytest.mark.parametrize(
    ("verb", "request_fields", "expected"),
    [
        ("status", {"key": "k"}, {"state": "queued"}),
        ("cancel", {"key": "k"}, {"state": "cancelled"}),
        ("cancel", {"tags": {"a": "b"}}, {"ids": [2]}),
    ],
)
def test_a_request_finds_the_job_that_was_enqueued_just_before(
    bench, verb, request_fields, expected
):
    (term := Term(bench)).send(verb, **request_fields)
    assert verb not in term.drain()

    term.backlog.add(stored(1, {}))
    term.backlog.add(stored(2, {"key": "k", "tags": {"a": "b"}}))
    term.backlog.unpark(1)

    assert json.loads(term.drain()[verb]).items() >= expected.items()


def test_a_key_that_is_nowhere_is_not_found(bench):
    (term := Term(bench)).send("wait", key="k")
    term.drain()
    term.backlog.unpark(1)

    assert json.loads(term.drain()["wait"])["error"]["code"] == "not_found"


@pytest.mark.parametrize("job", [{}, {"typo": 1}])
def test_a_poll_of_the_feed_is_answered_in_the_step_that_adds_to_it(bench, job):
    (term := Term(bench)).send("changes")
    assert "changes" not in term.drain(stored(1, {}, user="bob"))

    assert len(json.loads(term.step(stored(2, job))["changes"])["changes"]) == 1


def test_a_backup_carries_the_backlog_and_a_new_stream_starts_over(bench):
    Term(bench).drain(stored(70, {"name": "taken"}))
    waiting = [stored(71, {"name": "carried"}), stored(72, {"name": "also"})]
    for batch in (stored(70, {"name": "taken"}), *waiting):
        bench.standby.head.intake.carry(batch)

    Term(bench).step()
    Term(bench).drain(waiting[1], stored(1, {"name": "new"}, writer="next"))

    assert names(bench) == ["taken", "carried", "also", "new"]
    assert bench.state.head.intake.carried == {}


def test_batches_in_the_place_of_a_lost_end_are_taken_and_those_before_it_are_not_again(bench):
    (term := Term(bench)).drain(kept := stored(1, {"name": "kept"}), stored(2, {"name": "lost"}))

    term.backlog.rewind()
    term.drain(kept, stored(3, {"name": "new"})._replace(sequence=2))

    assert names(bench) == ["kept", "lost", "new"]


def test_a_job_that_breaks_the_check_is_refused_and_the_leader_goes_on(bench, monkeypatch):
    def decode_with_a_fault(model, payload):
        return {}["fault"] if b"odd" in payload else decode(model, payload)

    monkeypatch.setattr(backlog, "decode", decode_with_a_fault)
    Term(bench).drain(stored(1, {"name": "odd"}, {"name": "next"}))

    assert [(it.name, it.error) for it in bench.changes()[:2]] == [
        ("odd", "internal"),
        ("next", None),
    ]


def test_only_a_few_misfits_of_a_step_get_the_reason_that_reads_every_node(cluster_of):
    bench = cluster_of("a")

    Term(bench).drain(stored(1, *({"require": {"host": f"b{n}"}} for n in range(10))))

    reasons = [it.reason for it in bench.changes()]
    assert all(reason.startswith("it fits no present node: ") for reason in reasons)
    assert [it.endswith("its status says why") for it in reasons] == [False] * 3 + [True] * 7


def test_an_end_reaches_the_feed_even_if_a_retry_follows_in_the_same_step(bench):
    job = bench.submit()
    leader = Leader(bench.scheduler, election=1, cpu_time=lambda: 0)
    for verb in ("cancel", "retry"):
        data, subject = json.dumps({"id": job}).encode(), f"volery.api.alice.{verb}"
        leader.receive(SimpleNamespace(subject=subject, reply="", data=data), 0, None)

    fold.replay(bench.standby, leader.step(bench.now, election=1).batch)

    assert [it.state for it in bench.changes()] == ["queued", "cancelled", "queued"]

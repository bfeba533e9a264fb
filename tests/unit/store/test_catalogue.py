"""The store's catalogue, and the scheduler's answers about what is still needed."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.bench import Bench
from volery import VoleryError
from volery.messages import store_queries as questions
from volery.messages.files import BlobKind, checkpoint_name
from volery.messages.protocol import Commit
from volery.messages.store_queries import BlobOwner
from volery_services.scheduler.api import store_queries
from volery_services.scheduler.lifecycle import checkpoints
from volery_services.store.access import RankAccess, UserAccess
from volery_services.store.catalogue import Catalogue, RetentionSettings

DAY = 86_400
DIGEST = "d" * 64


class Store:
    """A catalogue, with a stand-in for the two streams that it describes."""

    def __init__(self):
        self.catalogue = Catalogue(RetentionSettings(size=1 << 40, quota=1 << 40, keep_s=7 * DAY))
        self.streams, self.last = {}, 0

    def append(self, content):
        self.last += 1
        self.streams[self.last] = content
        return self.last

    def put(self, owner, digest, now):
        chunk = self.catalogue.add_chunk(owner, digest, 5000)
        chunk.wanted_at = now
        self.catalogue.on_chunk_stored(chunk, self.append((chunk.scope, digest)))

    def keep(self, owner, digests, now):
        for index in self.catalogue.missing(owner, [(digest, 5000) for digest in digests], now):
            self.put(owner, digests[index], now)
        chunks = [self.catalogue.add_chunk(owner, digest, 5000) for digest in digests]
        blob = self.catalogue.begin(owner, 5000 * len(chunks) or 1, now)
        self.catalogue.attach(blob, chunks)
        self.catalogue.commit(blob, self.append((owner, [c.place for c in chunks])), now)
        return blob

    def remove_dead(self):
        for dead in (self.catalogue.dead_records, self.catalogue.dead_chunks):
            while dead:
                del self.streams[dead.pop()]


owners = st.builds(
    BlobOwner,
    st.sampled_from("uv"),
    st.sampled_from(BlobKind),
    st.sampled_from("ab"),
    st.just(1),
    st.just("t"),
    st.integers(0, 1),
).map(lambda owner: owner._replace(job_token=owner.user))
steps = st.tuples(
    st.sampled_from(["keep", "keep", "put", "drop", "tidy"]),
    owners,
    st.lists(st.sampled_from("pqr"), max_size=3),
)


@given(st.lists(steps, max_size=30))
def test_no_kept_blob_loses_a_chunk_and_nothing_is_left_or_owed_in_the_end(steps):
    store = Store()
    catalogue = store.catalogue
    for now, (verb, owner, digests) in zip(range(0, DAY, 40), steps, strict=False):
        if verb == "keep":
            store.keep(owner, digests, now)
        elif verb == "put":
            store.put(owner, "p", now)
        elif verb == "tidy":
            catalogue.drop_unreferenced(now, is_short_of_room=True)
        elif blob := catalogue.find(*owner.key):
            catalogue.drop(blob)
        store.remove_dead()
        for blob in catalogue.blobs:
            assert store.streams[blob.sequence] == (
                blob.owner,
                [c.place for c in blob.chunks],
            )
            assert all(store.streams[c.place] == (c.scope, c.digest) for c in blob.chunks)

    for blob in list(catalogue.blobs):
        catalogue.drop(blob)
    catalogue.drop_unreferenced(DAY, is_short_of_room=False)
    store.remove_dead()
    assert (store.streams, catalogue.used, catalogue.results_size) == ({}, Counter(), Counter())


def test_an_object_holds_its_room_until_its_address_has_expired():
    catalogue = Store().catalogue
    catalogue.reserve_chunk(BlobOwner("u", BlobKind.SENT, ""), "p", 5000, 0).signed_place = 1 << 63

    catalogue.drop_unreferenced(299, is_short_of_room=True)
    assert (catalogue.used["u"], catalogue.dead_chunks) == (5000, [])
    catalogue.drop_unreferenced(301, is_short_of_room=True)
    assert (catalogue.used["u"], catalogue.dead_chunks) == (0, [1 << 63])


def test_a_chunk_is_known_only_to_its_user_or_its_task():
    store, results = Store(), BlobOwner("u", BlobKind.RESULTS, "r", 1, "t", 0)
    store.keep(sent := BlobOwner("u", BlobKind.SENT, "s"), ["p"], 0)
    store.keep(results, ["q"], 0)

    def missing(owner):
        return store.catalogue.missing(owner, [("p", 5000), ("q", 5000)], 0)

    assert (missing(sent), missing(results._replace(kind=BlobKind.CHECKPOINT))) == ([1], [0])
    assert missing(sent._replace(user="v")) == missing(results._replace(task=1)) == [0, 1]


@pytest.mark.parametrize(
    ("kind", "needed_until", "day", "stays"),
    [
        (BlobKind.SENT, None, 999, True),
        (BlobKind.SENT, 0, 6, True),
        (BlobKind.SENT, 0, 8, False),
        (BlobKind.SENT, 20 * DAY, 26, True),
        (BlobKind.RESULTS, 20 * DAY, 26, True),
        (BlobKind.RESULTS, 20 * DAY, 28, False),
        (BlobKind.CHECKPOINT, 0, 0, False),
    ],
)
def test_time_counts_from_the_last_need(kind, needed_until, day, stays):
    store = Store()
    blob = store.keep(BlobOwner("u", kind, "name"), ["p"], 0)

    store.catalogue.apply_review(blob, needed_until, day * DAY)

    assert bool(store.catalogue.find("u", kind, "name")) == stays


def needed_until(bench, *owners):
    return store_queries.review(bench.state, questions.ReviewBlobs(claims=owners)).needed_until


def node_of(bench, job, task=0, rank=0):
    attempt = bench.attempt(job, task)
    question = questions.CheckRank(node=attempt.ranks[rank].node, token=attempt.token, rank=rank)
    return RankAccess(store_queries.vouch(bench.state, question), attempt.key(rank))


def test_sent_files_are_needed_until_their_users_last_job_ends():
    bench = Bench("a")
    running, queued = bench.submit(files=DIGEST), bench.submit(calls=DIGEST)
    mine, theirs = (
        UserAccess(user).owner_for(BlobKind.SENT, 0, DIGEST) for user in ("alice", "bob")
    )
    bench.finish(running)
    assert needed_until(bench, mine, theirs) == [None, 0]

    bench.wait(5)
    bench.finish(queued)

    assert needed_until(bench, mine) == [bench.now]


def test_results_are_needed_while_a_dependant_waits_but_not_once_superseded():
    bench = Bench("a")
    job = bench.submit(retries=1)
    child = bench.submit(after=[job], require={"no": "node"})
    bench.submit("bob", after=[job], require={"no": "node"})
    first = node_of(bench, job).write_owner
    assert needed_until(bench, first) == [None]
    bench.end(job, code=1, has_results=True)
    bench.wait(60)
    second = node_of(bench, job).write_owner
    bench.end(job, has_results=True)
    assert needed_until(bench, first, second, second._replace(job_token="other")) == [0, None, 0]

    bench.wait(5)
    bench.ask("cancel", id=child)

    assert needed_until(bench, second) == [bench.now]


def test_the_last_two_checkpoints_are_needed_and_any_that_may_yet_count():
    bench = Bench("a", cpus=2)
    job = bench.submit(ranks=2)
    attempt = bench.attempt(job)
    owners = [
        node_of(bench, job).owner_for(BlobKind.CHECKPOINT, number, DIGEST) for number in range(1, 6)
    ]
    for number, rank in [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1), (4, 0)]:
        ref = checkpoint_name(attempt.key(rank), number, DIGEST)
        commit = Commit(token=attempt.token, rank=rank, number=number, ref=ref)
        checkpoints.commit(bench.scheduler.ledger, "a", commit)
    assert needed_until(bench, *owners) == [0, None, None, None, None]

    bench.end(job, rank=0, code=1)
    bench.obey_stop(job, rank=1)

    assert needed_until(bench, *owners) == [0, bench.now, bench.now, 0, 0]


def test_a_node_reads_only_what_its_own_attempt_needs():
    bench = Bench("a", cpus=8)
    bench.join("b", cpus=0.5)
    whole, each, unrelated = (bench.submit(array="0-1") for _ in range(3))
    foreign = bench.submit("bob")
    results = {(a.job, a.task): node_of(bench, a.job, a.task).write_owner for a in bench.running()}
    for job, task in results:
        bench.end(job, task, has_results=True)
    job = bench.submit(array="0-1", after=[whole, foreign], after_each=[each], files=DIGEST)
    node, sibling = node_of(bench, job), node_of(bench, job, 1)

    readable = {key for key, owner in results.items() if node.may_read(owner)}
    assert readable == {(whole, 0), (whole, 1), (each, 0)}
    assert not node.may_list(unrelated, 0)
    assert not node.may_list(each, None)
    assert node.may_read(BlobOwner("alice", BlobKind.SENT, DIGEST))
    assert not node.may_read(BlobOwner("alice", BlobKind.SENT, "e" * 64))
    assert not node.may_read(sibling.owner_for(BlobKind.CHECKPOINT, 1, DIGEST))
    with pytest.raises(VoleryError, match="no such attempt"):
        store_queries.vouch(
            bench.state, questions.CheckRank(node="b", token=bench.attempt(job).token, rank=0)
        )

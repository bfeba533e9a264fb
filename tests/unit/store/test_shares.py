"""When room is short, it is taken from the user who is furthest over their fair share."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.bench import Bench
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.runtime.fairness import fair_share
from volery_services.agent.node import unstored
from volery_services.scheduler.state.rules import Rules
from volery_services.store import eviction
from volery_services.store.backpressure import TIMEOUT_S, Backpressure
from volery_services.store.catalogue import OLD_AFTER_S, StoredBlob

NOW = 100 * OLD_AFTER_S
UNIT = StoredBlob(BlobOwner("", BlobKind.RESULTS, ""), (), 0, 0, 0).own_size
WHEN_NEEDED = {"needed": None, "recent": NOW - 60, "unasked": NOW - 60, "old": NOW - OLD_AFTER_S}


@given(st.lists(st.integers(0, 1000), min_size=1), st.integers(1, 5000))
def test_a_share_fills_the_capacity_and_is_never_below_an_equal_part(amounts, capacity):
    share = fair_share(amounts, capacity)

    assert share >= capacity / len(amounts)
    assert math.isclose(sum(min(it, share) for it in amounts), min(sum(amounts), capacity))


def blobs(**held):
    """Return blobs of one unit each, named by their user, their tier and their number."""
    return [
        (
            StoredBlob(
                BlobOwner(user, BlobKind.RESULTS, f"{user} {how} {n}", unasked=how == "unasked"),
                (),
                0,
                n,
                0,
            ),
            WHEN_NEEDED[how],
        )
        for user, tiers in held.items()
        for n, how in enumerate(tiers)
    ]


def dropped(writer, units, capacity, held, **options):
    used = {user: len(tiers) * UNIT for user, tiers in held.items()}
    owner = BlobOwner(writer, BlobKind.RESULTS, "new")
    sizes = (units * UNIT, used, capacity * UNIT)
    return [
        it.owner.name for it in eviction.for_store(owner, *sizes, blobs(**held), NOW, **options)
    ]


@pytest.mark.parametrize(
    ("writer", "units", "held", "expected"),
    [
        ("c", 2, {"a": ["recent"] * 5, "b": ["recent"] * 4}, ["a recent 0", "a recent 1"]),
        (
            "c",
            3,
            {"a": ["recent"] * 5, "b": ["recent"] * 4},
            ["a recent 0", "a recent 1", "b recent 0"],
        ),
        ("c", 1, {"a": ["recent"] * 5, "b": ["recent"] * 3 + ["old"]}, ["a recent 0"]),
        ("c", 1, {"a": ["recent"] * 6 + ["unasked", "old"], "b": ["old"]}, ["a old 7"]),
        ("c", 1, {"a": ["needed"] * 8, "b": ["recent"]}, []),
        ("a", 1, {"a": ["recent"] * 7, "b": ["recent", "unasked"]}, []),
        ("a", 1, {"a": ["recent"] * 7, "b": ["recent", "old"]}, []),
        ("b", 1, {"a": ["needed"] * 7, "b": ["recent", "old"]}, ["b old 1"]),
        ("b", 2, {"a": ["needed"] * 7, "b": ["recent", "old"]}, []),
    ],
)
def test_what_goes_from_a_full_store(writer, units, held, expected):
    assert dropped(writer, units, 9, held) == expected


def test_a_large_store_frees_room_for_many_writes_at_once():
    assert len(dropped("a", 1, 1000, {"a": ["old"] * 1000})) == 21
    assert len(dropped("b", 1, 1000, {"a": ["recent"] * 1000})) == 21


def test_the_room_beyond_the_need_costs_nothing_more_precious_than_the_need_did():
    held = {"a": ["recent"] * 899 + ["unasked"], "b": ["old"] * 100}

    assert dropped("c", 1, 1000, held) == ["a unasked 899"]


@pytest.mark.parametrize(
    ("needed", "expected"),
    [(0, []), (1, ["b.1"]), (6, ["b.1", "b.2"]), (11, ["b.1", "b.2", "a.1"]), (14, [])],
)
def test_a_full_node_removes_the_oldest_of_whoever_has_set_most_aside(needed, expected):
    assert unstored.choose_for_removal({"a.1": 3, "b.1": 5, "b.2": 5}, needed) == expected


def test_a_disk_that_others_have_filled_costs_nobody_a_recent_result():
    assert dropped("b", 1, 9, {"a": ["recent"] * 9}, only_expendable=True) == []


TIERS = st.lists(st.sampled_from(list(WHEN_NEEDED)), max_size=12)


@given(st.dictionaries(st.sampled_from("abc"), TIERS), st.sampled_from("abcd"), st.integers(1, 9))
def test_nothing_needed_goes_nor_anything_of_anothers_within_an_equal_share(held, writer, units):
    capacity = max(sum(map(len, held.values())), 1)
    names = [name.split() for name in dropped(writer, units, capacity, held)]

    assert len(names) <= units
    for user, how, _ in names:
        left = len(held[user]) - sum(it[0] == user for it in names)
        assert how != "needed"
        assert user == writer or left + 1 > capacity / len({*held, writer})
        assert (user, how) != (writer, "recent")


def test_a_quota_takes_only_its_users_old_and_unasked_results():
    own = blobs(a=["recent", "unasked", "old", "needed"])

    def dropped_for(kind, units):
        return [
            it.owner.name
            for it in eviction.for_quota(BlobOwner("a", kind, ""), units * UNIT, 4 * UNIT, own, NOW)
        ]

    assert dropped_for(BlobKind.RESULTS, 2) == ["a old 2", "a unasked 1"]
    assert dropped_for(BlobKind.RESULTS, 3) == dropped_for(BlobKind.SENT, 2) == []


def test_one_users_flood_of_jobs_costs_another_no_job_and_no_key():
    bench = Bench("a", rules=Rules(keep_jobs_count=10))
    bench.finish(kept := bench.submit("bob", key="mine"))
    flood = [bench.ask("cancel", id=bench.submit(gpus=1)).id for _ in range(50)]
    bench.restart()
    bench.wait(400 * 86_400)

    assert sorted(bench.state.jobs) == [kept, *flood[-9:]]
    assert bench.submit("bob", key="mine") == kept
    bench.check()


def test_a_reader_holds_output_back_only_while_it_is_behind_and_still_asks():
    backpressure = Backpressure(max_unread_bytes=10)
    backpressure.on_stored("unread", 1, 50)
    backpressure.on_read("read", before=1, now=0)
    for sequence in (2, 3, 4):
        backpressure.on_stored("read", sequence, 9)
    assert (backpressure.must_wait("unread", 1), backpressure.must_wait("read", 1)) == (False, True)

    backpressure.on_read("read", before=4, now=2)
    assert not backpressure.must_wait("read", 2)

    backpressure.on_stored("read", 5, 9)
    assert [backpressure.must_wait("read", 2 + TIMEOUT_S + s) for s in (0, 1)] == [
        True,
        False,
    ]

"""How a flood is kept to its sender, with the time as an argument."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rights import refused
from volery import VoleryError
from volery.messages import api, subjects
from volery.messages.store_queries import CheckRank, FindResults
from volery.runtime.fairness import FairCapacity, Throttle, sender_of
from volery.runtime.requests import answering
from volery_services.scheduler.api.inbox import TURN_S, FairQueue, Inbox


def test_a_sender_gets_a_burst_and_then_its_rate_whatever_others_send():
    throttle = Throttle()

    assert sum(throttle.admits("bob", 8, now=0) for _ in range(1000)) == 16
    assert sum(throttle.admits("bob", 8, now=tick / 64) for tick in range(1, 641)) == 80
    assert throttle.admits("eve", 8, now=10)
    with refused("rate_limited", "bob may send 8 requests a second"):
        throttle.check("bob", 8, now=10)
    throttle.check("bob", None, now=10)


def fill(capacity, sender):
    for taken in itertools.count():
        try:
            capacity.take(sender)
        except VoleryError as error:
            return taken, error.code
    return None


def test_each_flood_gets_half_of_the_capacity_that_is_left():
    capacity = FairCapacity(64, "polls")

    assert [fill(capacity, sender) for sender in "abc"] == [
        (n, "rate_limited") for n in (32, 16, 8)
    ]
    capacity.leave("a", 32)
    assert fill(capacity, "d") == (20, "rate_limited")


def test_an_inbox_counts_large_messages_for_more_and_frees_their_room():
    inbox = Inbox(now=lambda: 0)

    def flood():
        with refused("rate_limited", "you have too many requests waiting"):
            for _ in range(100):
                inbox.put("bob", "large", size=1 << 20)

    flood()
    inbox.put("eve", "small", size=1)
    first = list(inbox.round())
    flood()

    assert first == ["large"] * 48 + ["small"]
    assert list(inbox.round()) == ["large"] * 48


class Worker:
    """An item is a sender, a number and a cost, which serving it adds to the time."""

    def __init__(self, items):
        self.now = 0
        self.lines = FairQueue(lambda: self.now)
        for item in items:
            self.lines.put(item[0], item)

    def round(self, passed_over=(), most=None):
        served = []
        for item in itertools.islice(self.lines.round(passed_over), most):
            self.now += item[2]
            served.append(item)
        return served


def test_expensive_requests_get_one_turn_and_cheap_ones_are_all_served():
    expensive = [("bob", number, 0.6 * TURN_S) for number in range(1000)]
    cheap = [("node", number, TURN_S / 1000) for number in range(500)]
    worker = Worker(expensive + cheap)

    assert worker.round() == expensive[:2] + cheap
    assert worker.round(passed_over={"bob"}) == []
    assert worker.round() == expensive[2:4]


def test_a_round_that_is_cut_short_goes_on_with_the_next_sender():
    worker = Worker((sender, number, 0) for sender in "ab" for number in range(5))

    assert [worker.round(most=2)[0][:2] for _ in range(3)] == [("a", 0), ("b", 0), ("a", 2)]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 2 * TURN_S))), st.integers(1, 9))
def test_each_item_is_served_once_and_in_its_senders_order(costs, most):
    items = [(sender, number, cost) for number, (sender, cost) in enumerate(costs)]
    worker, served = Worker(items), []

    while worker.lines:
        served += worker.round(most=most)

    assert sorted(served, key=lambda item: item[0]) == sorted(items)


def test_all_verbs_of_a_user_are_one_sender_and_so_are_the_questions_asked_for_each():
    def question(user):
        return FindResults(user=user, job=1, task=0, only_this_task=False).subject

    assert sender_of(subjects.api("bob", "jobs")) == sender_of(subjects.api("bob", "submit"))
    distinct = [subjects.api("bob", "jobs"), subjects.from_node("bob", "report")]
    distinct += [question("bob"), question("eve")]
    distinct += [CheckRank(node=node, token="", rank=0).subject for node in ("a", "a.b")]
    assert len(set(map(sender_of, distinct))) == len(distinct)


async def test_no_service_can_answer_users_without_a_request_gate():
    with pytest.raises(ValueError, match="need a request gate"):
        async with answering(None, subjects.api("*", "new"), api.AboutJob, None):
            pass

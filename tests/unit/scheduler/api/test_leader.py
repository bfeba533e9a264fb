"""The leader's step, from raw messages to what may be published."""

import json
from types import SimpleNamespace

import pytest

from tests.support.bench import Bench
from tests.support.rights import refused
from volery_services.scheduler.api.leader import Leader


@pytest.fixture
def bench():
    return Bench("a")


@pytest.fixture
def leader(bench):
    return Leader(bench.scheduler, election=1, cpu_time=lambda: 0)


def request(verb, reply="inbox", **fields):
    data = json.dumps(fields).encode()
    return SimpleNamespace(subject=f"volery.api.alice.{verb}", reply=reply, data=data)


def step(leader, bench, *messages, is_sure_of_lead=True):
    for message in messages:
        leader.receive(message, bench.now, log_trouble=None)
    return dict(leader.messages_for(leader.step(bench.now, election=1), is_sure_of_lead))


def test_a_stored_batch_lets_a_leader_answer_even_if_its_lease_has_lapsed(leader, bench):
    sent = step(leader, bench, request("submit", command=["true"]), is_sure_of_lead=False)

    assert json.loads(sent["inbox"])["id"] == 1
    assert any(subject.startswith("volery.agent.a.") for subject in sent)


def test_without_a_batch_only_a_leader_that_is_sure_of_its_lease_answers(leader, bench):
    assert step(leader, bench, request("jobs"), is_sure_of_lead=False) == {}
    assert "inbox" in step(leader, bench, request("jobs"))


def test_a_new_election_makes_the_next_step_write(leader, bench):
    assert leader.step(bench.now, election=1).batch is None
    assert leader.step(bench.now, election=2).batch is not None


def test_a_bad_request_gets_an_error_and_the_next_one_is_served(leader, bench):
    sent = step(leader, bench, request("submit", "bad", typo=1), request("jobs", "good"))

    assert json.loads(sent["bad"])["error"]["code"] == "invalid"
    assert json.loads(sent["good"])["jobs"] == []


def test_a_wait_is_answered_in_the_step_that_ends_its_job(leader, bench):
    job = bench.submit(gpus=1)
    assert "waiter" not in step(leader, bench, request("wait", "waiter", id=job))

    sent = step(leader, bench, request("cancel", id=job))
    assert json.loads(sent["waiter"])["state"] == "cancelled"


def test_requests_are_refused_while_the_log_cannot_be_written(leader, bench):
    with refused("unavailable", "the disk is full"):
        leader.receive(request("jobs"), bench.now, log_trouble="the disk is full")

"""Secrets are encrypted in the state, and open only for the node that runs a job of theirs."""

import base64
import gzip
from dataclasses import replace

import pytest

from tests.support.rights import refused
from volery.messages.secrets import AskSecrets
from volery.runtime.sealing import unseal
from volery.wire import encode
from volery_services.scheduler.lifecycle import secrets
from volery_services.scheduler.state import snapshot

VALUE, KEY = "hush-hush-hush", "5" * 64


@pytest.fixture
def bench(team):
    team.ask("set-secret", "bob", secret="TOKEN", value=VALUE)
    team.ask("set-secret", "bob", secret="OTHER", value="two\nlines")
    return team


def ask(bench, job, node=None, identity="0" * 16):
    attempt = bench.attempt(job)
    request = AskSecrets(token=attempt.token, rank=0, identity=identity, key=KEY)
    sealed = secrets.for_rank(bench.scheduler.ledger, node or attempt.ranks[0].node, request)
    assert VALUE.encode() not in sealed.data
    return unseal(KEY, sealed.data, attempt.token).decode().split("\0")


def test_the_node_of_a_rank_gets_the_present_values_of_its_jobs_secrets(bench):
    job = bench.submit("bob", secrets=["TOKEN", "OTHER"])
    assert ask(bench, job) == [VALUE, "two\nlines"]

    bench.ask("set-secret", "bob", secret="OTHER", value="new")
    bench.restart()
    assert ask(bench, job) == [VALUE, "new"]


def test_no_other_node_gets_them_nor_an_agent_that_only_uses_the_nodes_name(bench):
    job = bench.submit("bob", secrets=["TOKEN"])
    [other] = {"a", "b"} - set(bench.nodes_of(job))

    for impostor in ({"node": other}, {"identity": "1" * 16}):
        with refused("denied"):
            ask(bench, job, **impostor)


def test_a_value_is_in_no_snapshot_reply_or_message_to_an_agent(bench):
    job = bench.submit("bob", secrets=["TOKEN"])
    replies = [bench.ask("secrets", "bob"), bench.ask("spec", "bob", id=job), bench.ask("audit")]

    seen = b"".join(map(encode, [*replies, *(message for _, message in bench.sent)]))
    seen += gzip.decompress(snapshot.dump(bench.state))

    assert b"TOKEN" in seen
    assert VALUE.encode() not in seen
    assert base64.b64encode(VALUE.encode()[:12]) not in seen
    assert VALUE.encode() not in bench.state.head.secrets["bob"]["TOKEN"].sealed


def test_a_job_gets_only_its_own_users_secrets(bench):
    with refused("not_found", "alice has no secret named TOKEN"):
        bench.submit("alice", secrets=["TOKEN"])
    assert bench.ask("secrets", "alice").secrets == []


def test_a_removed_secret_is_missed_as_the_task_starts(bench):
    job = bench.submit("bob", secrets=["TOKEN"])
    bench.ask("remove-secret", "bob", secret="TOKEN")

    with refused("not_found", "no secret named TOKEN"):
        ask(bench, job)


def test_under_another_key_a_secret_is_said_to_be_unreadable(bench):
    job = bench.submit("bob", secrets=["TOKEN"])
    bench.rules = replace(bench.rules, secrets_key="another")
    bench.restart()

    assert [it.is_readable for it in bench.ask("secrets", "bob").secrets] == [False, False]
    with refused("damaged", "another cluster's key"):
        ask(bench, job)


def test_revoking_a_user_deletes_their_secrets(bench):
    bench.ask("revoke-user", user="bob")

    assert bench.state.head.secrets == {}

"""A node speaks for itself and its own attempts, and for nothing else."""

import pytest

from tests.support.rights import add_node, refused
from volery import limits
from volery.messages import subjects
from volery.messages.detection import WatchedNodes
from volery.messages.directory_snapshot import CheckHost
from volery.messages.protocol import (
    Cause,
    Commit,
    Heartbeat,
    Join,
    RankEnd,
    RankReport,
    Refusal,
    Rejoin,
)
from volery.messages.store_queries import CheckRank
from volery.messages.timing import Timing
from volery_services.detector.core import TICK_S, Detector
from volery_services.scheduler.api import store_queries
from volery_services.scheduler.lifecycle import checkpoints, membership

DONE = RankEnd(cause=Cause.EXIT, exit_code=0)


def refusal(bench):
    message = bench.sent[-1][1]
    return message.reason if isinstance(message, Refusal) else None


def vouch(bench, node, attempt, rank):
    return store_queries.vouch(bench.state, CheckRank(node=node, token=attempt.token, rank=rank))


def commit(bench, node, attempt, rank):
    request = Commit(token=attempt.token, rank=rank, number=1, ref="ref")
    return checkpoints.commit(bench.scheduler.ledger, node, request)


def test_a_node_cannot_speak_for_a_peer_rank_whose_token_it_knows(team):
    attempt = team.attempt(job := team.submit("bob", nodes=2))
    own, other = team.nodes_of(job)

    team.report(own, RankReport(key=attempt.key(1), end=DONE))

    assert not attempt.ends
    with refused("denied", "no such attempt"):
        vouch(team, own, attempt, 1)
    with refused("conflict"):
        commit(team, own, attempt, 1)
    assert vouch(team, other, attempt, 1).user == "bob"


def test_a_node_has_no_rights_in_an_attempt_that_is_over(team):
    attempt = team.attempt(job := team.submit("bob"))
    team.finish(job)

    with refused("denied"):
        vouch(team, attempt.ranks[0].node, attempt, 0)


def test_a_node_is_told_only_of_the_jobs_that_it_runs(team):
    (node,) = team.nodes_of(team.submit("bob", command=["hush"]))
    team.restart()

    assert {name for name, message in team.sent if "hush" in repr(message)} == {node}


def test_a_heartbeat_counts_for_its_sender_alone():
    detector, now = Detector(now=0), 0
    detector.on_watched_nodes(
        WatchedNodes(timing=Timing(), epochs={"a": 1, "b": 2}, whole=True), now
    )
    verdicts = []
    while (now := now + TICK_S) < 6:
        detector.on_heartbeat("a", Heartbeat(epoch=2, sent_at=now), now)
        verdicts += filter(None, [detector.tick(now)])

    assert [silence.node for silence in verdicts[-1].late] == ["b"]


def test_a_revoked_node_is_ignored_and_its_work_moves_only_after_the_grace(team):
    attempt = team.attempt(job := team.submit("bob"))
    node = attempt.ranks[0].node
    team.tell(job)
    team.ask("revoke-node", node=node, unlisted=True)
    team.sent.clear()

    team.report(node, RankReport(key=attempt.key(0), end=DONE))
    assert team.attempt(job) is attempt
    with refused("denied"):
        vouch(team, node, attempt, 0)
    team.join(node)
    assert refusal(team) == f"node {node} has been revoked"
    assert (team.node(node).state, team.node(node).reason) == ("unreachable", "it has been revoked")
    with refused("conflict", "add it again"):
        team.ask("resume", node=node)

    team.silence(node, 5)
    team.wait(1)
    assert team.nodes_of(job) == list({"a", "b"} - {node})
    assert {type(message) for name, message in team.sent if name == node} == {Rejoin, Refusal}


def test_a_revoked_node_gets_no_work_until_it_is_added_again(cluster_of):
    bench = cluster_of("a")
    add_node(bench, "a")
    bench.ask("revoke-node", node="a")
    job = bench.submit()
    bench.restart()
    bench.silence("a", 5)
    assert not bench.attempt(job)

    add_node(bench, "a", "new")
    bench.join("a", identity="1" * 16)

    assert bench.nodes_of(job) == ["a"]


def test_a_live_nodes_password_is_replaced_only_if_that_is_meant(team):
    add_node(team, "a", host="h")

    with refused("conflict", "a node named a already"):
        add_node(team, "a", "new")
    assert add_node(team, "a", "new", replace=True).host == "h"


@pytest.mark.parametrize(
    ("added_for", "claimed", "words"),
    [
        ("h", "h", None),
        ("h", "other", "node n was added for host h, not other"),
        ("a", "a", None),
        (None, "free", None),
        (None, "a", "host a belongs to node a"),
        (None, "away", "host away belongs to node away"),
    ],
)
def test_a_node_with_its_own_credential_cannot_claim_anothers_host(team, added_for, claimed, words):
    add_node(team, "away")
    add_node(team, "n", host=added_for)

    team.join("n", host=claimed)

    question = CheckHost(node="n", host=claimed)
    if words:
        assert refusal(team).startswith(words)
        with refused("denied"):
            membership.check_host(team.state, question)
    else:
        assert team.node("n").host == claimed
        membership.check_host(team.state, question)


@pytest.mark.parametrize("spelling", ["n_31", "n" * 201])
def test_a_name_that_the_bus_would_not_recognise_is_refused(spelling):
    with refused("invalid", "a node's name"):
        limits.check_node_name(subjects.node_of(f"volery.node.{spelling}.join"))


def test_a_second_agent_cannot_take_a_live_nodes_name(team):
    epoch = team.state.nodes["a"].epoch

    team.join("a", identity="1" * 16)

    assert "is already node a" in refusal(team)
    assert team.state.nodes["a"].epoch == epoch


def test_a_join_cannot_use_up_the_clusters_epochs_or_room(team, monkeypatch):
    profile = team.state.nodes["a"].profile.model_dump()
    join = Join(identity="1" * 16, run="1" * 16, last_epoch=2**48 - 1, sent_at=0, profile=profile)
    team.scheduler.on_join("c", join)
    team.flush()
    assert refusal(team).startswith("it has never had epoch")

    monkeypatch.setattr(limits, "NODES", 2)
    team.join("c")
    assert refusal(team) == "the cluster is full: 2 nodes"
    assert list(team.state.nodes) == ["a", "b"]


def test_adding_a_node_again_ends_no_drain_whatever_reason_the_admin_gave(team):
    team.ask("drain", node="a", reason="its credential was revoked")
    add_node(team, "a")

    assert team.node("a").state == "maintenance"

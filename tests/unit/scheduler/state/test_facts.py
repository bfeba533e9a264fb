"""Every fact is folded, and the names that logs and snapshots store never change."""

import gzip
import json
import typing

import pytest

from tests.support.bench import Bench
from volery.messages.protocol import RankReady
from volery.wire import Message, encode
from volery_services.scheduler.state import facts, fold, snapshot

KNOWN = typing.get_args(typing.get_args(facts.Fact)[0])
STORED_TAGS = """
    abandoned attempt_over audited began changes_cleared checkpoint_committed committee_chosen
    defaults_set dequeued elected enrolled feeds_trimmed gates_updated given_back health_changed
    hold_set image_pinned inputs_dropped job_forgotten jobs_changed loss_explained mustered
    node_accounted node_forgotten node_held node_joined node_judged node_reported node_struck
    nodes_reserved parent_ended placed rank_ended rank_exited rank_prepared rank_progressed
    rank_started refused reopened restored rolled_out scaled schedule_advanced schedule_set
    secret_set sent_ahead stopping submitted tasks_cancelled team_set updated
"""


def test_every_fact_is_in_the_union_under_its_stored_tag():
    models = [it for it in vars(facts).values() if isinstance(it, type) and issubclass(it, Message)]
    defined = {it for it in models if it.__module__ == facts.__name__ and "type" in it.model_fields}

    assert defined == set(KNOWN)
    assert sorted(fact.model_fields["type"].default for fact in KNOWN) == STORED_TAGS.split()


@pytest.mark.parametrize("base", [Message, facts.JobFact, facts.TaskFact, facts.NodeFact])
def test_a_fact_that_the_fold_lacks_is_never_ignored(base):
    bench = Bench("a")
    unknown = type("Unknown", (base,), {})(job=bench.submit(), task=0, node="a")

    with pytest.raises(AssertionError, match="unreachable"):
        fold.apply(bench.state, unknown, bench.now)


def test_fields_with_a_different_python_name_are_stored_under_the_old_one():
    bench, logged = Bench("a", "b"), []
    bench.scheduler.ledger.observers.append(lambda fact: logged.append(json.loads(encode(fact))))
    gang = bench.submit(nodes=2, retries=1)
    for rank in range(2):
        bench.tell(gang, rank=rank, start=None, ready=RankReady(port=2000, master_port=2001))
    bench.end(gang, code=1)
    bench.obey_stop(gang, rank=1)
    preamble, *_, job = map(json.loads, gzip.decompress(snapshot.dump(bench.state)).splitlines())

    by_tag = {fact["type"]: fact for fact in logged}
    assert by_tag["mustered"]["muster"]
    assert by_tag["stopping"]["blame"]
    assert by_tag["attempt_over"]["setback"]
    assert preamble["head"]["turnovers"]
    assert job.keys() >= {"lined_up", "setbacks"}
    assert job["history"][0].keys() >= {"seated_at", "was_sent_ahead", "whole", "muster"}
    bench.check()

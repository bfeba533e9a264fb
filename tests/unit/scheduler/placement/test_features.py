"""A job goes only to agents that support all that it depends on."""

import pytest

from volery.messages.protocol import Cause, Commit
from volery.messages.stored_job import StoredJob
from volery_services.scheduler.lifecycle import checkpoints
from volery_services.scheduler.state import facts

DIGEST = "a" * 64


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"files": DIGEST}, "results"),
        ({"results": ["out"]}, "results"),
        ({"calls": DIGEST}, "calls"),
        ({"checkpoint_dir": "/shared"}, "checkpoints"),
        ({"output": "log"}, "output-file"),
        ({"command": ["echo", "{task}"], "array": "0"}, "placeholders"),
        ({"script": "true", "script_path": "job.sh"}, "script-path"),
        ({"stdin": True}, "stdin"),
        ({"umask": 0o077}, "umask"),
    ],
)
def test_a_job_waits_for_an_agent_that_has_its_feature(cluster_of, fields, feature):
    bench = cluster_of("old", features=())
    job = bench.submit(**fields)
    plain = bench.submit(command=["echo", "{}"], array="0", umask=0o002, locale={"LANG": "C"})

    assert (bench.nodes_of(job), bench.nodes_of(plain)) == ([], ["old"])
    assert f"1 whose agent needs an upgrade for {feature}" in bench.ask("why", id=job).reason

    bench.join("new")
    assert bench.nodes_of(job) == ["new"]


def test_a_checkpoint_with_results_is_restored_only_by_an_agent_that_knows_of_them(cluster_of):
    bench = cluster_of("new")
    attempt = bench.attempt(job := bench.submit())
    commit = Commit(token=attempt.token, rank=0, number=1, ref="ref", has_results=True)
    checkpoints.commit(bench.scheduler.ledger, "new", commit)
    bench.join("old", features=())
    bench.ask("drain", node="new")
    bench.end(job, cause=Cause.EVICTED, code=143)
    bench.wait(60)
    assert bench.nodes_of(job) == []

    bench.restart()
    assert "upgrade for checkpoints" in bench.ask("why", id=job).reason
    bench.ask("resume", node="new")
    assert bench.nodes_of(job) == ["new"]


def test_a_job_that_0_1_0_stored_goes_on_running_on_its_agents(cluster_of):
    bench = cluster_of("old", features=())
    stored = StoredJob(command=("serve",), service=True, files=DIGEST)

    bench.scheduler.ledger.record(facts.JobSubmitted(job=1, token="t", user="alice", spec=stored))
    bench.flush()

    assert bench.nodes_of(1) == ["old"]

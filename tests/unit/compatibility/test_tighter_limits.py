"""A release with tighter limits reads all that an earlier one accepted."""

import subprocess
import sys

from tests.support.bench import Bench
from volery import JobSpec
from volery.messages.stored_job import JobFields
from volery.wire import encode
from volery_services.scheduler.state import fold, snapshot

REPLAY = """
import sys
from volery import limits
for name in filter(str.isupper, dir(limits)):
    setattr(limits, name, 1)
from volery_services.scheduler.state import cluster, facts, fold, snapshot
replayed = cluster.State()
for line in open(sys.argv[1], "rb"):
    fold.replay(replayed, facts.Batch.model_validate_json(line, extra="ignore"))
sys.stdout.buffer.write(snapshot.dump(snapshot.load(snapshot.dump(replayed))))
"""


def test_the_log_and_a_snapshot_open_when_every_limit_is_1(tmp_path, monkeypatch):
    batches, replay = [], fold.replay
    monkeypatch.setattr(fold, "replay", lambda s, batch: (batches.append(batch), replay(s, batch)))
    bench = Bench("node", cpus=8, gpus=4, labels={"disk": "ssd", "rack": "two"}, data=("ab", "cd"))
    bench.ask("set-defaults", limits={"cpus": 64, "priority": 9})
    bench.ask("add-user", user="bob", password_hash="$2b$04$" + "a" * 53, limits={"memory": "9G"})
    needs = {"cpus": 2, "gpus": 2, "memory": "64M", "time": "2h", "require": {"disk": "ssd"}}
    array = bench.submit(name="sweep", key="key", array="0-99", priority=5, retries=3, **needs)
    bench.ask("cancel", id=array, tasks="10-19")
    bench.submit(ranks=2, after=[array], bandwidth="1G", results=["a", "b"], within="2ms")
    bench.submit(service=True, replicas=3)
    (log := tmp_path / "log").write_bytes(b"\n".join(map(encode, batches)))

    assert subprocess.check_output([sys.executable, "-c", REPLAY, log]) == snapshot.dump(
        bench.state
    )


def test_every_field_of_a_submitted_job_is_stored():
    assert list(JobSpec.model_fields) == list(JobFields.model_fields)

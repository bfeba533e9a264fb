"""The chaos workload's real jobs pass the checker, and a changed byte does not."""

import random

from benchmarks.chaos import ledger
from benchmarks.chaos.checker import check
from benchmarks.chaos.history import History, Job
from benchmarks.chaos.workload import Workload


def test_the_real_workload_passes_until_a_byte_of_what_it_fetched_changes(shared, tmp_path):
    (ledgers := tmp_path / "ledgers").mkdir()
    command = ledger.command(ledgers, "j", seconds=0, lines=50_000, commits=2)
    first_fails = ["sh", "-c", '"$@"; [ "$VOLERY_ATTEMPT" = 2 ]', "sh", *command]
    # Each attempt leaves a child behind on purpose, which is waited for through `kill_wait`.
    job = shared.client.submit(first_fails, name="j", retries=1, kill_wait=0.2)
    told = Job("j", job, lines=50_000, commits=2)
    shared.client.wait(told.id)
    workload = Workload(shared.client, ledgers, random.Random(0))
    workload.jobs.append(told)
    workload.audit()
    history = History([told], ledger.read_all(ledgers))

    assert [bool(each.resumed_from) for each in history.ledgers] == [False, True]
    assert check(history) == []
    damaged = bytearray(told.results["rank-0"])
    damaged[600_000] ^= 1
    told.results["rank-0"] = bytes(damaged)
    assert [finding.detail for finding in check(history)] == [
        f"j (id {told.id}): rank-0 differs at byte 600,000"
    ]

"""python -m benchmarks.chaos [--faults N] [--seed S]

Exits 1 if a promise was broken or a process crashed, and then keeps the logs and ledgers.
The seed fixes the faults and the jobs, but not how the operating system interleaves them.
"""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.chaos import checker, faults, ledger
from benchmarks.chaos.history import Fault, History
from benchmarks.chaos.rig import Rig
from benchmarks.chaos.workload import Workload
from tests.support import processes
from tests.support.waiting import eventually
from volery.runtime.processes import become_subreaper

_FAULTS_AT_ONCE = 16
_DRAIN_S = 240
_SETTLE_S = 10


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    options = parser.parse_args()
    become_subreaper()  # Orphans stay our descendants, where they can be counted and ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder, began_at = Path(tempfile.mkdtemp(prefix="volery-chaos-")), time.monotonic()
    print(f"seed {options.seed}, in {folder}", flush=True)
    with Rig.running(folder) as rig:
        history = run(rig, options.faults, options.seed)
        crashes = rig.crashes + rig.tracebacks()
    findings = checker.check(history)
    report(history, findings, crashes)
    print(f"took {time.monotonic() - began_at:.0f} s; load average {os.getloadavg()[1]:.1f}")
    if crashes or any(finding.kind.is_violation for finding in findings):
        (folder / "faults.txt").write_text("".join(f"{fault}\n" for fault in history.faults))
        return 1
    shutil.rmtree(folder)
    return 0


def run(rig: Rig, count: int, seed: int) -> History:
    (ledgers := rig.cluster.folder / "ledgers").mkdir()
    workload = Workload(rig.client, ledgers, random.Random(f"jobs {seed}"))
    healed, drained = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(workload.submit_until, healed)
        watching = pool.submit(workload.watch_until, drained)
        supervising = pool.submit(_supervise_until, rig, drained)
        try:
            inflicted = _inflict(rig, count, random.Random(f"faults {seed}"))
            healed.set()
            submitting.result()
            with contextlib.suppress(AssertionError):  # The audit names the jobs that are stuck.
                eventually(lambda: not workload.open or watching.done(), _DRAIN_S)
        finally:
            healed.set()
            drained.set()
    watching.result()
    supervising.result()
    workload.audit()
    leftovers = [] if workload.open else _leftovers(ledgers)
    return History(workload.jobs, ledger.read_all(ledgers), inflicted, leftovers, rig.deaths())


def _inflict(rig: Rig, count: int, rng: random.Random) -> list[Fault]:
    blows, landed = itertools.islice(faults.draw(rng), 2 * count + 10), []
    with ThreadPoolExecutor(_FAULTS_AT_ONCE) as pool:
        while missing := count - len(landed):  # A blow at a keeper may find none.
            struck: list[Future[Fault | None]] = []
            for blow in (next(blows) for _ in range(missing)):
                time.sleep(blow.after_s)
                struck.append(pool.submit(faults.inflict, rig, blow))
            landed += filter(None, (future.result() for future in struck))
    return sorted(landed, key=lambda fault: fault.began_at)


def _supervise_until(rig: Rig, stop: threading.Event) -> None:
    while not stop.wait(1):
        rig.revive_crashed()


def _leftovers(ledgers: Path) -> list[str]:
    """Paused ones write no ledger, so they are looked for. Their node may have yet to rejoin."""

    def find() -> list[psutil.Process]:
        return processes.descendants_mentioning(str(ledgers))

    with contextlib.suppress(AssertionError):
        eventually(lambda: not find(), _SETTLE_S)
    return [str(process) for process in find()]


def report(history: History, findings: list[checker.Finding], crashes: list[str]) -> None:
    kinds = Counter(f"{fault.action} {fault.part}" for fault in history.faults)
    compound = sum(
        any(earlier.healed_at > fault.began_at for earlier in history.faults[:index])
        for index, fault in enumerate(history.faults)
    )
    attempts = {(ledger.job, ledger.task, ledger.attempt) for ledger in history.ledgers}
    tasks = sum(job.tasks for job in history.jobs)
    print(f"{len(history.faults)} faults, {compound} of them during another:")
    print("  " + ", ".join(f"{kind} {count}" for kind, count in sorted(kinds.items())))
    print(f"{len(history.jobs)} jobs, {tasks} tasks, {len(attempts)} attempts")
    print(f"{len(history.deaths)} times a node was declared dead")
    fetched = [data for job in history.jobs for data in job.results.values()]
    kept = [data for job in history.jobs for data in job.checkpoint.values()]
    resumed = [data for each in history.ledgers for data in (each.resumed_from or {}).values()]
    print(
        f"compared {len(fetched)} results, {len(kept)} last checkpoints and {len(resumed)} that "
        f"were resumed from: {sum(map(len, [*fetched, *kept, *resumed])):,} bytes"
    )
    sections = {kind: [f.detail for f in findings if f.kind is kind] for kind in checker.Kind}
    for title, details in (*sections.items(), ("crashes", crashes)):
        print(f"{len(details):4} {title}", *details[:20], sep="\n       ")


if __name__ == "__main__":
    sys.exit(main())

"""python -m benchmarks.overload [CASE ...]

Fills a node with as much as Volery accepts, beside a young job that must not notice. Exits 1 if a
node is taken for dead or that job is paused.
"""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.chaos import ledger
from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery.runtime.processes import become_subreaper

_SPIN = ["sh", "-c", "while :; do :; done"]
_SPIN_MANY = ["sh", "-c", "for i in $(seq 1500); do (sleep 3; while :; do :; done) & done; wait"]
_CASES = {
    "400-sleeping": (["sleep", "200"], {"cpus": 0.001, "array": "1-400"}),
    "1000-sleeping": (["sleep", "200"], {"cpus": 0.001, "array": "1-1000"}),
    "400-spinning": (_SPIN, {"cpus": 0.001, "array": "1-400"}),
    "1500-in-one-task": (_SPIN_MANY, {}),
}
_HOLD_S = 10
_PATIENCE_S = 60


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=list(_CASES))
    parser.add_argument("--cgroup", nargs="*", default=["auto", "off"])
    options = parser.parse_args()
    become_subreaper()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{'case':16} cgroup  all run  all gone  late  dead  bystander's pause")
    passed = [_run(case, cgroup) for case in options.cases for cgroup in options.cgroup]
    return int(not all(passed))


def _run(case: str, cgroup: str) -> bool:
    command, fields = _CASES[case]
    with (
        tempfile.TemporaryDirectory(prefix="volery-overload-") as folder,
        contextlib.closing(Cluster(Path(folder))) as cluster,
    ):
        cluster.start_control_plane()
        cluster.start_nodes(
            "a", cpus=2, flags=["--label", "busy=yes"], env={"VOLERY_CGROUP": cgroup}
        )
        cluster.start_nodes("b", "c", cpus=0.5)
        client = cluster.client
        on_a = {"require": {"busy": "yes"}}
        bystander = client.submit(ledger.command(cluster.folder, "x", 3600), grace=5, cpus=0.75)
        cluster.running_on(bystander)
        began_at, job = time.monotonic(), client.submit(command, **fields | on_a)
        with contextlib.suppress(AssertionError):
            eventually(lambda: _have_all_started(client.status(job)), _PATIENCE_S)
        start_s = time.monotonic() - began_at
        time.sleep(_HOLD_S)
        began_at = time.monotonic()
        client.cancel(job)
        client.wait(job)
        stop_s, events = time.monotonic() - began_at, cluster["scheduler"].events()
        late, dead = events.count("node is unreachable"), events.count("node is failed")
        paused_s = max(attempt.paused_s for attempt in client.status(bystander).attempts)
        times = f"{start_s:6.1f} s {stop_s:7.1f} s"
        print(f"{case:16} {cgroup:6} {times} {late:5} {dead:5} {paused_s:16.1f} s", flush=True)
        return not (dead or paused_s)


def _have_all_started(status) -> bool:
    return not (status.tasks["queued"] or status.tasks["scheduled"])


if __name__ == "__main__":
    sys.exit(main())

"""python -m benchmarks.outage [--seconds N] [--torchrun PROGRAM]

Kills the bus and all services under a two-node torchrun job that checkpoints as it goes, and gives
the longest gap between two of its steps. Exits 1 if the job is paused or runs twice.
"""

import argparse
import contextlib
import itertools
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery.runtime.processes import become_subreaper

_TRAINING = """
import itertools, os, pathlib, subprocess, sys, time
import torch, torch.distributed as dist

folder = pathlib.Path(sys.argv[1])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
steps = (folder / f"steps-{dist.get_rank()}").open("a", buffering=1)
for step in itertools.count(1):
    optimizer.zero_grad()
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    dist.all_reduce(is_over := torch.tensor(int((folder / "stop").exists())))
    if is_over or step % 100 == 0:
        state = pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"])
        torch.save(model.state_dict(), state / f"model-{dist.get_rank()}")
        (state / f"step-{dist.get_rank()}").write_text(str(step))
        commit = "import volery.task; volery.task.checkpoint()"
        subprocess.run([os.environ["VOLERY_PYTHON"], "-c", commit], check=True)
    print(time.time(), file=steps)
    print("step", step, flush=True)
    if is_over:
        break
    time.sleep(0.1)
dist.destroy_process_group()
"""


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--torchrun", default="torchrun")
    options = parser.parse_args()
    become_subreaper()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="volery-outage-") as folder,
        contextlib.closing(Cluster(Path(folder))) as cluster,
    ):
        return _run(cluster, options.torchrun, options.seconds)


def _run(cluster: Cluster, torchrun: str, seconds: float) -> int:
    folder, client = cluster.folder, cluster.client
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b")
    cluster.wait_for_committee("a", "b")
    (script := folder / "train.py").write_text(_TRAINING)
    job = client.submit([torchrun, str(script), str(folder)], nodes=2, checkpoint_by="all", grace=5)
    eventually(lambda: b"step 10\n" in cluster.output(job), 300)

    for name in ("bus", "control"):
        cluster[name].kill()
    time.sleep(seconds)
    cluster.start_control_plane_as_one()
    client.status(job)
    time.sleep(30)
    (folder / "stop").touch()
    attempts = client.wait(job).attempts

    ranks = [list(map(float, path.read_text().split())) for path in folder.glob("steps-*")]
    gap_s = max(later - earlier for it in ranks for earlier, later in itertools.pairwise(it))
    client.fetch(job, folder / "last", checkpoint=True)
    stored = sorted(int(path.read_text()) for path in (folder / "last").glob("step-*"))
    lines, paused_s = cluster.output(job).count(b"step "), sum(it.paused_s for it in attempts)
    print(*(line for it in "ab" for line in cluster[it].lines() if '"warning"' in line), sep="\n")
    print(f"attempts: {[it.reason for it in attempts]}, paused for {paused_s:.1f} s")
    print(f"steps: {list(map(len, ranks))}, of which {lines} printed lines arrived")
    print(f"last checkpoint: steps {stored}; longest gap: {gap_s:.2f} s")
    return int([it.state for it in attempts] != ["completed"] or paused_s > 0)


if __name__ == "__main__":
    sys.exit(main())

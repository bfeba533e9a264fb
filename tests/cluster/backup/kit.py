"""What the tests of backups share."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.checkpoints import latest_checkpoint
from tests.support.cluster import CONTROL_PLANE
from tests.support.files import complete, shell, tree
from tests.support.waiting import eventually

TRAINING = """
import os, pathlib, sys, time
from volery import task
folder, size, last = pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"]), *map(int, sys.argv[1:3])
def state(step):
    return b"".join(b"%d %d\\n" % (step, n) + bytes(9000) for n in range(size // 9000 + 1))
if int(os.environ["VOLERY_ATTEMPT"]) > 1:
    found = (folder / "state").read_bytes() if (folder / "state").exists() else b"0"
    step = int(found.split()[0])
    sys.exit(print("resumed at", step, "whole" if found == state(step) else "broken"))
for step in range(int(sys.argv[3]), last + 1):
    (folder / "state").write_bytes(state(step))
    task.checkpoint()
    print("step", step, flush=True)
    time.sleep(0.1)
time.sleep(600)
"""


def train(cluster, first=498, last=500, size=1_200_000, **fields):
    """Submit a job that commits these steps. Any later attempt says where it resumed."""
    command = [sys.executable, "-c", TRAINING, *map(str, (size, last, first))]
    return cluster.client.submit(command, **fields)


def step_of(cluster, job):
    """Wait until a checkpoint of the job counts, and return the step of the latest."""
    files = eventually(lambda: latest_checkpoint(cluster.client, job))
    return int(files["state"].split(maxsplit=1)[0])


def resumed_at(cluster, job):
    *_, step, condition = cluster.output(complete(cluster.client, job)).split()
    assert condition == b"whole"
    return int(step)


def finished_job(cluster, size=1_500_000):
    """Run an array that is sent random bytes, and that leaves results and output made of them."""
    (data := cluster.folder / "data").write_bytes(os.urandom(size))
    script = 'head -c 300000 data; head -c "$0" data >"$VOLERY_RESULTS_DIR/part"'
    command = ["sh", "-ec", script, "{}"]
    job = cluster.client.submit(command, each_line=["10", str(size)], send=data)
    return complete(cluster.client, job)


def waiting_job(cluster, after):
    """Submit a job that needs its sent file and its parent's results once `after` has ended."""
    (note := cluster.folder / "note").write_text("sent along\n")
    return shell(cluster.client, 'cat note; ls "$VOLERY_PARENTS_DIR"', send=note, after=after)


def made_by(cluster, job):
    """Return the job's output and its results."""
    with tempfile.TemporaryDirectory() as folder:
        cluster.client.fetch(job, folder)
        return cluster.output(job), tree(Path(folder))


def succeed(cluster, *arguments):
    done = cluster.cli(*arguments)
    assert done.returncode == 0, done.stderr.decode()
    return done


def lose_the_store(cluster):
    """Kill the bus and the services, and start the bus again with an empty store."""
    for name in (*CONTROL_PLANE, "bus"):
        if cluster[name].process.poll() is None:
            cluster[name].kill()
    shutil.rmtree(cluster.home / "bus/server-1")
    cluster.start_bus()


def start_services(cluster):
    for name in CONTROL_PLANE:
        cluster.start(name)

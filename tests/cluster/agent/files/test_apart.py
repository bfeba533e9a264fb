"""Whole workflows on nodes that share no files with the submitter, nor with each other."""

import json
import random
import subprocess
import sys

import pytest

from tests.support.checkpoints import latest_checkpoint
from tests.support.files import lay_out, tree, write_wheel
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TRAIN = """
import os, pathlib, sys
import model, scaler
assert not os.listdir(sys.argv[2]), "the submitter's files can be seen"
data = pathlib.Path("data/points.bin").read_bytes()
results = pathlib.Path(os.environ["VOLERY_RESULTS_DIR"])
(results / "weights").write_bytes(model.fit(data, int(sys.argv[1])))
(results / "score").write_text(str(scaler.scale(int(sys.argv[1]))))
"""
REDUCE = """
import json, os, pathlib
paths = pathlib.Path(os.environ["VOLERY_PARENTS_DIR"]).glob("*/*/score")
scores = {path.parent.name: int(path.read_text()) for path in paths}
pathlib.Path(os.environ["VOLERY_RESULTS_DIR"], "all.json").write_text(json.dumps(scores))
"""
COUNT = """
cd "$VOLERY_CHECKPOINT_DIR"
n=$(cat count 2>/dev/null || echo 0)
while [ $n -lt 6 ]; do
    echo $((n += 1)) > count
    [ $VOLERY_ATTEMPT$n = 14 ] && echo "stuck" && sleep 600
    volery checkpoint
    echo "$n on $VOLERY_NODE"
done
"""


@pytest.fixture
def laptop(cluster):
    """Each node sees an empty disk in place of this folder, and of the other node's."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces need root")
    for hidden in (cluster.folder / "laptop", cluster.home / "nodes"):
        hidden.mkdir()
    hide = 'mount -t tmpfs tmpfs "$0" && mount -t tmpfs tmpfs "$1" && shift && exec "$@"'
    prefix = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        hide,
        cluster.folder / "laptop",
        cluster.home / "nodes",
    )
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b", prefix=prefix)
    return cluster.folder / "laptop"


def volery(cluster, folder, *arguments):
    done = cluster.cli(*arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def test_a_sweep_brings_its_code_data_and_package_and_a_reduce_step_combines_it(cluster, laptop):
    data = random.Random(0).randbytes(1_200_000)
    lay_out(laptop, {"train.py": TRAIN, "reduce.py": REDUCE, "data/points.bin": data})
    lay_out(laptop, {"model.py": "def fit(data, step): return data[::step]"})
    lay_out(laptop, {"requirements.txt": "./wheels/scaler-1.0-py3-none-any.whl\n"})
    write_wheel(laptop / "wheels", "scaler", "def scale(n): return 100 * n")
    flags = ("--send", ".", "--requirements", "requirements.txt", "--array", "1-6")

    sweep = volery(cluster, laptop, "submit", *flags, "--", "python", "train.py", "{}", laptop)
    flags = ("--send", "reduce.py", "--after", sweep)
    volery(cluster, laptop, "run", *flags, "--", sys.executable, "reduce.py")
    fetched = laptop / volery(cluster, laptop, "fetch", sweep)

    combined = json.loads((laptop / f"volery-results-{int(sweep) + 1}/all.json").read_text())
    assert combined == {str(n): 100 * n for n in range(1, 7)}
    for n in range(1, 7):
        assert tree(fetched / str(n)) == {"weights": data[::n], "score": b"%d" % (100 * n)}
    assert {a.nodes[0] for a in cluster.client.status(int(sweep)).attempts} == {"a", "b"}


def test_a_counting_job_loses_its_node_and_carries_on_from_its_checkpoint(cluster, laptop):
    lay_out(laptop, {"count.sh": COUNT})
    job = cluster.client.submit(["sh", "count.sh"], send=laptop / "count.sh")
    first = cluster.running_on(job)
    eventually(lambda: b"stuck" in cluster.output(job) or cluster.client.status(job).state.ended)
    eventually(lambda: latest_checkpoint(cluster.client, job) == {"count": b"3\n"})

    cluster.kill_node(first)

    assert cluster.client.wait(job).state == "completed"
    other = {"a": "b", "b": "a"}[first]
    before, after = (cluster.output(job, attempt=n).decode().splitlines() for n in (1, 2))
    assert before == [*(f"{n} on {first}" for n in (1, 2, 3)), "stuck"]
    assert after == [f"{n} on {other}" for n in (4, 5, 6)], cluster.output(job, "stderr")

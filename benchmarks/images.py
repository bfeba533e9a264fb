"""What a cached image adds to a task, from its submit to its result, and how long a pull takes.

python -m benchmarks.images     (as root, after tests/testbeds/install-images.sh)
"""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support import images
from tests.support.cluster import Cluster

TASKS = 200
MODES = {
    "plain": {},
    "accounts": {"VOLERY_RUN_AS": "submitter"},
    "landlock": {"VOLERY_CGROUP": "off", "VOLERY_HIDE": "/etc/volery"},
}


def seconds(cluster: Cluster, node: str, image: str | None, tasks: int) -> float:
    began_at = time.perf_counter()
    job = cluster.client.submit(["/bin/true"], node=node, image=image, array=f"1-{tasks}")
    status = cluster.client.wait(job)
    assert status.state == "completed", status.reason
    return time.perf_counter() - began_at


def median_ms(cluster: Cluster, node: str, image: str | None, tasks: int, rounds: int) -> float:
    samples = [seconds(cluster, node, image, tasks) for _ in range(rounds)]
    return 1000 * statistics.median(samples) / tasks


def measure(cluster: Cluster, node: str, tag: str) -> None:
    first_s = seconds(cluster, node, tag, 1)
    print(f"{node}: the first task, with its pull, took {first_s:.1f} s")
    digest = cluster.client.wait(cluster.client.submit(["true"], image=tag)).image_digest
    for label, image, tasks, rounds in (
        (f"each task of an array of {TASKS}", tag, TASKS, 5),
        ("a job of one task, by digest", f"{tag}@{digest}", 1, 41),
        ("a job of one task, by tag", tag, 1, 41),
    ):
        bare, inside = (median_ms(cluster, node, it, tasks, rounds) for it in (None, image))
        print(f"  {label}: {bare:.1f} ms bare, {inside:.1f} in the image, {inside - bare:.1f} more")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        Cluster(Path(name)) as cluster,
        images.Registry(Path(name, "registry")) as registry,
    ):
        layout = images.Layout(Path(name, "layout"))
        layout.image("tool", (images.FETCHED / "ffmpeg.tar.gz").read_bytes(), images.busybox())
        tag = registry.push(layout, "tool", "tool")
        cluster.start_control_plane()
        for node, env in MODES.items():
            cluster.start_nodes(node, env=env | images.WITH_IMAGES)
            measure(cluster, node, tag)
            cluster[node].stop()
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()

"""How long a backup and a restore take, and how much memory, at two sizes ten times apart.

python -m benchmarks.backup [SCALE ...]

Each unit of scale is 200 MB of results, 20 MB of output and 1,000 tasks with a small result and a
line of output each. The default scales are 1 and 10.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.cluster import VOLERY, Cluster

_LARGE = 'head -c 200000000 /dev/urandom >"$VOLERY_RESULTS_DIR/a"; head -c 20000000 /dev/urandom'
_SMALL = 'echo "$VOLERY_TASK_ID" >"$VOLERY_RESULTS_DIR/a"; echo done'


def fill(cluster: Cluster, scale: int) -> None:
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", cpus=2)
    for script, tasks in ((_LARGE, scale), (_SMALL, 1000 * scale)):
        job = cluster.client.submit(["sh", "-ec", script], array=f"1-{tasks}")
        status = cluster.client.wait(job)
        assert status.state == "completed", status.reason
    os.sync()


def measure(cluster: Cluster, what: str, *arguments: str) -> None:
    """Run a command, and print its time and peak memory."""
    # The peak is read from /proc, since a child's `ru_maxrss` starts at that of its parent.
    began_at, peak_kib = time.perf_counter(), 0
    command = [*VOLERY, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=cluster.env, cwd=cluster.folder, **pipes) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, TypeError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_kib = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
            time.sleep(0.02)
        said = process.stdout.read().decode()
    assert (process.returncode, said.count("\n")) == (0, 1), said
    seconds = time.perf_counter() - began_at
    print(f"  {what}: {seconds:.1f} s, {peak_kib * 1024 / 1e6:.0f} MB", flush=True)


def main() -> None:
    for scale in map(int, sys.argv[1:] or (1, 10)):
        with (
            tempfile.TemporaryDirectory(prefix="volery-backup-") as folder,
            contextlib.closing(Cluster(Path(folder))) as cluster,
        ):
            print(f"scale {scale}", flush=True)
            fill(cluster, scale)
            measure(cluster, "backup --jobs-only", "backup", "--jobs-only", "backup")
            measure(cluster, "backup", "backup", "backup")
            print(f"  file: {(cluster.folder / 'backup').stat().st_size / 1e6:,.0f} MB")
            for name in ("a", "control", "bus"):
                cluster[name].kill()
            shutil.rmtree(cluster.home / "bus/server-1")
            cluster.start_bus()
            measure(cluster, "restore --check", "restore", "--check", "backup")
            measure(cluster, "restore into an empty store", "restore", "backup")
            measure(cluster, "restore again", "restore", "backup")
            print(f"  load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()

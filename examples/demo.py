"""Start three nodes, count primes on them, kill one midway, and get the right count anyway."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from volery import Client, JobState

VOLERY = [sys.executable, "-m", "volery_services"]
PRIMES_BELOW_90_MILLION = 5_216_954

# Each task sieves ten million numbers, a million at a time, and slowly enough to be interrupted.
COUNT_PRIMES = """
import math, sys, time
first, count = int(sys.argv[1]) * 10**7, 0
for start in range(first, first + 10**7, 10**6):
    is_prime = bytearray([1]) * 10**6
    for factor in range(2, math.isqrt(start + 10**6) + 1):
        offset = max(factor * factor - start, -start % factor)
        is_prime[offset::factor] = bytes(len(range(offset, 10**6, factor)))
    count += is_prime.count(1) - (2 if start == 0 else 0)
    time.sleep(0.1)
print(count)
"""

began_at = time.monotonic()


def tell(text: str) -> None:
    print(f"\n[{time.monotonic() - began_at:4.1f} s] {text}", flush=True)


def show(*arguments: object) -> None:
    print("\n$ volery", *arguments, flush=True)
    subprocess.run([*VOLERY, *map(str, arguments)], check=True)


def wait_until(condition: Callable[[], object]) -> None:
    give_up_at = time.monotonic() + 60
    while not condition():
        if time.monotonic() > give_up_at:
            sys.exit("The demo is stuck.")
        time.sleep(0.05)


def is_listening(port: int) -> bool:
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def cluster(home: Path) -> Iterator[psutil.Popen]:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    os.environ.pop("VOLERY_URL", None)
    os.environ.update(VOLERY_HOME=str(home), VOLERY_LOG_LEVEL="error")
    up = psutil.Popen([*VOLERY, "up", "--port", str(port), "--nodes", "3", "--cpus", "1"])
    try:
        wait_until(lambda: is_listening(port))
        yield up
    finally:
        up.terminate()
        up.wait()


def kill_node(up: psutil.Popen, name: str) -> None:
    agent = next(child for child in up.children() if name in child.cmdline())
    for process in [agent, *agent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> int:
    tell("Starting a bus, the services and three nodes on this machine.")
    with tempfile.TemporaryDirectory() as home, cluster(Path(home)) as up, Client() as client:
        wait_until(lambda: len(client.nodes()) == 3)
        show("nodes")

        tell("Counting the primes below 90 million, in nine tasks.")
        job = client.submit([sys.executable, "-c", COUNT_PRIMES, "{}"], array="0-8", name="primes")
        wait_until(lambda: client.status(job).tasks[JobState.COMPLETED] >= 3)
        victim = client.status(job).attempts[-1]
        kill_node(up, victim.nodes[0])
        tell(f"kill -9 of all of {victim.nodes[0]}'s processes, while it had task {victim.task}.")

        status = client.wait(job, timeout_s=60)
        rerun = next(attempt for attempt in status.attempts if attempt.attempt > 1)
        tell(f"Done. Task {rerun.task} finished on {rerun.nodes[0]}, as attempt {rerun.attempt}.")
        show("status", job)
        show("nodes")
        show("topology", "show")
        total = sum(map(int, b"".join(chunk.data for chunk in client.logs(job)).split()))
    is_right = status.state is JobState.COMPLETED and total == PRIMES_BELOW_90_MILLION
    tell(f"{total:,} primes, which is {'right' if is_right else 'WRONG'}. The cluster has stopped.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())

"""An attempt's peak memory and CPU time are those of all its processes, and of no other."""

import sys

MIB = 1 << 20

# Three children each fill 60 MiB of their own and burn CPU, beside 100 MiB that all four share.
FAMILY = """
import os, time
shared = b"x" * (100 << 20)
done, say_done = os.pipe()
for _ in range(3):
    if not os.fork():
        own = b"y" * (60 << 20)
        while time.process_time() < 0.3:
            pass
        os.write(say_done, b".")
        time.sleep(1000)
for _ in range(3):
    os.read(done, 1)
time.sleep(4)
"""


def usage_of(cluster, command):
    status = cluster.client.wait(cluster.client.submit(command, kill_wait=0))
    assert status.state == "completed", status.reason
    return status.attempts[0]


def test_a_tree_is_summed_and_a_shared_page_counts_once(shared):
    usage = usage_of(shared, [sys.executable, "-c", FAMILY])

    assert 280 * MIB < usage.peak_memory_bytes < 320 * MIB
    assert 0.9 <= usage.cpu_s < 3


def test_a_peak_between_two_samples_is_seen(shared):
    usage = usage_of(shared, [sys.executable, "-c", "b'x' * (200 << 20)"])

    assert 200 * MIB < usage.peak_memory_bytes < 230 * MIB


def test_a_small_task_is_not_charged_for_its_keeper(shared):
    for command in (["true"], ["sleep", "0.3"]):
        assert 0 < usage_of(shared, command).peak_memory_bytes < 4 * MIB

"""Measures what 5,000 hosts in generated racks cost the topology service and the scheduler."""

import resource
import statistics
import threading
import time
from collections.abc import Callable

import numpy as np

from benchmarks.topology_networks import Probed, diameter, racks
from volery.messages.topology import Page, RttReport
from volery.topology.measurements import Measurements
from volery.topology.selection import HostOffer, HostRequest, select
from volery.topology.snapshot import Topology, table_of
from volery.topology.table import DistanceTable
from volery.wire import decode, encode

HOSTS = 5_000
ROUNDS = 20


def timed(work: Callable[[], object], times: int = 1) -> tuple[float, float]:
    """Run `work` in a thread. Return its median time, and the main thread's longest stall."""
    seconds, stall = [], 0.0

    def repeat() -> None:
        for _ in range(times):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)

    (thread := threading.Thread(target=repeat)).start()
    while thread.is_alive():
        before = time.perf_counter()
        time.sleep(0.002)
        stall = max(stall, time.perf_counter() - before - 0.002)
    return statistics.median(seconds), stall


def show(title: str, timing: tuple[float, float]) -> None:
    print(f"{title}: {timing[0] * 1e3:.2f} ms; other threads stall up to {timing[1] * 1e3:.0f} ms")


def racks_found(topology: Topology, rack: np.ndarray) -> int:
    true = {frozenset(np.flatnonzero(rack == number).tolist()) for number in set(rack)}
    return len(true & {frozenset(map(int, group)) for group in topology.clusterize()})


def without_hints(hosts: int) -> None:
    matrix, rack = racks(hosts)
    network, found = Probed(matrix), [0]
    while found[-1] <= rack.max() and len(found) <= 100:
        network.hear_all()
        found.append(racks_found(network.recompute(), rack))
    print(f"Of {rack.max() + 1} racks with random addresses, found by round: {found[1:]}")


def measure_service(matrix: np.ndarray, rack: np.ndarray) -> Topology:
    network = Probed(matrix, addresses=rack.argsort().argsort())
    latest, timings, found = [Topology.empty()], [], []

    def recompute() -> None:
        latest[0] = network.recompute()
        network.memory.measurements.to_pages()

    for _ in range(ROUNDS):
        network.hear_all()
        timings.append(timed(recompute))
        found.append(racks_found(latest[0], rack))
    print(f"Of {rack.max() + 1} racks with addresses in a row, found by round: {found}")
    show(f"Recompute, slowest of {ROUNDS}", tuple(np.max(timings, axis=0)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Peak memory, with the benchmark's own 125 MB of matrices: {peak:.0f} MB")

    report = encode(network.report(0))
    hear = timed(lambda: network.roster.hear("0", decode(RttReport, report), network.now), 1000)
    show("Taking in one report", hear)
    pages = [encode(page) for page in network.memory.measurements.to_pages()]
    print(f"A snapshot: {len(pages)} pages, {sum(map(len, pages)) / 1e6:.1f} MB")
    decoded = (decode(Page, page) for page in pages)
    show("Rebuilding it", timed(lambda: DistanceTable.of(Measurements.from_pages(list(decoded)))))
    return latest[0]


def measure_scheduler(topology: Topology, matrix: np.ndarray) -> None:
    cpus = np.random.default_rng(0).choice([8, 16, 32, 64], HOSTS).tolist()
    offers = [HostOffer(host, n, n) for host, n in zip(topology.hosts, cpus, strict=True)]
    demands = {
        "--nodes 4": HostRequest(4, one_per_host=True),
        "--nodes 32": HostRequest(32, one_per_host=True),
        "--nodes 64": HostRequest(64, one_per_host=True),
        "--nodes 64 --near": HostRequest(64, one_per_host=True, near=("0",)),
        "--nodes 64 --exclusive": HostRequest(64, one_per_host=True, exclusive=True),
        "--ranks 1000": HostRequest(1000),
        "--ranks 1000 --exclusive --within 1ms": HostRequest(1000, exclusive=True, within_us=1000),
        "--nodes 1000": HostRequest(1000, one_per_host=True),
    }
    for title, demand in demands.items():
        width = diameter(matrix, list(select(table_of(topology), offers, demand).ranks_on))
        timing = timed(lambda demand=demand: select(table_of(topology), offers, demand), 5)
        show(f"{title}, true diameter {width:.0f} us", timing)
    whole = Topology.from_matrix(matrix)
    width = whole.closest(64).diameter_us
    show(f"64 with every pair known, {width:.0f} us", timed(lambda: whole.closest(64), 5))
    for count in 36, 100:
        small = Topology.from_matrix(racks(count)[0])
        few = [HostOffer(host, 1, 1) for host in small.hosts]
        for k in 3, 8, 16:
            timing = timed(lambda t=small, o=few, k=k: select(table_of(t), o, HostRequest(k)), 50)
            print(f"{k} of {count} hosts: {timing[0] * 1e3:.2f} ms")


if __name__ == "__main__":
    truth, rack_of = racks(HOSTS)
    measure_scheduler(measure_service(truth, rack_of), truth)
    without_hints(1_000)

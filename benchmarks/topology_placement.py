"""Measures how close the chosen hosts are to the optimum, on PlanetLab's measured round trips."""

import sys
import time
from collections import Counter

import numpy as np

from benchmarks.topology_networks import PLANETLAB, Probed, diameter, optimum, planetlab
from volery.errors import VoleryError
from volery.topology.selection import HostOffer, HostRequest, select
from volery.topology.snapshot import Topology, table_of

SAMPLES = 20
PROBED_RUNS = 30
PROBED_SHARE = 0.15
LONG_RUNS, LONG_ROUNDS = 5, 30


def with_every_pair(whole: np.ndarray) -> None:
    random = np.random.default_rng(0)
    cases = {"all 490 hosts, every k from 4 to 64": [(whole, k) for k in range(4, 65)]}
    for size in 100, 250:
        picks = [random.choice(len(whole), size, replace=False) for _ in range(SAMPLES)]
        cases[f"{SAMPLES} samples of {size} hosts, k = 4, 8, 16, 32, 64"] = [
            (whole[np.ix_(pick, pick)], k) for pick in picks for k in (4, 8, 16, 32, 64)
        ]
    for title, instances in cases.items():
        ratios, seconds, found = [], [], 0
        for matrix, k in instances:
            topology, best = Topology.from_matrix(matrix), optimum(matrix, k)
            started = time.perf_counter()
            ratios.append(diameter(matrix, topology.closest(k).hosts) / best)
            seconds.append(time.perf_counter() - started)
            found += hosts_within(topology, k, best * 1.1) is not None
        print(f"{title}:")
        print(f"  diameter over the optimum: {np.mean(ratios):.4f} mean, {max(ratios):.4f} worst")
        print(f"  --within 110% of the optimum: found in {found} of {len(ratios)}")
        print(f"  {np.median(seconds) * 1e3:.1f} ms median, {max(seconds) * 1e3:.1f} ms worst")


def exclusive_on_mixed_hosts() -> None:
    """Compare exclusive placement with brute force, on 10 hosts of mixed sizes in a plane."""
    random, counts = np.random.default_rng(0), Counter[str]()
    subsets = (np.arange(1, 1024)[:, None] >> np.arange(10) & 1).astype(bool)
    for _ in range(1500):
        points, cpus = random.uniform(0, 100, (10, 2)), random.choice([2, 4, 6, 8, 16], 10)
        matrix = np.hypot(*(points[:, None] - points).T).round()
        ranks, bound = int(random.integers(2, 30)), float(random.choice([40, 70, 1000]))
        widths, taken = (matrix * subsets[:, None] * subsets[..., None]).max((1, 2)), subsets @ cpus
        if not (fits := (taken >= ranks) & (widths <= bound)).any():
            continue
        best = min(zip(taken[fits], widths[fits], strict=True))
        offers = [HostOffer(str(host), count, count) for host, count in enumerate(cpus.tolist())]
        demand = HostRequest(ranks, exclusive=True, within_us=bound)
        found = select(table_of(Topology.from_matrix(matrix)), offers, demand)
        got = sum(cpus[int(host)] for host in found.ranks_on), found.diameter_us
        counts["optimal" if got == best else "wider" if got[0] == best[0] else "more waste"] += 1
    print(f"--exclusive on mixed hosts: {dict(counts)}")


def after_a_long_search(whole: np.ndarray) -> None:
    best, ratios = {k: optimum(whole, k) for k in range(4, 17)}, []
    for seed in range(LONG_RUNS):
        network = Probed(whole, seed)
        for number in range(LONG_ROUNDS):
            network.hear_all()
            topology = network.recompute()
            if number >= LONG_ROUNDS - 3:
                ratios += [diameter(whole, topology.closest(k).hosts) / best[k] for k in best]
    share = len(network.memory.measurements.links) / (len(whole) * (len(whole) - 1) / 2)
    print(f"After {LONG_ROUNDS} rounds, with {share:.1%} of pairs probed at any one time:")
    print(f"  k = 4 to 16: {np.mean(ratios):.3f} mean, {max(ratios):.3f} worst")


def with_the_probe_plan(whole: np.ndarray) -> None:
    sizes = [*range(4, 17), 32, 64]
    best = {k: optimum(whole, k) for k in sizes}
    ratios: dict[int, list[float]] = {k: [] for k in sizes}
    shares, granted, broken = [], 0, 0
    for seed in range(PROBED_RUNS):
        topology, share = probe_up_to_the_share(whole, seed)
        shares.append(share)
        for k in sizes:
            ratios[k].append(diameter(whole, topology.closest(k).hosts) / best[k])
            for slack in 1.1, 1.5, 2:
                if hosts := hosts_within(topology, k, best[k] * slack):
                    granted += 1
                    broken += diameter(whole, hosts) > best[k] * slack
    print(f"The probe plan, {PROBED_RUNS} runs, at most {max(shares):.1%} of pairs ever probed:")
    for title, ks in {"4 to 16": range(4, 17), "32": [32], "64": [64]}.items():
        these = [ratio for k in ks for ratio in ratios[k]]
        print(f"  k = {title}: {np.mean(these):.3f} mean, {max(these):.3f} worst;", end=" ")
        print(f"{sum(ratio <= 1.1 for ratio in these)} of {len(these)} within 1.10")
    print(f"  --within: the true diameter was over the bound in {broken} of {granted} placements")


def probe_up_to_the_share(matrix: np.ndarray, seed: int) -> tuple[Topology, float]:
    """Probe until over `PROBED_SHARE` of pairs were seen. Return the last snapshot before that."""
    network, last = Probed(matrix, seed), (Topology.empty(), 0.0)
    while True:
        network.hear_all()
        if network.share_probed > PROBED_SHARE:
            return last
        last = network.recompute(), network.share_probed


def hosts_within(topology: Topology, k: int, bound_us: float) -> list[str] | None:
    try:
        return topology.closest(k, bound_us).hosts
    except VoleryError:
        return None


if __name__ == "__main__":
    exclusive_on_mixed_hosts()
    if not PLANETLAB.exists():
        print("Skipped: ../shared/data/rtt is not here.", file=sys.stderr)
    else:
        with_every_pair(planetlab())
        with_the_probe_plan(planetlab())
        after_a_long_search(planetlab())

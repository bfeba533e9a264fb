"""How close the chosen hosts are to the best possible, on PlanetLab's measured round trips."""

import sys
import time

import numpy as np
from topology_networks import PLANETLAB, Probed, diameter, optimum, planetlab

from volery.errors import VoleryError
from volery.topology.snapshot import Topology

SAMPLES = 20
PROBED_RUNS = 30
PROBED_SHARE = 0.15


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
    """The last snapshot before the pairs probed in all rounds together pass the share."""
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
    if not PLANETLAB.exists():
        print("Skipped: ../shared/data/rtt is not here.", file=sys.stderr)
    else:
        with_every_pair(planetlab())
        with_the_probe_plan(planetlab())

"""Provides networks for the topology benchmarks, and runs the real service core on them."""

from pathlib import Path

import numpy as np

from volery.messages.topology import RttReport, Sample
from volery.topology.closest import CliqueSearch
from volery.topology.snapshot import Topology
from volery_services.topology import core, planning
from volery_services.topology.roster import Roster

PLANETLAB = Path(__file__).parents[2] / "shared" / "data" / "rtt" / "planetlab_490_t1.tsv"


def planetlab() -> np.ndarray:
    return (np.loadtxt(PLANETLAB) * 1000).astype(np.float32)


def racks(hosts: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return round trips and each host's rack, for shuffled racks of 40 in zones of 25 racks."""
    random = np.random.default_rng(seed)
    rack = random.permutation(hosts) // 40
    zone = rack // 25
    matrix = np.empty((hosts, hosts), np.float32)
    for host in range(hosts):
        base = np.where(rack == rack[host], 40, np.where(zone == zone[host], 300, 2000))[host:]
        matrix[host, host:] = matrix[host:, host] = base * random.uniform(1, 1.25, len(base))
    np.fill_diagonal(matrix, 0)
    return matrix, rack


def diameter(matrix: np.ndarray, hosts: list[str]) -> float:
    members = [int(host) for host in hosts]
    return float(matrix[np.ix_(members, members)].max())


def optimum(matrix: np.ndarray, k: int) -> float:
    """Return the least diameter of `k` hosts, by bisection over an unlimited clique search."""
    widths, slots = np.unique(matrix), np.ones(len(matrix), np.intp)
    low, high = 0, len(widths) - 1
    while low < high:
        middle = (low + high) // 2
        if CliqueSearch(10**15).find(matrix <= widths[middle], slots, k) is None:
            low = middle + 1
        else:
            high = middle
    return float(widths[low])


class Probed:
    """Simulates agents that follow the service's probe plans, reading round trips from a matrix."""

    def __init__(self, matrix: np.ndarray, seed: int = 0, addresses: np.ndarray | None = None):
        self.matrix, self.now = matrix, 1000.0 * seed
        self.roster = Roster(self.now)
        self.memory = core.CarriedState()
        self.ever_probed = np.zeros(matrix.shape, bool)
        # Unless told otherwise, neither names nor addresses hint at who is close to whom.
        self._addresses = np.random.default_rng([seed, 1]).permutation(len(matrix))
        if addresses is not None:
            self._addresses = addresses
        self._prefix = "0" * seed

    @property
    def share_probed(self) -> float:
        hosts = len(self.matrix)
        return float((self.ever_probed | self.ever_probed.T).sum() / (hosts * (hosts - 1)))

    def report(self, host: int) -> RttReport:
        plan = self.memory.plans.get(name := f"{self._prefix}{host}")
        peers = [target.host for target in plan.targets] if plan else []
        indices = [int(peer) for peer in peers]
        self.ever_probed[host, indices] = True
        rtts = self.matrix[host, indices].tolist()
        number = self._addresses[host]
        return RttReport(
            host=name,
            address=f"10.0.{number // 256}.{number % 256}",
            port=4748,
            plan=plan.digest if plan else "",
            samples=tuple(Sample(host=p, rtt_us=rtt) for p, rtt in zip(peers, rtts, strict=True)),
        )

    def hear_all(self) -> None:
        self.now += planning.SWAP_EVERY_S
        for host in range(len(self.matrix)):
            report = self.report(host)
            self.roster.hear(report.host, report, self.now)

    def recompute(self) -> Topology:
        members = list(self.roster.members.values())
        self.memory, table, _ = core.recompute(members, self.memory, b"key", self.now, self.now)
        return Topology(table)

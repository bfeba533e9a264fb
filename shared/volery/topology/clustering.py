"""Clusters hosts bottom-up, either into k groups or wherever the distances have a clear gap."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from volery.messages.topology import Linkage
from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats

LINKAGES: dict[Linkage, Literal["single", "complete", "weighted"]] = {
    "min": "single",
    "max": "complete",
    "avg": "weighted",
}

# A group is a cluster if the nearest outside host is this many times farther than its longest hop.
# An existing cluster needs a smaller ratio than a new one, so that jitter does not make it flap.
_GAP_TO_FORM = 2.0
_GAP_TO_KEEP = 1.5
_NOISE_US = 100.0
"""Added to both sides of that ratio, since 20 us against 50 us reflects hosts, not the network."""


@dataclass(frozen=True)
class HostGroup:
    """A node of the cluster tree: its hosts' indices, and the smaller clusters that they form."""

    members: list[int]
    parts: tuple["HostGroup", ...] = ()

    def leaves(self) -> Iterator["HostGroup"]:
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


def merge_to_k(k: int, matrix: Floats, linkage: Linkage) -> list[list[int]]:
    """Merge groups until `k` are left, or until every merge would join an unreachable pair."""
    groups = {host: [host] for host in range(len(matrix))}
    if len(groups) <= k:
        return list(groups.values())
    if (matrix == UNREACHABLE).any():
        for _, kept, absorbed in _merges_with_unreachable(matrix, linkage)[: len(matrix) - k]:
            groups[kept] += groups.pop(absorbed)
    else:
        for step, (left, right, _) in enumerate(_merges(matrix, linkage)[: len(matrix) - k]):
            groups[len(matrix) + step] = groups.pop(left) + groups.pop(right)
    return sorted(sorted(group) for group in groups.values())


def natural(matrix: Floats, before: Sequence[str | None] = ()) -> list[list[int]]:
    """Return the smallest clear clusters. `before` gives each host's previous cluster name."""
    return sorted(leaf.members for leaf in hierarchy(matrix, before).leaves() if leaf.members)


def hierarchy(matrix: Floats, before: Sequence[str | None] = ()) -> HostGroup:
    """Return a tree of all hosts that branches at each clear gap, such as into sites and racks.

    It uses single linkage, which depends only on the shortest links, and those are the ones probed.
    """
    if len(matrix) < 2 or matrix.max() < (_GAP_TO_KEEP - 1) * _NOISE_US:
        return HostGroup(list(range(len(matrix))))
    sizes_before = Counter(before)

    def is_cluster(branch: _Branch, outside: float) -> bool:
        gap = (outside + _NOISE_US) / (branch.hop + _NOISE_US)
        if _GAP_TO_KEEP <= gap < _GAP_TO_FORM and before:
            names = Counter(before[host] for host in branch.members() if before[host])
            return bool(names) and all(sizes_before[name] == n for name, n in names.items())
        return gap >= _GAP_TO_FORM

    branches = {host: _Branch(0, [HostGroup([host])]) for host in range(len(matrix))}
    for step, (left, right, hop) in enumerate(_merges(np.minimum(matrix, UNKNOWN), "min")):
        parts = []
        for branch in branches.pop(left), branches.pop(right):
            parts += [branch.finish()] if is_cluster(branch, hop) else branch.parts
        branches[len(matrix) + step] = _Branch(hop, parts)
    return branches.popitem()[1].finish()


@dataclass
class _Branch:
    """A group that is still being merged. `hop` is the longest link that has joined it so far."""

    hop: float
    parts: list[HostGroup]

    def members(self) -> list[int]:
        return sorted(host for part in self.parts for host in part.members)

    def finish(self) -> HostGroup:
        """Return the finished group. It stays undivided if most of its hosts are in no subgroup."""
        if len(self.parts) == 1:
            return self.parts[0]
        members = self.members()
        singles = sum(len(part.members) == 1 for part in self.parts)
        if self.hop < UNKNOWN and singles > len(members) / 2:
            return HostGroup(members)
        return HostGroup(members, tuple(sorted(self.parts, key=lambda part: part.members)))


def _merges(matrix: Floats, linkage: Linkage) -> list[tuple[int, int, float]]:
    """Return scipy's merges as (left, right, height). Step `s` creates group `len(matrix) + s`."""
    from scipy.cluster import hierarchy  # It loads slowly, and the scheduler never needs it.

    pairs = np.concatenate([row[host + 1 :] for host, row in enumerate(matrix)], dtype=float)
    steps = hierarchy.linkage(pairs, LINKAGES[linkage]).tolist()
    return [(int(left), int(right), height) for left, right, height, _ in steps]


def _merges_with_unreachable(matrix: Floats, linkage: Linkage) -> list[tuple[float, int, int]]:
    """Cluster by the nearest-neighbour chain, never merging unreachable pairs as scipy would.

    Return `(height, kept, absorbed)` in order of height, naming each group by one of its hosts.
    """
    between = matrix.astype(float)
    np.fill_diagonal(between, np.inf)
    merges, chain, waiting = [], list[int](), set(range(len(matrix)))
    while waiting:
        chain = chain or [min(waiting)]
        row = between[last := chain[-1]]
        if row[nearest := int(row.argmin())] == np.inf:
            waiting.remove(chain.pop())
        elif len(chain) > 1 and row[kept := chain[-2]] == row[nearest]:
            merges.append((float(row[kept]), kept, last))
            between[kept] = between[:, kept] = _joined(between[kept], row, linkage)
            between[last] = between[:, last] = np.inf
            waiting.remove(last)
            del chain[-2:]
        else:
            chain.append(nearest)
    return sorted(merges, key=lambda merge: merge[0])


def _joined(
    one: NDArray[np.float64], other: NDArray[np.float64], linkage: Linkage
) -> NDArray[np.float64]:
    farther: NDArray[np.float64] = np.maximum(one, other)
    if linkage == "min":
        return np.where(farther == np.inf, np.inf, np.minimum(one, other))
    return farther if linkage == "max" else (one + other) / 2

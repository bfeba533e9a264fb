"""Groups hosts bottom-up: into a given number of groups, or along the network's own gaps."""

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

# A group stands out when the nearest outsider is this many times farther than its longest hop.
# It takes less to stay a cluster than to become one, so that jitter at the edge changes nothing.
_GAP_TO_FORM = 2.0
_GAP_TO_LAST = 1.5
_NOISE_US = 100.0
"""Added to both sides of that ratio: 20 us against 50 us is the host's doing, not the network's."""


@dataclass(frozen=True)
class Group:
    """Hosts that stand apart from the rest, and the groups that stand apart among them."""

    members: list[int]
    parts: tuple["Group", ...] = ()

    def leaves(self) -> Iterator["Group"]:
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


def into(k: int, matrix: Floats, linkage: Linkage) -> list[list[int]]:
    """Merge until `k` groups are left, or until only unreachable pairs lie between them."""
    groups = {host: [host] for host in range(len(matrix))}
    if len(groups) <= k:
        return list(groups.values())
    if (matrix == UNREACHABLE).any():
        for _, kept, absorbed in _merges_around_cuts(matrix, linkage)[: len(matrix) - k]:
            groups[kept] += groups.pop(absorbed)
    else:
        for step, (left, right, _) in enumerate(_merges(matrix, linkage)[: len(matrix) - k]):
            groups[len(matrix) + step] = groups.pop(left) + groups.pop(right)
    return sorted(sorted(group) for group in groups.values())


def natural(matrix: Floats, before: Sequence[str | None] = ()) -> list[list[int]]:
    """The finest groups that stand out. `before` is each host's cluster until now."""
    return sorted(leaf.members for leaf in hierarchy(matrix, before).leaves() if leaf.members)


def hierarchy(matrix: Floats, before: Sequence[str | None] = ()) -> Group:
    """All hosts, split wherever there is a gap: say into sites, and those into racks.

    Only each group's shortest ways out count, and those are the pairs that get probed.
    """
    if len(matrix) < 2 or matrix.max() < (_GAP_TO_LAST - 1) * _NOISE_US:
        return Group(list(range(len(matrix))))
    sizes_before = Counter(before)

    def stands_out(branch: _Branch, outside: float) -> bool:
        gap = (outside + _NOISE_US) / (branch.hop + _NOISE_US)
        if _GAP_TO_LAST <= gap < _GAP_TO_FORM and before:
            names = Counter(before[host] for host in branch.members() if before[host])
            return bool(names) and all(sizes_before[name] == n for name, n in names.items())
        return gap >= _GAP_TO_FORM

    branches = {host: _Branch(0, [Group([host])]) for host in range(len(matrix))}
    for step, (left, right, hop) in enumerate(_merges(np.minimum(matrix, UNKNOWN), "min")):
        parts = []
        for branch in branches.pop(left), branches.pop(right):
            parts += [branch.closed()] if stands_out(branch, hop) else branch.parts
        branches[len(matrix) + step] = _Branch(hop, parts)
    return branches.popitem()[1].closed()


@dataclass
class _Branch:
    """A group that is still growing."""

    hop: float
    parts: list[Group]

    def members(self) -> list[int]:
        return sorted(host for part in self.parts for host in part.members)

    def closed(self) -> Group:
        """A few close pairs do not break up a rack: they must hold half of it to count."""
        if len(self.parts) == 1:
            return self.parts[0]
        members = self.members()
        loners = sum(len(part.members) == 1 for part in self.parts)
        if self.hop < UNKNOWN and loners > len(members) / 2:
            return Group(members)
        return Group(members, tuple(sorted(self.parts, key=lambda part: part.members)))


def _merges(matrix: Floats, linkage: Linkage) -> list[tuple[int, int, float]]:
    """Each merge as scipy numbers it: step `s` makes group `len(matrix) + s` out of two others."""
    from scipy.cluster import hierarchy  # Slow to load, and the scheduler never clusters.

    pairs = np.concatenate([row[host + 1 :] for host, row in enumerate(matrix)], dtype=float)
    steps = hierarchy.linkage(pairs, LINKAGES[linkage]).tolist()
    return [(int(left), int(right), height) for left, right, height, _ in steps]


def _merges_around_cuts(matrix: Floats, linkage: Linkage) -> list[tuple[float, int, int]]:
    """The nearest-neighbour chain, since scipy cannot forbid a merge.

    Returns `(height, kept, absorbed)` in order of height, naming a group by one of its hosts.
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

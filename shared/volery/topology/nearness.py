"""What the scheduler asks of distances besides the choice of close hosts. Pure."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from volery.topology.measurements import UNKNOWN

if TYPE_CHECKING:
    from volery.topology.snapshot import Topology


def to_nearest(topology: "Topology", hosts: Sequence[str], anchors: Sequence[str]) -> list[float]:
    """Each host's round trip to the closest anchor. Unknown is far, and unreachable farther."""
    table = topology._table
    nearest = np.full(len(table.cautious), np.inf, np.float32)
    for row in table.indices(anchors):
        np.minimum(nearest, table.cautious[row], out=nearest)
    found, are_anchors = np.minimum(nearest[table.indices(hosts)], 2 * UNKNOWN), set(anchors)
    return [
        0 if host in are_anchors else rtt for host, rtt in zip(hosts, found.tolist(), strict=True)
    ]


def spanning_tree(
    topology: "Topology", hosts: Sequence[str]
) -> Iterator[tuple[str, str, float | None]]:
    """The shortest links that join the hosts, by Prim's method from the first of them.

    scipy's would need the whole square of distances, and takes a distance of 0 for no link.
    """
    table = topology._table
    rows = table.indices(hosts)
    gap = np.full(len(hosts), np.inf)
    nearest, is_outside = np.zeros(len(hosts), np.intp), np.ones(len(hosts), np.bool_)
    newest = 0
    for _ in hosts[1:]:
        is_outside[newest] = False
        distances = np.minimum(table.cautious[rows[newest], rows], 2 * UNKNOWN)
        is_closer = distances < gap
        gap[is_closer], nearest[is_closer] = distances[is_closer], newest
        newest = int(np.where(is_outside, gap, np.inf).argmin())
        rtt_us = float(gap[newest]) if gap[newest] < UNKNOWN else None
        yield hosts[nearest[newest]], hosts[newest], rtt_us

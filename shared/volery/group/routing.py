"""Builds the trees along which ranks pass data, from the distances between their hosts.

Hosts that are about as close as the closest pair form a rack. Racks are joined by their measured
links, so a broadcast crosses each slow link once. Within a rack, and within a host, the tree is
balanced. Without measurements, hosts with similar addresses, which tend to be close, share a
subtree.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from volery.messages.protocol import HostPair, Peer

_SLOW_LINK_RATIO = 2

Edge = tuple[int, int]
Vertex = TypeVar("Vertex", bound=Hashable)


class Tree:
    """A spanning tree of the ranks, with each rank's parent and children as seen from `root`."""

    def __init__(self, size: int, edges: Iterable[Edge], root: int) -> None:
        self.root = root
        self.neighbours: list[list[int]] = [[] for _ in range(size)]
        for a, b in edges:
            self.neighbours[a].append(b)
            self.neighbours[b].append(a)
        self.parent: dict[int, int] = {}
        self.children: dict[int, list[int]] = {}
        reached = [root]
        for rank in reached:
            self.children[rank] = sorted(set(self.neighbours[rank]) - {self.parent.get(rank)})
            self.parent |= dict.fromkeys(self.children[rank], rank)
            reached += self.children[rank]

    def subtree(self, rank: int) -> list[int]:
        """Return `rank` and its descendants, depth first. Their values travel in this order."""
        found, waiting = [], [rank]
        while waiting:
            found.append(waiting.pop())
            waiting += reversed(self.children[found[-1]])
        return found

    def runs(self, rank: int, participants: Sequence[int]) -> list[list[int]]:
        """Plan the partial results that `rank` computes, so that a reduction keeps rank order.

        There is one for each run of consecutive `participants` in its subtree. A run is returned as
        the sources of its operands: `rank` for its own value, or a child for that child's next
        partial result. The root has a single run.
        """
        source_of = {below: child for child in self.children[rank] for below in self.subtree(child)}
        source_of[rank] = rank
        runs: list[list[int]] = []
        previous = None
        for source in map(source_of.get, participants):
            if source is not None and previous is None:
                runs.append([])
            if source is not None and source != previous:
                runs[-1].append(source)
            previous = source
        return runs


def flat_edges(size: int, root: int) -> list[Edge]:
    return [(root, rank) for rank in range(size) if rank != root]


def tree_edges(peers: Sequence[Peer], links: Iterable[HostPair] = ()) -> list[Edge]:
    """Return the edges of one tree over all ranks, given the shortest links between their hosts."""
    ranks_on: dict[str, list[int]] = {}
    for rank, peer in enumerate(peers):
        ranks_on.setdefault(peer.host, []).append(rank)
    hosts = sorted(ranks_on, key=lambda host: _sort_key(peers[ranks_on[host][0]]))
    edges = [(ranks_on[a][0], ranks_on[b][0]) for a, b in _join_hosts(hosts, links)]
    for ranks in ranks_on.values():
        edges += _balanced(ranks)
    return edges


def _sort_key(peer: Peer) -> str:
    """Order peers by address, with numbers padded so that 10.0.0.9 comes before 10.0.0.10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(10), f"{peer.address} {peer.host}")


def _join_hosts(hosts: list[str], links: Iterable[HostPair]) -> list[tuple[str, str]]:
    measured = [(rtt_us, (a, b)) for a, b, rtt_us in links if rtt_us is not None]
    slow_us = _SLOW_LINK_RATIO * min((rtt_us for rtt_us, _ in measured), default=0)
    edges = [ends for rtt_us, ends in measured if rtt_us > slow_us]
    for rack in _components(hosts, [ends for rtt_us, ends in measured if rtt_us <= slow_us]):
        edges += _balanced(rack)
    # Unmeasured edges come last, so that they never lie on the path between two close hosts.
    return edges + _balanced([component[0] for component in _components(hosts, edges)])


def _components(hosts: list[str], edges: Iterable[tuple[str, str]]) -> list[list[str]]:
    """Return the connected components of the graph, each in the order of `hosts`."""
    parent = {host: host for host in hosts}

    def find(host: str) -> str:
        while parent[host] != host:
            parent[host] = parent[parent[host]]
            host = parent[host]
        return host

    for a, b in edges:
        parent[find(a)] = find(b)
    components: dict[str, list[str]] = {}
    for host in hosts:
        components.setdefault(find(host), []).append(host)
    return list(components.values())


def _balanced(vertices: Sequence[Vertex]) -> list[tuple[Vertex, Vertex]]:
    """Return the edges of a binary tree in which each subtree is a contiguous run of `vertices`.

    It is binary because each child costs its parent a whole transfer, while deeper hops overlap.
    """
    middle = (len(vertices) + 1) // 2
    halves = [half for half in (vertices[1:middle], vertices[middle:]) if half]
    return [edge for half in halves for edge in [(vertices[0], half[0]), *_balanced(half)]]

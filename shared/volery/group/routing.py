"""Who passes data to whom: trees over the ranks, shaped by the distances between their hosts.

Hosts that are all about as close as any two form a rack. Racks are joined by the links that were
measured between them, so what is sent to everyone crosses each slow link once. Inside a rack, and
among the ranks of a host, distance tells nothing and the tree is simply balanced.

Without measurements the tree depends on the placement alone. Hosts with similar addresses, which
tend to be close, are then kept in the same branch.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from volery.messages.protocol import HostPair, Peer

_SLOW_PER_SHORTEST = 2

Edge = tuple[int, int]
Vertex = TypeVar("Vertex", bound=Hashable)


class Tree:
    """The ranks, hung from a root."""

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

    def branch(self, rank: int) -> list[int]:
        """A rank and all below it, depth first. Their values travel in this order."""
        found, waiting = [], [rank]
        while waiting:
            found.append(waiting.pop())
            waiting += reversed(self.children[found[-1]])
        return found

    def runs(self, rank: int, takers: Sequence[int]) -> list[list[int]]:
        """How `rank` helps to fold the values of `takers` without changing their order.

        It makes one partial result for each unbroken run of takers in its branch. A run is given
        as the sources of its operands: `rank` for its own value, a child for that child's next
        partial result. The root is left with a single run.
        """
        source_of = {below: child for child in self.children[rank] for below in self.branch(child)}
        source_of[rank] = rank
        runs: list[list[int]] = []
        previous = None
        for source in map(source_of.get, takers):
            if source is not None and previous is None:
                runs.append([])
            if source is not None and source != previous:
                runs[-1].append(source)
            previous = source
        return runs


def flat_edges(size: int, root: int) -> list[Edge]:
    return [(root, rank) for rank in range(size) if rank != root]


def tree_edges(peers: Sequence[Peer], links: Iterable[HostPair] = ()) -> list[Edge]:
    """Join all ranks in one tree, given the shortest links between their hosts."""
    ranks_on: dict[str, list[int]] = {}
    for rank, peer in enumerate(peers):
        ranks_on.setdefault(peer.host, []).append(rank)
    hosts = sorted(ranks_on, key=lambda host: _sort_key(peers[ranks_on[host][0]]))
    edges = [(ranks_on[a][0], ranks_on[b][0]) for a, b in _join_hosts(hosts, links)]
    for ranks in ranks_on.values():
        edges += _balanced(ranks)
    return edges


def _sort_key(peer: Peer) -> str:
    """Padded, so that 10.0.0.9 comes before 10.0.0.10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(10), f"{peer.address} {peer.host}")


def _join_hosts(hosts: list[str], links: Iterable[HostPair]) -> list[tuple[str, str]]:
    measured = [(rtt_us, (a, b)) for a, b, rtt_us in links if rtt_us is not None]
    slow_us = _SLOW_PER_SHORTEST * min((rtt_us for rtt_us, _ in measured), default=0)
    edges = [ends for rtt_us, ends in measured if rtt_us > slow_us]
    for rack in _islands(hosts, [ends for rtt_us, ends in measured if rtt_us <= slow_us]):
        edges += _balanced(rack)
    # What no measurement connects is joined last, and so is never a way between two close hosts.
    return edges + _balanced([island[0] for island in _islands(hosts, edges)])


def _islands(hosts: list[str], edges: Iterable[tuple[str, str]]) -> list[list[str]]:
    """The sets of hosts that `edges` connect, in the order of `hosts`."""
    leads_to = {host: host for host in hosts}

    def head(host: str) -> str:
        while leads_to[host] != host:
            leads_to[host] = leads_to[leads_to[host]]
            host = leads_to[host]
        return host

    for a, b in edges:
        leads_to[head(a)] = head(b)
    islands: dict[str, list[str]] = {}
    for host in hosts:
        islands.setdefault(head(host), []).append(host)
    return list(islands.values())


def _balanced(vertices: Sequence[Vertex]) -> list[tuple[Vertex, Vertex]]:
    """A binary tree in which every branch is an unbroken stretch of `vertices`.

    Each child costs its parent the whole transfer again, while the hops of a deep tree overlap.
    """
    middle = (len(vertices) + 1) // 2
    halves = [half for half in (vertices[1:middle], vertices[middle:]) if half]
    return [edge for half in halves for edge in [(vertices[0], half[0]), *_balanced(half)]]

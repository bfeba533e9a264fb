import functools
import itertools
import math
import operator

from hypothesis import given
from hypothesis import strategies as st

from volery.group.routing import Tree, tree_edges
from volery.messages.protocol import HostPair, Peer


@st.composite
def placements(draw):
    """Draw ranks on hosts named `rack.number`, and links that could be measured between them."""
    names = st.tuples(st.sampled_from("abcd"), st.sampled_from("12345")).map(".".join)
    hosts = draw(st.lists(names, min_size=1, max_size=24))
    links, racks = [], []
    for _, members in itertools.groupby(sorted(set(hosts)), key=rack_of):
        rack = draw(st.permutations(list(members)))
        for place, host in enumerate(rack[1:], start=1):
            links.append(
                HostPair(host, draw(st.sampled_from(rack[:place])), draw(st.floats(20, 90)))
            )
        if racks:
            far = draw(st.sampled_from(draw(st.sampled_from(racks))))
            links.append(HostPair(far, rack[0], draw(st.none() | st.floats(500, 50_000))))
        racks.append(rack)
    return hosts, draw(st.permutations(links))


def edges_by_distance(hosts, links):
    """Build the tree with addresses that interleave the racks, so that only distances can help."""
    return tree_edges([Peer(host, host, host[::-1], 0) for host in hosts], links)


def rack_of(host):
    return host[0]


def depth(tree):
    def below(rank):
        return max((1 + below(child) for child in tree.children[rank]), default=0)

    return below(tree.root)


@given(placements(), st.data())
def test_every_rank_is_reached_once_from_any_root(placement, data):
    hosts, links = placement
    edges = edges_by_distance(hosts, links)
    root = data.draw(st.integers(0, len(hosts) - 1))

    assert len(edges) == len(hosts) - 1
    assert sorted(Tree(len(hosts), edges, root).subtree(root)) == list(range(len(hosts)))


@given(placements())
def test_each_host_and_each_rack_is_entered_once(placement):
    hosts, links = placement
    ends = [(hosts[a], hosts[b]) for a, b in edges_by_distance(hosts, links)]

    assert sum(a != b for a, b in ends) == len(set(hosts)) - 1
    assert sum(rack_of(a) != rack_of(b) for a, b in ends) == len(set(map(rack_of, hosts))) - 1


def test_without_measurements_similar_addresses_stay_together():
    numbers = [8, 100, 9, 101, 10, 102]
    peers = [Peer("", f"h{rank}", f"10.0.0.{n}", 0) for rank, n in enumerate(numbers)]

    assert sum(a % 2 != b % 2 for a, b in tree_edges(peers)) == 1


def test_sites_in_a_line_are_passed_in_turn():
    links = [HostPair("west", "middle", 9_000), HostPair("middle", "east", 30_000)]

    edges = edges_by_distance(["west", "east", "middle"], links)

    assert sorted(map(sorted, edges)) == [[0, 2], [1, 2]]


@given(st.sampled_from(["chain", "star", "unmeasured"]), st.sampled_from([1, 8, 1000]))
def test_a_thousand_ranks_have_few_connections_and_a_shallow_tree(shape, per_host):
    hosts = [f"h{rank // per_host}" for rank in range(1000)]
    names = list(dict.fromkeys(hosts))
    links = [
        HostPair(a if shape == "chain" else names[0], b, None if shape == "unmeasured" else 50)
        for a, b in itertools.pairwise(names)
    ]

    tree = Tree(1000, edges_by_distance(hosts, links), root=0)

    assert max(map(len, tree.neighbours)) <= 5
    assert depth(tree) <= 2 * math.log2(1000)


@given(placements(), st.data())
def test_following_the_runs_folds_in_rank_order(placement, data):
    hosts, links = placement
    root = data.draw(st.integers(0, len(hosts) - 1))
    takes_part = len(hosts) == 1 or data.draw(st.booleans())
    participants = [rank for rank in range(len(hosts)) if takes_part or rank != root]
    tree = Tree(len(hosts), edges_by_distance(hosts, links), root)

    def partial_results(rank):
        sources = {child: iter(partial_results(child)) for child in tree.children[rank]}
        sources[rank] = iter([[rank]] if rank in participants else [])
        results = [
            functools.reduce(operator.add, [next(sources[source]) for source in run])
            for run in tree.runs(rank, participants)
        ]
        assert not list(itertools.chain(*sources.values()))
        return results

    assert partial_results(root) == [participants]

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.networks import racks
from volery.errors import VoleryError
from volery.messages.topology import Linkage
from volery.topology import clustering
from volery.topology.snapshot import Topology


def sizes(matrix: np.ndarray) -> list[int]:
    return [len(group) for group in Topology.from_matrix(matrix).clusterize()]


def merged_by_hand(matrix: np.ndarray, k: int, linkage: Linkage) -> list[list[int]]:
    join = {"min": min, "max": max, "avg": lambda one, other: (one + other) / 2}[linkage]
    groups = [(host,) for host in range(len(matrix))]
    between = {frozenset(p): matrix[p[0][0], p[1][0]] for p in itertools.combinations(groups, 2)}
    while len(groups) > k:
        one, other = min(itertools.combinations(groups, 2), key=lambda p: between[frozenset(p)])
        if between[frozenset((one, other))] == math.inf:
            break
        groups = [group for group in groups if group not in (one, other)]
        for group in groups:
            both = between[frozenset((group, one))], between[frozenset((group, other))]
            between[frozenset((group, one + other))] = math.inf if math.inf in both else join(*both)
        groups.append(one + other)
    return sorted(map(sorted, groups))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.integers(1, 10),
    st.integers(1, 11),
    st.sampled_from(["min", "max", "avg"]),
    st.sampled_from([0, 0.1, 0.4]),
)
def test_k_groups_are_those_of_plain_bottom_up_merging(
    seed: int, hosts: int, k: int, linkage: Linkage, broken: float
) -> None:
    random = np.random.default_rng(seed)
    rtts = random.uniform(1, 1000, (hosts, hosts)).astype(np.float32).astype(float)
    upper = np.triu(np.where(random.random(rtts.shape) < broken, math.inf, rtts), 1)
    matrix = upper + upper.T

    groups = Topology.from_matrix(matrix).clusterize(k, linkage)

    assert [list(map(int, group)) for group in groups] == merged_by_hand(matrix, k, linkage)


def test_unknown_pairs_merge_last_but_merge() -> None:
    topology = Topology.from_matrix([[0, 9e6, math.nan], [9e6, 0, math.nan], [math.nan] * 3])

    assert topology.clusterize(2) == topology.clusterize() == [["0", "1"], ["2"]]
    assert topology.clusterize(1) == [["0", "1", "2"]]


@pytest.mark.parametrize(("k", "linkage"), [(0, "avg"), (2, "ward")])
def test_a_bad_question_is_refused(k: int, linkage: Linkage) -> None:
    with pytest.raises(VoleryError) as refusal:
        Topology.from_matrix(racks(3)).clusterize(k, linkage)

    assert refusal.value.code == "invalid"


@pytest.mark.parametrize("layout", [(), (1,), (12,), (3, 3), (40, 2, 9), (5, 1)], ids=str)
def test_racks_are_found_unaided(layout: tuple[int, ...]) -> None:
    assert sizes(racks(*layout) if layout else np.empty((0, 0))) == list(layout)


def test_microseconds_of_difference_are_no_gap() -> None:
    assert sizes(racks(3, 3, inside=8, across=45)) == [6]


def test_one_close_pair_does_not_break_up_a_rack() -> None:
    matrix = racks(10, 10, inside=500, across=5000)
    matrix[0, 1] = matrix[1, 0] = 10

    assert sizes(matrix) == [10, 10]


def test_racks_nest_in_sites() -> None:
    matrix = racks(2, 3, 4, 5)
    matrix[:5, 5:] = matrix[5:, :5] = 40_000

    sites = clustering.hierarchy(matrix.astype(np.float32)).parts

    assert [[len(rack.members) for rack in site.parts] for site in sites] == [[2, 3], [4, 5]]


def test_a_borderline_gap_leaves_clusters_as_they_were() -> None:
    matrix = racks(3, 3, inside=1000, across=2000).astype(np.float32)

    assert len(clustering.natural(matrix, before=["c1"] * 6)) == 1
    assert len(clustering.natural(matrix, before=["c1"] * 3 + ["c2"] * 3)) == 2

import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.networks import racks
from tests.support.simulated_network import Simulation
from volery import Topology, limits
from volery.topology.heatmap import BANDS, HeatmapRequest, heatmap
from volery.wire import encode

SOURCES = ("measured", "unreachable", "unknown")


def draw(topology, **request):
    return heatmap(topology, HeatmapRequest(**request))


def shuffled(matrix, seed=0):
    """Return a topology with its hosts shuffled, so that only distances can restore their order."""
    order = np.random.default_rng(seed).permutation(len(matrix))
    return Topology.from_matrix(matrix[np.ix_(order, order)], [f"n{host}" for host in order])


def hosts_in(topology, band):
    if band.hosts == 1:
        return [band.first]
    window = (band.first, band.last)
    return [host.first for host in draw(topology, rows=window, columns=window).rows.bands]


def check_against_distances(topology, drawn):
    """Check each cell of the heatmap against the distances of its pairs of hosts."""
    axes = (drawn.rows, drawn.columns)
    rows, columns = ([hosts_in(topology, band) for band in axis.bands] for axis in axes)
    for cell, (ones, others) in enumerate(itertools.product(rows, columns)):
        pairs = [topology.distance(a, b) for a in ones for b in others if a != b]
        sources = collections.Counter(pair.source for pair in pairs)
        rtts = [pair.rtt_us for pair in pairs if pair.rtt_us is not None]
        assert drawn.pairs[cell] == len(pairs)
        assert [getattr(drawn, s)[cell] for s in SOURCES] == [sources[s] for s in SOURCES]
        assert drawn.rtt_us[cell] == (pytest.approx(np.mean(rtts), abs=0.1) if rtts else None)


def test_hosts_are_ordered_by_cluster_and_then_by_natural_sort():
    drawn = draw(shuffled(racks(12, 5)))

    clusters = itertools.groupby(drawn.rows.bands, lambda band: band.cluster)
    names = sorted([band.first for band in bands] for _, bands in clusters)

    assert names == [[f"n{n}" for n in range(12)], [f"n{n}" for n in range(12, 17)]]
    assert (drawn.hosts, drawn.clusters) == (17, 2)


def test_the_tree_splits_zones_before_racks_and_racks_before_hosts():
    matrix = racks(3, 3, 3, 3, inside=50, across=500)
    matrix[:6, 6:] = matrix[6:, :6] = 20_000

    forks = draw(shuffled(matrix)).rows.forks

    assert [fork.depth for fork in forks] == [2, 2, 1, 2, 2, 0, 2, 2, 1, 2, 2]
    for fork in forks:
        base = (20_000, 500, 50)[fork.depth]
        assert base <= fork.rtt_us <= 1.2 * base


def test_a_partition_is_a_fork_with_no_round_trip():
    matrix = racks(2, 2)
    matrix[:2, 2:] = matrix[2:, :2] = math.inf

    drawn = draw(Topology.from_matrix(matrix))

    assert [fork.rtt_us is None for fork in drawn.rows.forks] == [False, True, False]
    assert drawn.unreachable == [0, 0, 1, 1] * 2 + [1, 1, 0, 0] * 2


def test_a_live_cluster_has_measured_and_estimated_pairs():
    topology = Simulation(racks(35, 35)).run(5)

    drawn = draw(topology)

    assert 0 < sum(drawn.measured) < sum(drawn.pairs) - sum(drawn.unknown)
    check_against_distances(topology, drawn)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 90), st.data())
def test_any_window_of_any_matrix_sums_up_its_pairs(seed, size, data):
    random = np.random.default_rng(seed)
    upper = np.triu(random.choice([40.0, 900, math.inf, math.nan], (size, size)), 1)
    topology = Topology.from_matrix(upper + upper.T)
    host = st.sampled_from(topology.hosts)

    check_against_distances(topology, draw(topology, rows=data.draw(st.tuples(host, host))))


def test_many_hosts_share_bands_that_end_where_racks_do():
    topology = shuffled(racks(*[37] * 16))

    drawn = draw(topology, marked={"n0", "n1", "n100", "gone"})

    assert len(drawn.rows.bands) == BANDS
    assert sum(band.hosts for band in drawn.rows.bands) == 16 * 37
    assert None not in {band.cluster for band in drawn.rows.bands}
    assert sorted(band.marked for band in drawn.rows.bands if band.marked) == [1, 2]


def test_the_longest_names_fit_in_a_message():
    names = [f"{number:é>255}" for number in range(3 * BANDS)]

    drawn = draw(Topology.from_matrix(racks(len(names), inside=5e7), names))

    assert len(encode(drawn)) < limits.MESSAGE_BYTES


def test_a_window_whose_host_has_gone_shows_all():
    topology = Topology.from_matrix(racks(3))

    assert draw(topology, rows=("0", "gone")) == draw(topology)


def test_no_hosts_give_an_empty_map():
    drawn = draw(Topology.empty())

    assert (drawn.hosts, drawn.rows.bands, drawn.rtt_us) == (0, [], [])

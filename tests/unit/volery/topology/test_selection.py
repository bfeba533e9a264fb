import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.networks import outside_data, racks
from volery.topology import matrix_file
from volery.topology.selection import HostOffer, HostRequest, Selection, Shortfall, select
from volery.topology.snapshot import Topology, table_of

HOSTS = ["a1", "a2", "a3", "b1", "b2", "b3"]
TWO_RACKS = table_of(Topology.from_matrix(racks(3, 3, across=10_000), HOSTS))


def offers(hosts: str, slots: int = 1) -> list[HostOffer]:
    return [HostOffer(host, slots, slots) for host in hosts.split()]


def hosts_of(found: Selection | Shortfall) -> str:
    assert isinstance(found, Selection), found
    return " ".join(sorted(found.ranks_on))


def test_a_gang_lands_in_one_rack() -> None:
    assert hosts_of(select(TWO_RACKS, offers("a1 b1 a2 b2 b3"), HostRequest(3))) == "b1 b2 b3"


def test_anywhere_follows_the_order_of_the_offers() -> None:
    assert hosts_of(select(TWO_RACKS, offers("a1 b1 a2"), HostRequest(2, anywhere=True))) == "a1 b1"


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("topology", [Topology.empty(), Topology.from_matrix(np.ones((5, 5)))])
def test_earlier_offers_win_ties(topology: Topology, exclusive: bool) -> None:
    assert (
        hosts_of(
            select(table_of(topology), offers("4 1 3 0 2"), HostRequest(3, exclusive=exclusive))
        )
        == "1 3 4"
    )


def test_unknown_hosts_are_the_last_choice_but_a_choice() -> None:
    assert hosts_of(select(TWO_RACKS, offers("x y a1 b1"), HostRequest(2))) == "a1 b1"
    assert select(TWO_RACKS, offers("x y a1 b1"), HostRequest(3)) == Selection(
        {"a1": 1, "b1": 1, "x": 1}, None, None
    )


def test_near_draws_a_job_to_a_host_that_is_not_on_offer() -> None:
    free = offers("a1 a2 b1 b2")

    assert hosts_of(select(TWO_RACKS, free, HostRequest(2, near=("b3",)))) == "b1 b2"
    assert hosts_of(select(TWO_RACKS, free, HostRequest(2, near=("a3",)))) == "a1 a2"
    assert hosts_of(select(TWO_RACKS, free, HostRequest(1, near=("b2",)))) == "b2"
    assert hosts_of(select(table_of(Topology.empty()), free, HostRequest(1, near=("b2",)))) == "b2"
    assert (
        hosts_of(select(TWO_RACKS, free, HostRequest(2, exclusive=True, near=("b3",)))) == "b1 b2"
    )


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_gang_stays_tight_when_nothing_is_near(exclusive: bool) -> None:
    demand = HostRequest(3, exclusive=exclusive, near=("gone",))

    assert hosts_of(select(TWO_RACKS, offers("a1 b1 b2 b3"), demand)) == "b1 b2 b3"


def test_exclusive_honours_the_bound_then_waste_then_distance() -> None:
    free = [
        HostOffer("a1", 2, 2),
        HostOffer("b1", 2, 2),
        HostOffer("b2", 3, 3),
        HostOffer("b3", 64, 64),
    ]

    assert hosts_of(select(TWO_RACKS, free, HostRequest(4, exclusive=True))) == "a1 b1"
    assert (
        hosts_of(select(TWO_RACKS, free, HostRequest(4, exclusive=True, within_us=100))) == "b1 b2"
    )
    assert hosts_of(select(TWO_RACKS, free, HostRequest(5, exclusive=True))) == "b1 b2"


@pytest.mark.parametrize(
    ("free", "demand", "reason"),
    [
        ("", HostRequest(1), "no free host has room for a rank"),
        ("a b", HostRequest(5), "the free hosts fit 4 of the 5 ranks"),
        (
            "a",
            HostRequest(2, one_per_host=True, exclusive=True),
            "2 hosts are needed, and 1 is idle",
        ),
        ("a b", HostRequest(3, single_host=True), "the roomiest free host fits 2 of the 3 ranks"),
        ("a c", HostRequest(3), "no free hosts with room for 3 ranks can all reach each other"),
        (
            "a b",
            HostRequest(3, within_us=5000),
            "the closest 2 free hosts are 10.7 ms apart, over the 5 ms asked for",
        ),
        (
            "a b",
            HostRequest(3, within_us=10699),
            "the closest 2 free hosts are 10700 us apart, over the 10699 us asked for",
        ),
        (
            "a",
            HostRequest(1, within_us=5000, near=("b",)),
            "the closest free host is 10.7 ms from b, over the 5 ms asked for",
        ),
        (
            "a x",
            HostRequest(3, within_us=5000),
            "no free hosts with enough room are known to be within 5 ms",
        ),
    ],
)
def test_a_shortfall_says_what_is_on_offer(free: str, demand: HostRequest, reason: str) -> None:
    topology = Topology.from_matrix([[0, 10700, None], [10700, 0, 1], [None, 1, 0]], "abc")

    assert select(table_of(topology), offers(free, slots=2), demand) == Shortfall(reason)


@st.composite
def problems(draw: st.DrawFn) -> tuple[np.ndarray, list[HostOffer], HostRequest]:
    size = draw(st.integers(1, 7))
    rtts = st.sampled_from([0.1, 1, 2, 3, 5, 8, 13, 21, math.inf])
    upper = np.triu(
        np.reshape(draw(st.lists(rtts, min_size=size**2, max_size=size**2)), (size, size)), 1
    )
    slots = draw(st.lists(st.integers(1, 4), min_size=size, max_size=size))
    free = [HostOffer(str(host), n, n + draw(st.integers(0, 1))) for host, n in enumerate(slots)]
    flags = draw(st.sets(st.sampled_from(["one_per_host", "single_host", "exclusive", "anywhere"])))
    within = draw(st.sampled_from([None, None, 0, 0.1, 3, 8]))
    demand = HostRequest(draw(st.integers(1, 8)), within_us=within, **dict.fromkeys(flags, True))
    return upper + upper.T, free, demand


@pytest.mark.parametrize("examples", [80, pytest.param(600, marks=pytest.mark.slow)])
def test_selection_agrees_with_brute_force(examples: int) -> None:
    settings(max_examples=examples)(given(problems())(compare_with_brute_force))()


def compare_with_brute_force(problem: tuple[np.ndarray, list[HostOffer], HostRequest]) -> None:
    matrix, free, demand = problem
    room = [1 if demand.one_per_host else offer.slots for offer in free]
    bound = 1e9 if demand.within_us is None else demand.within_us

    def cost(group: tuple[int, ...]) -> tuple[float, float]:
        cpus = sum(free[host].cpus for host in group) if demand.exclusive else 0
        return cpus, matrix[np.ix_(group, group)].max()

    sizes = [1] if demand.single_host else range(1, len(free) + 1)
    groups = [
        group
        for size in sizes
        for group in itertools.combinations(range(len(free)), size)
        if sum(room[host] for host in group) >= demand.ranks and cost(group)[1] <= bound
    ]

    found = select(table_of(Topology.from_matrix(matrix)), free, demand)

    assert isinstance(found, Selection) == bool(groups)
    if isinstance(found, Selection):
        chosen = tuple(sorted(map(int, found.ranks_on)))
        assert chosen in groups
        assert sum(found.ranks_on.values()) == demand.ranks
        assert all(1 <= ranks <= room[int(host)] for host, ranks in found.ranks_on.items())
        assert found.diameter_us == cost(chosen)[1]
        if not (demand.exclusive or demand.anywhere):
            assert cost(chosen) == min(map(cost, groups))
        elif demand.exclusive and matrix.max() <= bound:
            assert cost(chosen)[0] == min(map(cost, groups))[0]


def test_a_tight_rack_is_found_among_many_hosts() -> None:
    matrix = racks(*[30] * 40)
    matrix[900:930, 900:930] /= 2
    topology = Topology.from_matrix(matrix)

    assert topology.closest(30).hosts == [str(host) for host in range(900, 930)]


def test_a_very_large_gang_avoids_broken_pairs() -> None:
    matrix = racks(700)
    matrix[range(50), range(50, 100)] = math.inf

    assert Topology.from_matrix(matrix).closest(650).diameter_us <= 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "optimum_us"), [(4, 139), (8, 317), (16, 7776), (32, 17668), (64, 34464)]
)
def test_planetlab_is_within_5_percent_of_its_known_optima(k: int, optimum_us: float) -> None:
    topology = matrix_file.read(outside_data("rtt/planetlab_490_t1.tsv"), "ms")

    assert optimum_us <= topology.closest(k).diameter_us <= optimum_us * 1.05

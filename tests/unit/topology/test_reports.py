"""How the service treats unusual reports, and how a snapshot is sent in pages."""

import json
from collections.abc import Awaitable, Callable

import numpy as np
import pytest

from volery import limits
from volery.errors import VoleryError
from volery.messages.topology import DistancesRequest, Host, Page, PageRequest, RttReport, Sample
from volery.topology.fetch import fetch
from volery.topology.measurements import Links, Measurements
from volery.topology.snapshot import Topology
from volery.topology.table import DistanceTable
from volery.wire import decode, encode
from volery_services.topology import core, queries
from volery_services.topology.roster import FORGET_AFTER_S, Roster


def report(host: str, plan: str = "", address: str = "10.0.0.1", **rtts: float) -> RttReport:
    samples = tuple(Sample(host=peer, rtt_us=rtt) for peer, rtt in rtts.items())
    return RttReport(host=host, address=address, port=1, plan=plan, samples=samples)


def outcome_of(**reports: RttReport) -> core.Recomputed:
    roster = Roster(0)
    for node, its in reports.items():
        roster.hear(node, its, 0)
    members = list(roster.members.values())
    return core.recompute(members, core.CarriedState(), key=b"key", now=0, wall_time=100)


def topology_of(**reports: RttReport) -> Topology:
    return Topology(outcome_of(**reports).table)


@pytest.mark.parametrize(
    "bad",
    [
        *({"rtt_us": rtt} for rtt in (float("nan"), float("inf"), -5, 0, 1e-9, 1e12, 1e300)),
        *({"rtt_us": 900, "age_s": age} for age in (float("nan"), -1, 1e300)),
        *({"rtt_us": 900, "loss": loss} for loss in (float("nan"), -1, 7)),
        {"host": "a", "rtt_us": 900},
        {"host": "stranger", "rtt_us": 900},
    ],
    ids=str,
)
def test_a_bad_sample_is_ignored(bad: dict[str, object]) -> None:
    samples = [{"host": "b"} | bad, {"host": "c", "rtt_us": 70}]
    sent = {"host": "a", "address": "::1", "port": 1, "bus_rtt_us": -1, "samples": samples}

    outcome = outcome_of(
        a=decode(RttReport, json.dumps(sent).encode()), b=report("b", a=50, c=60), c=report("c")
    )

    assert outcome.table.matrix.tolist() == [[0, 50, 70], [50, 0, 60], [70, 60, 0]]
    assert outcome.table.measurements.hosts[0].bus_rtt_us is None


def test_the_larger_direction_counts() -> None:
    assert topology_of(a=report("a", b=40), b=report("b", a=55)).distance("b", "a").rtt_us == 55


def test_an_unprobed_pair_is_estimated_by_its_shortest_detour() -> None:
    topology = topology_of(
        a=report("a", x=10, y=100), b=report("b", x=15, y=1), x=report("x"), y=report("y")
    )

    found = topology.distance("a", "b")

    assert (found.rtt_us, found.source, found.basis) == (25, "estimated", "detour")


def test_a_bound_distrusts_the_estimates_of_a_host_with_a_roundabout_route() -> None:
    straight = {"x": report("x", a=10, b=10, c=10), "b": report("b"), "c": report("c")}

    assert topology_of(a=report("a", c=20), **straight).closest(4, within_us=20).estimated
    with pytest.raises(VoleryError, match="may be 500 us apart"):
        topology_of(a=report("a", c=500), **straight).closest(4, within_us=499)


def test_nodes_on_one_host_are_at_distance_zero_and_only_one_probes() -> None:
    outcome = outcome_of(
        n1=report("a", b=50), n2=report("a", address="10.0.0.2"), n3=report("b", a=50)
    )
    topology = Topology(outcome.table)

    assert topology.hosts == ("a", "b")
    assert topology.same_host("n1", "n2")
    assert not topology.same_host("n1", "n3")
    assert topology.distance("n1", "n2").rtt_us == 0
    assert topology.distance("10.0.0.2", "n3").rtt_us == 50
    assert [len(outcome.memory.plans[node].targets) for node in ("n1", "n2", "n3")] == [1, 0, 1]
    assert topology.knows("10.0.0.2")
    assert not topology.knows("n4")
    with pytest.raises(VoleryError, match="belongs to 2 hosts"):
        topology.distance("10.0.0.1", "a")
    with pytest.raises(VoleryError, match="no host, node or address 'n4'"):
        topology.distance("n4", "a")


def test_a_host_has_room_for_only_so_many_nodes() -> None:
    roster = Roster(0)

    heard = [roster.hear(f"n{n}", report("a"), 0) for n in range(limits.NODES_PER_HOST + 1)]

    assert all(heard[:-1])
    assert heard[-1] is None
    assert roster.hear("n" * 1000, report("b"), 0) is None


@pytest.mark.parametrize("address", ["example.org", "0.0.0.0", "224.0.0.1", "fe80::1%\0", ""])
def test_a_report_names_one_hosts_address(address: str) -> None:
    with pytest.raises(VoleryError, match="address:"):
        decode(RttReport, json.dumps({"host": "a", "address": address, "port": 1}).encode())


def test_a_restarted_service_waits_to_hear_everyone_but_a_new_cluster_does_not() -> None:
    restarted, new = Roster(0), Roster(0)
    assert not new.is_settled(0.1)

    restarted.hear("a", report("a", plan="old", b=50), 0.2)
    new.hear("a", report("a"), 0.2)

    assert new.is_settled(0.2)
    assert not restarted.is_settled(2)
    assert restarted.is_settled(3.1)


def test_the_services_own_outage_forgets_no_node() -> None:
    roster = Roster(0)
    roster.hear("a", report("a"), 0)

    roster.restart_silence(FORGET_AFTER_S)
    roster.forget_silent_nodes(FORGET_AFTER_S + 1)

    assert list(roster.members) == ["a"]


def many(hosts: int, version: int = 1) -> Measurements:
    a, b = np.triu_indices(200, 1)
    rtts = np.where(a == 7, np.inf, a + b + 0.5)
    named = tuple(Host(name=f"{host:0255}", nodes=("é" * 255,)) for host in range(hosts))
    return Measurements(named, Links.of(a, b, rtts, a / 10, b % 2 / 4), version, 100.0)


def asking(answer: Callable[[PageRequest], Page]) -> Callable[..., Awaitable[Page]]:
    async def ask(request: PageRequest) -> Page:
        payload = encode(answer(request))
        assert len(payload) <= limits.MESSAGE_BYTES
        return decode(Page, payload)

    return ask


async def test_a_snapshot_survives_its_pages() -> None:
    sent = many(1500)
    pages = sent.to_pages()

    got = (await fetch(asking(lambda request: pages[request.page])))._table.measurements

    assert len(pages) > 3
    assert (got.hosts, got.version, got.taken_at) == (sent.hosts, 1, 100)
    assert all(map(np.array_equal, got.links.columns, sent.links.columns))


async def test_a_fetch_starts_again_when_its_version_is_gone() -> None:
    old, new = many(200, 1).to_pages(), many(200, 2).to_pages()
    firsts = iter([old[0], new[0]])

    def answer(request: PageRequest) -> Page:
        if request.version == 1:
            raise VoleryError("conflict", "gone")
        return new[request.page] if request.version else next(firsts)

    assert (await fetch(asking(answer))).version == 2


def test_one_hosts_distances_come_in_pages() -> None:
    topology = Topology(DistanceTable.of(many(limits.PAGE_ITEMS + 100)))
    origin = topology.hosts[3]

    first = queries.distances(topology, DistancesRequest(host=origin))
    rest = queries.distances(topology, DistancesRequest(host=origin, cursor=first.cursor))

    assert first.distances | rest.distances == topology.distances(origin)
    assert (len(rest.distances), rest.cursor) == (100, None)

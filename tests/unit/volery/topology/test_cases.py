"""The cases restated from ProActive's selection tests, and its observed clusterings."""

import json
from typing import Any

import pytest

from tests.support.networks import outside_data
from volery.topology.selection import HostOffer, HostRequest, Selection, select
from volery.topology.snapshot import Topology, table_of

SPELLINGS = {
    "arbitrary": {"anywhere": True},
    "best proximity": {},
    "threshold proximity": {},
    "single host": {"single_host": True},
    "single host exclusive": {"single_host": True, "exclusive": True},
    "multiple hosts exclusive": {"exclusive": True},
    "different hosts exclusive": {"one_per_host": True, "exclusive": True},
}


def cases(kind: str) -> list[dict[str, Any]]:
    return json.loads(outside_data("topology-cases.json").read_text())[kind]


def test_clusterings_match() -> None:
    for case in cases("clusterize"):
        groups = Topology.from_matrix(case["matrix"]).clusterize(case["k"], case["linkage"])

        assert [[int(host) for host in group] for group in groups] == case["clusters"]


@pytest.mark.parametrize("descriptor", SPELLINGS)
def test_placements_match(descriptor: str) -> None:
    chosen = [case for case in cases("place") if case["descriptor"] == descriptor]
    assert chosen
    for case in chosen:
        cpus = case["cpus"]
        topology = Topology.from_matrix(case.get("matrix") or [[1] * len(cpus)] * len(cpus))
        offers = [HostOffer(str(host), count, count) for host, count in enumerate(cpus)]
        demand = HostRequest(case["k"], within_us=case.get("threshold"), **SPELLINGS[descriptor])

        found = select(table_of(topology), offers, demand)

        assert isinstance(found, Selection) == case["placed"], case
        if isinstance(found, Selection):
            hosts = [int(host) for host in found.ranks_on]
            unused = sum(cpus[host] for host in hosts) - case["k"] if demand.exclusive else 0
            assert sum(found.ranks_on.values()) == case["k"], case
            assert set(hosts) <= set(case.get("hosts_within", hosts)), case
            assert found.diameter_us == case.get("diameter", found.diameter_us), case
            assert unused <= case.get("unused_cpus_at_most", unused), case

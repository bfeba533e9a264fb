"""The service, agents and commands as real processes on a real bus."""

import asyncio
import json
import socket
from collections.abc import Iterator

import pytest

from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery import Topology, VoleryError
from volery.messages import subjects, topology
from volery.messages.events import ClusterEvent
from volery.messages.topology import ProbePlan, RttReport
from volery.topology.fetch import follow
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery.wire import decode
from volery_services.agent.node.probe_packets import SIZE, Packet, is_genuine, peek

HOSTS = ("a", "b", "c.example.org")


def measured(cluster: Cluster, hosts: tuple[str, ...] = HOSTS) -> Topology:
    def is_whole(topology: Topology) -> bool:
        return all(map(topology.knows, hosts)) and all(
            topology.distance(a, b).source == "measured" for a in hosts for b in hosts
        )

    return eventually(lambda: is_whole(seen := cluster.client.topology()) and seen)


@pytest.fixture(scope="module")
def live(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """No scheduler: topology needs none."""
    with Cluster(tmp_path_factory.mktemp("topology")) as cluster:
        cluster.start_control_plane("topology")
        cluster.start_node("a", "--address", "127.0.0.2", "--probe-port", cluster.port + 1)
        cluster.start_node("b")
        cluster.start_node("node.c", host="c.example.org")
        measured(cluster)
        yield cluster


async def ask(cluster: Cluster, verb: str, **fields: object) -> dict:
    async with await Bus.connect(cluster.credential) as bus:
        subject = subjects.api(cluster.credential.user, verb)
        return json.loads(
            (await bus.connection.request(subject, json.dumps(fields).encode(), 60)).data
        )


async def test_the_queries_are_on_the_bus(live: Cluster) -> None:
    distance = await ask(live, "distance", a="127.0.0.2", b="node.c")
    distances = await ask(live, "distances", host="a")
    clusters = await ask(live, "clusters", k=3, linkage="max")
    closest = await ask(live, "closest", k=2, within="10s")

    assert distance["source"] == "measured"
    assert distance["rtt_us"] > 0
    assert distances["distances"].keys() >= set(HOSTS[1:])
    assert len(clusters["clusters"]) == 3
    assert len(closest["hosts"]) == 2


@pytest.mark.parametrize(
    ("verb", "fields", "code", "cause"),
    [
        ("distance", {"a": "a", "b": "nobody"}, "not_found", "'nobody'"),
        ("clusters", {"k": 0}, "invalid", "k:"),
        ("clusters", {"linkge": "min"}, "invalid", "unknown field"),
        ("closest", {"k": 2, "within": "0us"}, "not_found", "over the 0 us asked for"),
        ("closest", {"k": 2, "within": 5}, "invalid", "unit"),
        ("topology", {"version": 1}, "conflict", "not kept"),
        ("topology", {"page": 9}, "invalid", "page:"),
    ],
)
async def test_a_bad_query_is_refused_with_its_cause(
    live: Cluster, verb: str, fields: dict, code: str, cause: str
) -> None:
    error = (await ask(live, verb, **fields))["error"]

    assert error["code"] == code
    assert cause in error["message"]


def test_the_live_matrix_can_be_exported_and_queried_offline(live: Cluster) -> None:
    (file := live.folder / "live.csv").write_bytes(live.cli("topology", "export").stdout)

    offline = live.cli("topology", "distance", "a", "b", "--matrix", file, "--json")

    assert json.loads(offline.stdout)["rtt_us"] > 0
    assert b"c.example.org" in live.cli("topology", "show").stdout


async def test_the_probe_port_answers_only_signed_probes_and_with_no_more_bytes(
    live: Cluster,
) -> None:
    plans = asyncio.Queue[ProbePlan]()

    async def on_plan(raw) -> None:
        plans.put_nowait(decode(ProbePlan, raw.data))

    async with (
        await Bus.connect(Credential.read(live.home / AGENT_CREDENTIAL)) as bus,
        bus.subscribed(subjects.to_agent("z", topology.PROBE_PLAN), on_plan),
    ):
        await bus.publish(subjects.from_node("z", topology.REPORT), b'{"host": NaN')
        # A second node of host b, so that it is given the key but nobody probes it.
        report = RttReport(host="b", address="127.0.0.1", port=live.port + 2)
        await bus.publish(subjects.from_node("z", topology.REPORT), report)
        key = (await plans.get()).key

    unsigned = [b"", bytes(SIZE), Packet(False, 1).signed(b"guess", "a")]
    misdirected = [Packet(False, 2).signed(key, "b"), Packet(True, 3).signed(key, "a")]
    padded, genuine = Packet(False, 4).signed(key, "a") + b"!", Packet(False, 5).signed(key, "a")
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(60)
        for data in [*unsigned, *misdirected, padded, genuine]:
            udp.sendto(data, ("127.0.0.2", live.port + 1))
        first_answer = udp.recv(2000)

    assert peek(first_answer)[:2] == (True, 5)
    assert len(first_answer) == len(genuine)
    assert is_genuine(first_answer, key, "a")


def test_a_taken_probe_port_is_one_clear_line(live: Cluster) -> None:
    flags = ("--name", "late", "--address", "127.0.0.2", "--probe-port", live.port + 1)

    refused = live.cli("serve", "agent", *flags)

    assert refused.returncode == 1
    assert b"Address already in use" in refused.stderr.splitlines()[-1]
    assert b"Traceback" not in refused.stderr


@pytest.mark.slow
async def test_a_standby_takes_over_with_the_same_distances_and_names(cluster: Cluster) -> None:
    snapshots, events = asyncio.Queue[Topology](), asyncio.Queue[ClusterEvent]()

    async def on_event(raw) -> None:
        events.put_nowait(decode(ClusterEvent, raw.data))

    cluster.start_bus()
    async with (
        await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as service,
        await Bus.connect(cluster.credential) as user,
        user.subscribed(subjects.event("topology", "cluster"), on_event),
    ):
        following = asyncio.create_task(follow(service, snapshots.put_nowait))
        await asyncio.to_thread(cluster.start("first", "serve", "topology").wait_for_log, "leading")
        cluster.start_node("a")
        cluster.start_node("b")
        before = await asyncio.to_thread(measured, cluster, ("a", "b"))
        standby = cluster.start("second", "serve", "topology")
        await asyncio.to_thread(standby.wait_for_log, "following the leader")
        while (await snapshots.get()).version < before.version:
            pass
        assert (await events.get()).joined

        cluster["first"].kill()
        await asyncio.to_thread(standby.wait_for_log, "leading")
        after = await asyncio.to_thread(cluster.client.topology)
        since = [await snapshots.get()]
        while since[-1].version < after.version:
            since.append(await snapshots.get())
        following.cancel()

    assert after.version > before.version
    assert {topology.distance("a", "b").source for topology in since} == {"measured"}
    assert after.clusters() == before.clusters()
    assert "cluster changed" not in standby.events()


@pytest.mark.slow
def test_a_dead_agent_turns_unreachable_and_is_measured_again_when_it_returns(
    cluster: Cluster,
) -> None:
    cluster.start_control_plane("topology")
    cluster.start_node("a")
    cluster.start_node("b")
    measured(cluster, ("a", "b"))

    cluster.kill_node("b")
    eventually(lambda: cluster.client.topology().distance("a", "b").source == "unreachable")
    with pytest.raises(VoleryError, match="reach each other"):
        cluster.client.topology().closest(2)
    cluster["b"].start()

    assert measured(cluster, ("a", "b")).closest(2).hosts == ["a", "b"]
    assert "reach changed" in cluster["topology"].events()

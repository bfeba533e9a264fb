"""The topology service and the probes as real processes, on a real bus on loopback."""

import asyncio
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import uvloop
from nats.aio.msg import Msg

from benchmarks.topology_networks import racks
from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery import Topology
from volery.messages import subjects
from volery.messages.topology import PROBE_PLAN, REPORT, ProbePlan, RttReport, Sample
from volery.topology.fetch import follow
from volery.topology.outline import outline
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential
from volery.wire import decode
from volery_services.agent.node import probe
from volery_services.agent.node.probe_socket import ProbeSocket

SPAWN = multiprocessing.get_context("spawn")
HOSTS = 5_000


@contextlib.contextmanager
def topology_service() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane("topology")
        cluster["topology"].wait_for_log("leading")
        yield cluster
        cluster.services.clear()  # Or their logs would be printed.


@contextlib.contextmanager
def running(work, *arguments) -> Iterator[psutil.Process]:
    (process := SPAWN.Process(target=work, args=arguments)).start()
    try:
        yield psutil.Process(process.pid)
    finally:
        process.kill()


async def probing(home: Path, hosts: range) -> None:
    async with await Bus.connect(Credential.read(home / AGENT_CREDENTIAL)) as bus:
        sockets = {f"h{n}": ProbeSocket("127.0.0.1", 0) for n in hosts}
        probing = (probe.run(bus, udp, node=n, host=n, labels={}) for n, udp in sockets.items())
        await asyncio.gather(*probing)


def probers(home: Path, hosts: range) -> None:
    uvloop.run(probing(home, hosts))


def spin() -> None:
    while True:
        pass


def cpu_share(process: psutil.Process, seconds: float) -> float:
    def cpu_s() -> float:
        tasks = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    before = cpu_s()
    time.sleep(seconds)
    return (cpu_s() - before) / seconds


def is_measured(cluster: Cluster, hosts: int) -> bool:
    return outline(cluster.client.topology()).pairs["measured"] == hosts * (hosts - 1) // 2


async def a_new_cluster() -> None:
    with topology_service() as cluster:
        started, agents = time.monotonic(), asyncio.create_task(probing(cluster.home, range(8)))
        await asyncio.to_thread(eventually, lambda: is_measured(cluster, 8))
        print(f"8 new hosts: every pair measured after {time.monotonic() - started:.1f} s")
        standby = cluster.start("standby", "serve", "topology")
        await asyncio.to_thread(standby.wait_for_log, "following the leader")
        cluster["topology"].kill()
        started = time.monotonic()
        await asyncio.to_thread(standby.wait_for_log, "leading")
        assert await asyncio.to_thread(is_measured, cluster, 8)
        print(f"Leader killed: the standby answers after {time.monotonic() - started:.1f} s")
        agents.cancel()


def an_agents_cost(hosts: int) -> None:
    with (
        topology_service() as cluster,
        running(probers, cluster.home, range(1)) as agent,
        running(probers, cluster.home, range(1, hosts)),
    ):
        time.sleep(12)
        print(f"Probing among {hosts} hosts: {cpu_share(agent, 20):.2%} of a core for one agent")
        if hosts == 3:
            idle = round_trip_us(cluster)
            with contextlib.ExitStack() as load:
                for _ in range(4 * psutil.cpu_count()):
                    load.enter_context(running(spin))
                time.sleep(15)
                busy = round_trip_us(cluster)
            print(f"Loopback: {idle:.0f} us idle, {busy:.0f} us with 4 busy processes a core")


def round_trip_us(cluster: Cluster) -> float:
    return statistics.mean(d.rtt_us for d in cluster.client.topology().distances("h0").values())


async def fake_agents(home: Path) -> None:
    """Report on the real bus like 5,000 agents, with round trips from generated racks."""
    matrix, rack = racks(HOSTS)
    addresses, plans = rack.argsort().argsort(), dict[str, bytes]()

    async def on_plan(raw: Msg) -> None:
        plans[subjects.node_of(raw.subject)] = raw.data

    def report(host: int) -> RttReport:
        plan = decode(ProbePlan, plans[str(host)]) if str(host) in plans else None
        targets = plan.targets if plan else ()
        return RttReport(
            host=str(host),
            address=f"10.0.{addresses[host] // 256}.{addresses[host] % 256}",
            port=1,
            plan=plan.digest if plan else "",
            every_s=20,
            samples=[Sample(host=t.host, rtt_us=matrix[host, int(t.host)]) for t in targets],
        )

    async with (
        await Bus.connect(Credential.read(home / AGENT_CREDENTIAL)) as bus,
        bus.subscribed(f"volery.agent.*.{PROBE_PLAN}", on_plan),
    ):
        while True:  # Twice the usual rate, as when every agent reports early on a new plan.
            for host in range(HOSTS):
                await bus.publish(subjects.from_node(str(host), REPORT), report(host))
                if host % 50 == 0:
                    await asyncio.sleep(0.1)


def run_fake_agents(home: Path) -> None:
    uvloop.run(fake_agents(home))


async def five_thousand_hosts() -> None:
    latest, stall = [Topology.empty()], 0.0
    with topology_service() as cluster, running(run_fake_agents, cluster.home):
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            following = asyncio.create_task(follow(bus, lambda new: latest.__setitem__(0, new)))
            service = cluster["topology"].process
            share = asyncio.create_task(asyncio.to_thread(cpu_share, service, 200))
            while not share.done():
                before = time.monotonic()
                await asyncio.sleep(0.002)
                stall = max(stall, time.monotonic() - before)
            following.cancel()
        peak = Path(f"/proc/{service.pid}/status").read_text().split("VmHWM:")[1].split()[0]  # noqa: ASYNC240
        print(f"{len(latest[0].hosts)} hosts in {len(latest[0].clusters())} clusters, for 200 s:")
        print(f"  the service: {share.result():.0%} of a core, {int(peak) / 1024:.0f} MB at most")
        print(f"  a follower's event loop: stalled for {stall * 1e3:.0f} ms at most")


if __name__ == "__main__":
    uvloop.run(a_new_cluster())
    for count in 3, 33, 100:
        an_agents_cost(count)
    uvloop.run(five_thousand_hosts())

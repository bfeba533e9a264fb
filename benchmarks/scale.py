"""Thousands of simulated agents on the real services: are the dead noticed, and only they?

python -m benchmarks.scale [--nodes 500 5000] [--minutes 5]

Nine nodes in ten hold a long task, and tasks of ten seconds turn over beside them. The long
ones have a grace of 5 s, since the default one grows with a task's age and would hide all else.
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from nats.aio.msg import Msg

from benchmarks.fleet import Handle, fleet
from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery import limits
from volery.messages.events import NodeEvent
from volery.transport.bus import Bus
from volery.wire import decode

SERVICES = ("scheduler", "detector", "store", "topology")
PATIENCE_S = 600
FAILOVER_S = 20


async def node_events(cluster: Cluster, seconds: float) -> Counter[str]:
    async def count(message: Msg) -> None:
        states[str(decode(NodeEvent, message.data).state)] += 1

    states = Counter[str]()
    bus = await Bus.connect(cluster.credential)
    async with bus, bus.subscribed("volery.event.node.>", count):
        await asyncio.sleep(seconds)
    return states


def hold(cluster: Cluster, agents: Handle, minutes: float) -> None:
    processes: dict[str, psutil.Process] = {name: cluster[name].process for name in SERVICES}
    processes |= {"nats-server": cluster["bus"].process.children()[0], "agents": agents.process}
    for process in processes.values():
        process.cpu_percent()
    events = asyncio.run(node_events(cluster, 60 * minutes))
    print(f"  in {minutes:g} minutes, nodes changed state {events.total()} times {dict(events)}")
    for name, process in processes.items():
        memory = process.memory_info().rss / limits.MIB
        print(f"  {name}: {process.cpu_percent():.0f}% of a core, {memory:.0f} MiB")


def fail_over(cluster: Cluster, service: str) -> None:
    cluster[service].kill()
    cluster[service].start()
    events = asyncio.run(node_events(cluster, FAILOVER_S))
    print(f"  in {FAILOVER_S} s after a kill -9 of the {service}: {dict(events) or 'no change'}")


def silence(cluster: Cluster, agents: Handle, count: int) -> None:
    """Timed until the spare nodes hold the silenced ones' long tasks, which alone take memory."""

    def hosts_of_long_tasks() -> set[str]:
        time.sleep(0.25)
        return {node.name for node in cluster.client.nodes() if node.memory_bytes_used}

    before = hosts_of_long_tasks()
    silenced = set(sorted(before)[:count])
    agents.silence(silenced)
    began_at = time.monotonic()
    eventually(lambda: len(hosts_of_long_tasks() - before) >= count, PATIENCE_S)
    print(
        f"  {count} silenced at once: their tasks were moved in {time.monotonic() - began_at:.1f} s"
    )
    unwell = {
        node.name for node in cluster.client.nodes() if node.state not in ("available", "busy")
    }
    print(f"  other nodes that were taken for dead meanwhile: {len(unwell - silenced)}")


def measure(nodes: int, minutes: float) -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane(*SERVICES)
        client, began_at, held = cluster.client, time.monotonic(), nodes - nodes // 10
        with fleet(cluster, nodes) as agents:
            print(f"{nodes:,} nodes joined in {time.monotonic() - began_at:.0f} s", flush=True)
            long = client.submit(["sleep", "86400"], array=f"1-{held}", memory="32G", grace=5)
            eventually(lambda: client.status(long).tasks.get("running") == held, PATIENCE_S, 1)
            client.submit(["sleep", "10"], array="1-1000000", max_running=nodes // 10)
            hold(cluster, agents, minutes)
            for service in ("detector", "scheduler"):
                fail_over(cluster, service)
            silence(cluster, agents, nodes // 10)
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5_000])
    parser.add_argument("--minutes", type=float, default=5)
    options = parser.parse_args()
    for size in options.nodes:
        measure(size, options.minutes)

"""python -m benchmarks.recovery [--trials N] [nodes|leaders|servers ...]

How long the cluster takes to get over a `kill -9` or a SIGSTOP, with default times.

nodes    From the fault to the first line that the task's next attempt writes.
leaders  All roles lose their leader at once, as when a host dies. Until each answers again.
servers  The server of three that leads the scheduler's log is struck. Until all answers again.

Exits 1 if attempts overlap, or if a fault in the control plane restarts a job.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

from nats.aio.msg import Msg
from nats.js.api import StreamConfig

from benchmarks.chaos import ledger
from benchmarks.chaos.rig import ROLES, freeze_node
from tests.support.cluster import Cluster, Service
from tests.support.replicas import wait_until_replicated
from tests.support.waiting import eventually
from volery import JobSpec, VoleryError
from volery.messages import api, subjects
from volery.messages.protocol import Heartbeat, HeartbeatAck, OutputChunk
from volery.messages.topology import Page, PageRequest
from volery.runtime.permits import Permits
from volery.runtime.processes import become_subreaper
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery.wire import decode

Figures = Iterator[tuple[str, float]]
Probe = Callable[[], Awaitable[object]]

NODES = ("a", "b")
FAULTS = {"kill -9": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP}

_FOREVER_S = 3600
_PROBE_EVERY_S = 0.05
_ANSWER_S = 0.5
_STEADY_PROBES = 20
_MOST_PROBES = 1000
_NEW_EPOCH = 1 << 30  # The detector answers a node that it has not yet been told of.
_STREAMS = {
    "VOLERY_LOG": "volery.log",
    "VOLERY_LEADER_SCHEDULER": "volery.leader.scheduler",
    "VOLERY_LEADER_DETECTOR": "volery.leader.detector",
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("parts", nargs="*", default=list(_PARTS))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(_PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    become_subreaper()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{'seconds':62} median  worst   load")
    for servers, part in itertools.product((1, 3), options.parts):
        if (servers, part) == (1, "servers"):
            continue
        figures = defaultdict(list)
        with _running(servers) as cluster:
            for name, seconds in _PARTS[part](cluster, options.trials):
                figures[name].append(seconds)
        for name, all_s in figures.items():
            title = f"{servers} server{'s' * (servers > 1)}, {name}"
            median_s, load = statistics.median(all_s), os.getloadavg()[0]
            print(f"{title:62} {median_s:6.2f} {max(all_s):6.2f} {load:6.1f}", flush=True)


@contextlib.contextmanager
def _running(servers: int) -> Iterator[Cluster]:
    with (
        tempfile.TemporaryDirectory(prefix="volery-recovery-") as folder,
        contextlib.closing(Cluster(Path(folder), servers)) as cluster,
    ):
        cluster.start_bus()
        for role, number in itertools.product(ROLES, (1, 2)):
            cluster.start(f"{role}-{number}", "serve", role)
        cluster.start_nodes(*NODES)
        yield cluster


def _lose_nodes(cluster: Cluster, trials: int) -> Figures:
    strikes = {
        "kill -9 of a node": cluster.kill_node,
        "SIGSTOP of a node": partial(freeze_node, cluster),
        # The task runs on here, so only its lease keeps it from an overlap.
        "SIGSTOP of an agent alone": lambda node: cluster[node].signal(signal.SIGSTOP),
    }
    for number, (fault, _) in enumerate(itertools.product(strikes, range(trials))):
        job = cluster.client.submit(ledger.command(cluster.folder, f"job-{number}", _FOREVER_S))
        attempt = partial(_attempt, cluster, f"job-{number}")
        node = attempt(1).node
        time.sleep(random.uniform(0.5, 1.5))  # Any phase of the heartbeat.
        struck_at = time.time()
        strikes[fault](node)
        restarted_at = attempt(2).started_at
        cluster.kill_node(node)
        if attempt(1).times[-1] >= restarted_at:
            sys.exit(f"{fault}: two attempts ran at once")
        yield f"{fault}: restart elsewhere", restarted_at - struck_at
        cluster.client.cancel(job)
        cluster[node].start()
        cluster[node].wait_for_log("joined")
        cluster.client.wait(job)


def _lose_leaders(cluster: Cluster, trials: int) -> Figures:
    with _bystander(cluster) as longest_pause_s:
        for fault, _ in itertools.product(FAULTS, range(trials)):
            time.sleep(random.uniform(2, 3))  # For standbys to catch up, and any phase of a lease.
            leaders = [_leader(cluster, role) for role in ROLES]
            began_at = time.time()
            outages = asyncio.run(_outages(cluster, leaders, FAULTS[fault]))
            for role in ROLES:
                yield f"{fault} of the {role}: takeover", outages[role]
            yield f"{fault} of all four: a running job's pause", longest_pause_s(began_at)
            _replace(leaders, "started")


def _lose_servers(cluster: Cluster, trials: int) -> Figures:
    with _bystander(cluster) as longest_pause_s:
        for fault, _ in itertools.product(FAULTS, range(trials)):
            server = cluster[wait_until_replicated(cluster)["VOLERY_LOG"]]
            began_at = time.time()
            outages = asyncio.run(_outages(cluster, [server], FAULTS[fault]))
            for name in ("JetStream", *ROLES):
                yield f"{fault} of a server: {name} answers", outages[name]
            own_s = max(outages["scheduler"], outages["detector"]) - outages["JetStream"]
            yield f"{fault} of a server: scheduler, detector after JetStream", own_s
            yield f"{fault} of a server: a running job's pause", longest_pause_s(began_at)
            _replace([server], "bus is listening")


_PARTS = {"nodes": _lose_nodes, "leaders": _lose_leaders, "servers": _lose_servers}


def _attempt(cluster: Cluster, job: str, number: int) -> ledger.Ledger:
    def find() -> list[ledger.Ledger]:
        return [found for found in ledger.read_all(cluster.folder, job) if found.attempt == number]

    return eventually(find)[0]


@contextlib.contextmanager
def _bystander(cluster: Cluster) -> Iterator[Callable[[float], float]]:
    """A job that must run through it all. Gives the longest gap in its ledger since a time."""

    def longest_pause_s(since: float) -> float:
        now = time.time()
        eventually(lambda: _attempt(cluster, "bystander", 1).times[-1] > now)
        gaps = itertools.pairwise(_attempt(cluster, "bystander", 1).times)
        return max(later - earlier for earlier, later in gaps if later > since)

    # The grace of a young job, which is the easiest to restart by mistake.
    cluster.client.submit(ledger.command(cluster.folder, "bystander", _FOREVER_S), grace=5)
    _attempt(cluster, "bystander", 1)
    try:
        yield longest_pause_s
    finally:
        if len(ledger.read_all(cluster.folder, "bystander")) > 1:
            sys.exit("a running job was restarted")


def _leader(cluster: Cluster, role: str) -> Service:
    pair = cluster[f"{role}-1"], cluster[f"{role}-2"]
    return eventually(lambda: next((s for s in pair if s.leads), None))


def _replace(services: list[Service], until: str) -> None:
    for service in services:
        service.kill()
        service.start()
    for service in services:
        service.wait_for_log(until)


async def _outages(cluster: Cluster, victims: list[Service], number: int) -> dict[str, float]:
    """Strike, and give for each probe the time from which all its requests were answered."""
    credential = Credential.read(cluster.home / SERVICE_CREDENTIAL)
    servers = [service for name, service in cluster.services.items() if name.startswith("bus")]
    spared = [url for url, s in zip(credential.servers, servers, strict=True) if s not in victims]
    credential = credential.model_copy(update={"url": ",".join(spared)})
    async with await Bus.connect(credential) as bus, _probes(bus) as probes:
        await _until_steady(probes)
        struck_at = time.monotonic()
        for victim in victims:
            victim.signal_tree(number)
        return {name: at - struck_at for name, at in (await _until_steady(probes)).items()}


async def _until_steady(probes: dict[str, Probe]) -> dict[str, float]:
    """Send all probes at a fixed rate, and give the first answer after each one's last failure."""

    async def answered_at(probe: Probe) -> float | None:
        with contextlib.suppress(VoleryError, TimeoutError):
            await asyncio.wait_for(probe(), _ANSWER_S)
            return time.monotonic()
        return None

    def streak(tries: list[asyncio.Task[float | None]]) -> list[float]:
        settled = [task.result() for task in itertools.takewhile(asyncio.Task.done, tries)]
        return list(itertools.takewhile(bool, reversed(settled)))

    sent = defaultdict(list)
    for _ in range(_MOST_PROBES):
        for name, probe in probes.items():
            sent[name].append(asyncio.create_task(answered_at(probe)))
        await asyncio.sleep(_PROBE_EVERY_S)
        streaks = {name: streak(tries) for name, tries in sent.items()}
        if all(len(answers) >= _STEADY_PROBES for answers in streaks.values()):
            return {name: answers[-1] for name, answers in streaks.items()}
    sys.exit(f"no recovery: {[name for name in streaks if len(streaks[name]) < _STEADY_PROBES]}")


@contextlib.asynccontextmanager
async def _probes(bus: Bus) -> AsyncIterator[dict[str, Probe]]:
    """For each role, the least request that only a working instance answers."""
    acks: dict[float, asyncio.Event] = {}

    async def on_ack(message: Msg) -> None:
        acks.get(decode(HeartbeatAck, message.data).sent_at, asyncio.Event()).set()

    async def beat() -> None:
        acks[sent_at := time.monotonic()] = asyncio.Event()
        heartbeat = Heartbeat(epoch=_NEW_EPOCH, sent_at=sent_at)
        await bus.publish(subjects.from_node("probe", heartbeat.kind), heartbeat)
        await acks[sent_at].wait()

    async def read_streams() -> None:  # Only a stream's leader answers this.
        for name, subject in _STREAMS.items():
            await Stream(bus, StreamConfig(name)).last(subject)

    ask = partial(bus.request, timeout_s=_ANSWER_S)
    unplaceable = JobSpec(command=["true"], require={"no": "node"})
    permit = Permits(bus.credential.password).issue("probe", token := "0" * 16, 0, "probe")
    chunk = OutputChunk(
        token=token, rank=0, user="probe", permit=permit, stream="stdout", offset=0, data=b"x"
    )
    async with bus.subscribed(subjects.to_agent("probe", HeartbeatAck.kind), on_ack):
        yield {
            "JetStream": read_streams,
            "scheduler": partial(ask, subjects.api("probe", "submit"), unplaceable, api.Submitted),
            "detector": beat,
            "store": partial(ask, subjects.from_node("probe", "output"), chunk, api.Done),
            "topology": partial(ask, subjects.api("probe", "topology"), PageRequest(), Page),
        }


if __name__ == "__main__":
    main()

"""Thousands of nodes in one process, for benchmarks of the real services on a real bus.

Each node is the real agent's core, so it joins, beats and reports as an agent does. Only its ranks
and probes are simulated: `sleep S` takes S seconds, `false` fails, any other command succeeds at
once, and round trips are read off generated racks. All nodes share one connection and one core.
So heartbeats and their answers pass the other work, which on real nodes they would not wait for.

    with fleet(cluster, nodes=5_000):
        cluster.client.submit(["sleep", "60"], array="1-1000000")
"""

import asyncio
import contextlib
import functools
import gc
import itertools
import multiprocessing
import secrets
import typing
from collections.abc import Iterable, Iterator, MutableSequence
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from pathlib import Path

import psutil
import uvloop
from nats.aio.msg import Msg
from pydantic_core import from_json, to_json

from benchmarks.topology_networks import racks
from tests.support.cluster import Cluster
from tests.support.waiting import eventually
from volery import limits
from volery.messages import protocol, subjects, topology
from volery.messages.features import Feature
from volery.messages.profile import Profile, Sharing
from volery.messages.protocol import Cause, RankEnd, RankReady, RankStart
from volery.runtime import clock
from volery.transport.bus import Bus
from volery.transport.home import AGENT_CREDENTIAL, Credential
from volery.wire import Message, decode
from volery_services.agent.core.agent import Agent
from volery_services.agent.core.effects import Discard, Effect, Launch, Prepare, Renew, Stop
from volery_services.topology.core import period_s

_MESSAGES_PER_YIELD = 20
_KINDS = {model.kind: model for model in typing.get_args(protocol.ToAgent)}
_NO_PLAN = to_json({"digest": "", "targets": []})
_JOINING_AT_ONCE = 100
_JOIN_TIMEOUT_S = 600


@dataclass(frozen=True)
class Handle:
    process: psutil.Process
    is_silenced: MutableSequence[int]
    """Whether each node's messages are dropped, by node number, in shared memory."""

    def silence(self, names: Iterable[str]) -> None:
        for name in names:
            self.is_silenced[int(name[1:])] = True


@contextlib.contextmanager
def fleet(cluster: Cluster, nodes: int, cpus: int = 8, probes: bool = True) -> Iterator[Handle]:
    """Start the nodes and yield once all have joined. Each is a host, named `n0000` and so on."""
    spawn = multiprocessing.get_context("spawn")
    joined, is_silenced = spawn.Event(), spawn.RawArray("b", nodes)
    process = spawn.Process(target=_main, args=(cluster.home, is_silenced, cpus, probes, joined))
    process.start()
    try:
        eventually(lambda: joined.is_set() or not process.is_alive(), _JOIN_TIMEOUT_S)
        assert joined.is_set(), "the fleet's process has died"
        yield Handle(psutil.Process(process.pid), is_silenced)
    finally:
        process.kill()
        process.join()


class _Node:
    def __init__(self, number: int, profile: Profile, outbox: asyncio.Queue) -> None:
        self.number, self.name, self.profile = number, profile.host, profile
        self.core = Agent(secrets.token_hex(8), secrets.token_hex(8), profile)
        self.plan = _NO_PLAN
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.TimerHandle | None = None
        self._due_at = 0.0
        self._exits: dict[str, asyncio.TimerHandle] = {}

    def send(self, kind: str, message: Message | bytes) -> None:
        self._outbox.put_nowait((self.number, subjects.from_node(self.name, kind), message))

    def step(self) -> None:
        while effects := self.core.flush(now := clock.now()):
            for effect in effects:
                self._perform(effect, now)
            if all(isinstance(effect, protocol.OneWay | Renew) for effect in effects):
                break  # These tell the core nothing new.
        if (due_at := self.core.next_deadline) != self._due_at:
            if self._alarm:
                self._alarm.cancel()
            self._due_at = due_at
            self._alarm = self._loop.call_later(due_at - now + 0.002, self._wake)

    def _wake(self) -> None:
        self._due_at = 0.0
        self.step()

    def _perform(self, effect: Effect, now: float) -> None:
        match effect:
            case protocol.OneWay():
                self.send(effect.kind, effect)
            case Prepare(assignment, job):
                ready = RankReady(port=1, master_port=2) if job.spec.is_gang else None
                self.core.on_prepared(assignment.key, ready, now)
            case Launch(assignment, job):
                program, *arguments = job.spec.command or ("true",)
                seconds = float(arguments[0]) if program == "sleep" else 0
                end = RankEnd(cause=Cause.EXIT, exit_code=int(program == "false"))
                if batched := effect.batched:
                    finished = 0 if seconds or end.exit_code else len(batched)
                    self.core.on_batch_settled(assignment.key, finished, now)
                    for gone in (assignment, *batched)[:finished]:
                        self.core.on_ended(gone.key, end, now)
                    assignment = (assignment, *batched)[finished]
                self.core.on_started(key := assignment.key, RankStart(), now)
                self._exits[key] = self._loop.call_later(seconds, self._exit, key, end)
            case Stop(key, cause):
                self._kill(key)
                self.core.on_ended(key, RankEnd(cause=cause), now)
            case Discard(key):
                self._kill(key)
                self.core.on_gone(key, now)

    def _exit(self, key: str, end: RankEnd) -> None:
        del self._exits[key]
        self.core.on_ended(key, end, clock.now())
        self.step()

    def _kill(self, key: str) -> None:
        if timer := self._exits.pop(key, None):
            timer.cancel()


class _Fleet:
    def __init__(self, bus: Bus, is_silenced: MutableSequence[int], cpus: int) -> None:
        self._bus = bus
        self._is_silenced = is_silenced
        self._outbox = asyncio.Queue[tuple[int, str, Message | bytes]]()
        self._inbox = asyncio.Queue[tuple[_Node, str, bytes]]()
        self._matrix, rack_of = racks(len(is_silenced))
        self._nodes: dict[str, _Node] = {}
        # Names and addresses run on from rack to rack, as they mostly do.
        self._rows = {f"n{number:04}": row for number, row in enumerate(rack_of.argsort())}
        for number, name in enumerate(self._rows):
            profile = Profile(
                features=tuple(Feature),
                sharing=Sharing.ISOLATED,
                host=name,
                address=f"10.0.{number // 256}.{number % 256}",
                millicpus=1000 * cpus,
                memory_bytes=4 * limits.GIB * cpus,
            )
            self._nodes[name] = _Node(number, profile, self._outbox)

    async def receive(self, raw: Msg) -> None:
        if node := self._nodes.get(subjects.node_of(raw.subject)):
            if (kind := subjects.kind_of(raw.subject)) == topology.PROBE_PLAN:
                node.plan = raw.data
            elif (
                kind == protocol.HeartbeatAck.kind
            ):  # It needs no step, as nothing here keeps a lease.
                node.core.receive(decode(protocol.HeartbeatAck, raw.data), clock.now())
            else:
                self._inbox.put_nowait((node, kind, raw.data))

    async def work(self) -> None:
        for count in itertools.count():
            node, kind, data = await self._inbox.get()
            node.core.receive(_decoded(kind, data), clock.now())
            node.step()
            if count % _MESSAGES_PER_YIELD == 0:
                await asyncio.sleep(0)

    async def send(self) -> None:
        while True:
            number, subject, message = await self._outbox.get()
            if not self._is_silenced[number]:
                await self._bus.publish(subject, message)

    async def join(self) -> None:
        joining: list[_Node] = []
        for node in self._nodes.values():
            node.step()
            joining.append(node)
            joining = await _until_fewer(joining, _JOINING_AT_ONCE)
        await _until_fewer(joining, 1)

    async def probe(self) -> None:
        """Send topology reports, spread evenly over the period that the service asks for."""
        nodes = list(self._nodes.values())
        every_s = period_s(len(nodes))
        while True:
            began_at = clock.now()
            for number, node in enumerate(nodes, start=1):
                node.send(topology.REPORT, self._report(node))
                await asyncio.sleep(began_at + every_s * number / len(nodes) - clock.now())

    def _report(self, node: _Node) -> bytes:
        """Build a report as plain JSON, since models would cost more than all else here."""
        plan, rtts = from_json(node.plan), self._matrix[self._rows[node.name]]
        hosts = [target["host"] for target in plan["targets"] if target["host"] in self._rows]
        return to_json(
            {
                "host": node.name,
                "address": node.profile.address,
                "port": 1,
                "plan": plan["digest"],
                "every_s": period_s(len(self._nodes)),
                "samples": [
                    {"host": host, "rtt_us": rtts.item(self._rows[host])} for host in hosts
                ],
            }
        )


@functools.lru_cache(maxsize=16)
def _decoded(kind: str, data: bytes) -> protocol.ToAgent:
    """Decode a message through a cache, since all of a job's nodes get the same descriptor."""
    return decode(_KINDS[kind], data)


async def _until_fewer(joining: list[_Node], than: int) -> list[_Node]:
    while len(joining := [node for node in joining if not node.core.session.epoch]) >= than:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return joining


def _main(
    home: Path, is_silenced: MutableSequence[int], cpus: int, probes: bool, joined: Event
) -> None:
    async def run() -> None:
        async with await Bus.connect(Credential.read(home / AGENT_CREDENTIAL), "fleet") as bus:
            nodes = _Fleet(bus, is_silenced, cpus)
            async with (
                bus.subscribed("volery.agent.>", nodes.receive),
                asyncio.TaskGroup() as tasks,
            ):
                tasks.create_task(nodes.send())
                tasks.create_task(nodes.work())
                await nodes.join()
                joined.set()
                if probes:
                    await nodes.probe()

    gc.disable()  # One collection over all the nodes would silence them together.
    uvloop.run(run())

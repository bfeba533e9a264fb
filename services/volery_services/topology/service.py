"""Runs the topology on the bus. Every instance takes reports, but only the leader publishes."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.messages import subjects, topology, verbs
from volery.messages.topology import NewVersion, Page, PageRequest, RttReport
from volery.messages.verbs import Verb
from volery.runtime import clock, service_health
from volery.runtime.fairness import FairCapacity, sender_of
from volery.runtime.leadership import Leadership
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import answering, listening, serving
from volery.topology.fetch import follow_measurements
from volery.topology.measurements import Measurements
from volery.topology.snapshot import Topology
from volery.transport.bus import Bus
from volery.wire import Message, Request
from volery_services.topology import core, queries
from volery_services.topology.host_verifier import HostVerifier
from volery_services.topology.roster import Roster

log = structlog.get_logger()

_TICK_S = 0.1
_ANNOUNCE_S = 1.0
_STALL_S = 2.0
_VERSIONS_KEPT = 3
_SENDS_PER_TURN = 50


async def run(bus: Bus) -> None:
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        service = _Service(bus, await enter(Leadership.campaign(bus, "topology")))
        verifier = HostVerifier(bus, await enter(asyncio.TaskGroup()), service.on_report)
        reports = subjects.from_any_node(topology.REPORT)
        await enter(listening(bus, reports, RttReport, verifier.on_report))
        await enter(answering(bus, topology.PAGES, PageRequest, service.page))
        gate = await enter(RequestGate.following(bus))
        await enter(serving(bus, gate, verbs.TOPOLOGY, service.page))
        for verb in queries.HANDLERS:
            await enter(serving(bus, gate, verb, partial(service.query, verb)))
        await enter(answering(bus, subjects.from_any_node(topology.REACH), Request, service.reach))
        while True:
            await service.stand_by()
            await service.lead()


class _Service:
    def __init__(self, bus: Bus, leadership: Leadership) -> None:
        self._bus = bus
        self._leadership = leadership
        # The key is derived, so that every instance has the same one without storing it.
        self._key = hmac.digest(bus.credential.password.encode(), b"volery probe key", "sha256")
        self._roster = Roster(clock.now())
        self._connections = bus.connections
        self._memory = core.CarriedState()
        """A standby keeps the leader's last snapshot here, to continue its names and versions."""
        self._topology: Topology | None = None
        self._pages: dict[int, list[Page]] = {}
        self._search_lock = asyncio.Lock()
        self._searches = FairCapacity(limits.OPEN_SEARCHES, "topology queries waiting")

    async def stand_by(self) -> None:
        async def keep(measurements: Measurements) -> None:
            if not self._memory.measurements.version:
                log.info("following the leader")
            self._memory = core.CarriedState(measurements)

        self._topology, self._pages = None, {}
        self._memory = core.CarriedState(self._memory.measurements)
        following = asyncio.create_task(follow_measurements(self._bus, keep))
        try:
            while not self._leadership.holds:
                await self._tick()
        finally:
            following.cancel()

    async def lead(self) -> None:
        # This uses `holds`, not `leads`: distances should outlast a JetStream outage, and two
        # leaders would only publish two valid snapshots.
        taken_at = announced_at = -float("inf")
        while self._leadership.holds:
            now, roster = clock.now(), self._roster
            due = core.is_due(len(roster.members), roster.has_changes, now - taken_at)
            if fresh := due and roster.is_settled(now):
                await self._take_snapshot(taken_at := now)
            if self._topology and (fresh or now - announced_at >= _ANNOUNCE_S):
                latest = NewVersion(version=self._topology.version)
                await self._bus.publish(topology.VERSIONS, latest)
                announced_at = now
            await self._tick()

    async def on_report(self, node: str, report: RttReport) -> None:
        if self._roster.hear(node, report, clock.now()) is None:
            log.warning("ignored a node beyond the limits", node=node, host=report.host)
        elif (plan := self._memory.plans.get(node)) and plan.digest != report.plan:
            await self._bus.publish(subjects.to_agent(node, topology.PROBE_PLAN), plan)

    async def page(self, _: str, request: PageRequest) -> Page | None:
        if self._topology is None:
            return None
        version = self._topology.version if request.version is None else request.version
        if (pages := self._pages.get(version)) is None:
            raise VoleryError("conflict", f"version {version} is not kept; start again without one")
        if request.page >= len(pages):
            raise VoleryError("invalid", f"page: the last of this version is {len(pages) - 1}")
        return pages[request.page]

    async def query(self, verb: Verb[Any, Any], subject: str, request: Request) -> Message | None:
        if (topology := self._topology) is None:
            return None
        answer = queries.HANDLERS[verb]
        if verb in (verbs.DISTANCE, verbs.DISTANCES):
            return answer(topology, request)
        return await self._run_search(subject, lambda: answer(self._topology or topology, request))

    async def reach(self, subject: str, _request: Request) -> Message | None:
        if (topology := self._topology) is None:
            return None
        node = subjects.node_of(subject)
        return await self._run_search(subject, lambda: queries.reach(topology, node))

    async def _run_search(self, subject: str, search: Callable[[], Message]) -> Message:
        """Run searches in a thread, one at a time: clustering 5,000 hosts takes hundreds of MB."""
        self._searches.take(sender := sender_of(subject))
        try:
            async with self._search_lock:
                return await asyncio.to_thread(search)
        finally:
            self._searches.leave(sender)

    async def _tick(self) -> None:
        service_health.mark_alive("measuring")
        started = clock.now()
        await asyncio.sleep(_TICK_S)
        now, bus = clock.now(), self._bus
        if not bus.is_connected or bus.connections != self._connections or now - started > _STALL_S:
            self._connections = bus.connections
            self._roster.restart_silence(now)
        self._roster.forget_silent_nodes(now)

    async def _take_snapshot(self, now: float) -> None:
        members, self._roster.has_changes = list(self._roster.members.values()), False
        memory, table, events = await asyncio.to_thread(
            core.recompute, members, self._memory, self._key, now, time.time()
        )
        pages = await asyncio.to_thread(memory.measurements.to_pages)
        self._memory, self._topology = memory, Topology(table)
        versions = [*self._pages.items(), (self._topology.version, pages)]
        self._pages = dict(versions[-_VERSIONS_KEPT:])
        for event in events:
            kind = subjects.kind_of(event.subject)
            log.info(f"{kind} changed", **event.model_dump(exclude={"at", "version"}))
            await self._bus.publish(event.subject, event)
        for number, member in enumerate(members, start=1):
            if (plan := memory.plans[member.node]).digest != member.report.plan:
                await self._bus.publish(subjects.to_agent(member.node, topology.PROBE_PLAN), plan)
            if number % _SENDS_PER_TURN == 0:
                await asyncio.sleep(0)

"""Drives a `Leader` with the real bus, log and clock, for one term of leadership."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable

import structlog
from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.events import NodeEvent
from volery.messages.features import Feature
from volery.messages.protocol import JobDescriptor, Rendezvous, Wanted, Welcome
from volery.runtime import clock, service_health
from volery.runtime.leadership import Leadership
from volery.topology.selection import Selection, Shortfall
from volery.topology.snapshot import Topology
from volery.transport.bus import Bus, too_old
from volery.wire import Message, deflate, encode
from volery_services.scheduler.api.leader import SUBJECTS, Leader
from volery_services.scheduler.core import TICK_S, HighWaterMark, Outbox, Scheduler
from volery_services.scheduler.lifecycle import enrolment
from volery_services.scheduler.placement.searches import Search
from volery_services.scheduler.shell.intake import IntakeReader
from volery_services.scheduler.shell.log import Log
from volery_services.scheduler.state.cluster import Head
from volery_services.scheduler.state.rules import Rules

log = structlog.get_logger()

_READ_PAUSE_S = 0.001
_ADDING_VERBS = ("add-user", "add-node")


class Term:
    def __init__(
        self, bus: Bus, leadership: Leadership, journal: Log, rules: Rules, seen: HighWaterMark
    ) -> None:
        self._bus = bus
        self._leadership = leadership
        self._journal = journal
        # Graces depend on ages, so time starts at the wall clock but never jumps with it.
        self._clock_offset = max(time.time(), journal.state.head.at) - clock.now()
        self._scheduler = Scheduler(journal.state, rules, _new_token, seen, self._now())
        self._leader = Leader(self._scheduler, leadership.term, time.thread_time)
        self._wake = asyncio.Event()
        self._intake = IntakeReader(bus, self._leader.backlog, self._wake.set)
        if self._scheduler.was_rewound:
            log.error(
                "the log is older than the cluster: it was restored, or has lost its end",
                batches_lost=max(0, seen.position - journal.state.head.position),
                next_job=journal.state.head.last_job + 1,
            )

    def use_topology(self, topology: Topology) -> None:
        self._scheduler.placer.searches.topology = topology

    async def run(self, on_stored: Callable[[Head], None]) -> None:
        """Lead until the election is lost, or until a write raises `Deposed`."""
        async with contextlib.AsyncExitStack() as stack:
            for subject in SUBJECTS:
                await stack.enter_async_context(self._bus.subscribed(subject, self._receive))
            stack.callback((reading := asyncio.create_task(self._intake.run())).cancel)
            while self._leadership.holds:
                service_health.mark_alive("scheduling")
                if reading.done():
                    reading.result()
                self._check_server()
                self._wake.clear()
                began_at = clock.now()
                outbox = self._leader.step(self._now(), self._leadership.term)
                taken_before = self._leader.backlog.taken_before
                if self._leader.backlog.parked:
                    self._intake.due.set()
                if outbox.batch:
                    await self._journal.append(outbox.batch)
                    on_stored(self._journal.state.head)
                    self._leader.statistics.meters.rounds.add(clock.now() - began_at)
                self._intake.logged_before = taken_before
                await self._publish(outbox)
                if self._journal.wants_snapshot:
                    await self._journal.compact()
                if not (self._leader.has_work or outbox.has_more):
                    await self._rest()
                elif not outbox.batch:  # Nothing was awaited, so let the event loop read the bus.
                    await asyncio.sleep(_READ_PAUSE_S)

    def _check_server(self) -> None:
        """End the service rather than take a team's jobs on a server that may lose them.

        This can begin at any time: by restoring a team's backup, or by reconnecting to the server.
        """
        directory = self._scheduler.state.head.directory
        if self._bus.has_old_server and enrolment.has_added_logins(directory):
            raise too_old(self._bus.server_version, "this cluster has other users or nodes")

    async def _receive(self, message: Msg) -> None:
        try:
            if self._bus.has_old_server and subjects.kind_of(message.subject) in _ADDING_VERBS:
                raise too_old(self._bus.server_version, "that would share the cluster")
            self._leader.receive(message, clock.now(), self._journal.trouble)
        except VoleryError as error:
            if self._leadership.holds and (refusal := self._leader.refusal(message, error)):
                await self._send(*refusal)
        else:
            self._wake.set()

    async def _publish(self, outbox: Outbox) -> None:
        for search in outbox.searches:
            self._search_in_thread(search)
        for subject, message in self._leader.messages_for(outbox, self._leadership.leads()):
            await self._send(subject, self._deflated(subject, message))
        for event in outbox.events:
            if isinstance(event, NodeEvent):
                log.info(f"node is {event.state}", node=event.name, reason=event.reason)

    def _deflated(self, subject: str, message: Message | bytes) -> Message | bytes:
        if isinstance(message, Wanted | Welcome | JobDescriptor | Rendezvous):
            node = self._scheduler.state.nodes.get(subjects.node_of(subject))
            if node and Feature.DEFLATE in node.profile.features:
                return deflate(encode(message))
        return message

    async def _send(self, subject: str, message: Message | bytes) -> None:
        """Publish, and only log a failure: each new leader would fail on the same message."""
        try:
            await self._bus.publish(subject, message)
        except VoleryError as error:
            log.error("cannot send a message", subject=subject, cause=error.message)

    def _search_in_thread(self, search: Search) -> None:
        def finish(done: "asyncio.Future[Selection | Shortfall]") -> None:
            if not done.cancelled():
                self._scheduler.placer.searches.finish(search, done.result(), self._now())
                self._wake.set()

        asyncio.get_running_loop().run_in_executor(None, search.run).add_done_callback(finish)

    async def _rest(self) -> None:
        alarm = asyncio.get_running_loop().call_later(TICK_S, self._wake.set)
        await self._wake.wait()
        alarm.cancel()

    def _now(self) -> float:
        return clock.now() + self._clock_offset


def _new_token() -> str:
    return secrets.token_hex(8)

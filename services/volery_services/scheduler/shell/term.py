"""One term as leader: decode, step, store, and only then publish."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable

import structlog
from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.directory_snapshot import DirectoryChanged
from volery.messages.events import NodeEvent
from volery.runtime import clock, vitals
from volery.runtime.fairness import Throttle, sender_of
from volery.runtime.leadership import Leadership
from volery.topology.selection import Selection, Shortfall
from volery.topology.snapshot import Topology
from volery.transport.bus import Bus, too_old
from volery.wire import Message
from volery_services.scheduler.core import TICK_S, Outbox, Scheduler, Sighting
from volery_services.scheduler.lifecycle import enrolment
from volery_services.scheduler.placement.searches import Search
from volery_services.scheduler.shell import router
from volery_services.scheduler.shell.inbox import Inbox
from volery_services.scheduler.shell.log import Log
from volery_services.scheduler.state.cluster import Head
from volery_services.scheduler.state.rules import Rules

log = structlog.get_logger()

_MESSAGES_PER_BATCH = 2_000
_BREATH_S = 0.001
_ADDING_VERBS = ("add-user", "add-node")


class Term:
    def __init__(
        self, bus: Bus, leadership: Leadership, journal: Log, rules: Rules, seen: Sighting
    ) -> None:
        self._bus = bus
        self._leadership = leadership
        self._election = leadership.term
        self._journal = journal
        # Time starts from the wall clock but does not step with it: ages decide graces.
        self._clock_offset = max(time.time(), journal.state.head.at) - clock.now()
        self._scheduler = Scheduler(journal.state, rules, _new_token, seen, self._now())
        self._desk = router.Desk(self._scheduler)
        self._inbox = Inbox[Msg](time.thread_time)
        self._throttle = Throttle()
        self._wake = asyncio.Event()
        if self._scheduler.was_set_back:
            log.error(
                "the log is older than the cluster: it was restored, or has lost its end",
                batches_lost=max(0, seen.position - journal.state.head.position),
                next_job=journal.state.head.last_job + 1,
            )

    def use_topology(self, topology: Topology) -> None:
        self._scheduler.placement.searches.topology = topology

    async def run(self, on_stored: Callable[[Head], None]) -> None:
        """Lead until the claim is lost, or a write raises `Deposed`."""
        async with contextlib.AsyncExitStack() as stack:
            for subject in router.SUBJECTS:
                await stack.enter_async_context(self._bus.subscribed(subject, self._receive))
            while self._leadership.holds:
                vitals.beat("scheduling")
                self._check_server()
                began_at, outbox = clock.now(), self._step()
                if outbox.batch:
                    await self._journal.append(outbox.batch)
                    on_stored(self._journal.state.head)
                    self._desk.census.meters.rounds.add(clock.now() - began_at)
                await self._publish(outbox)
                if self._journal.wants_snapshot:
                    await self._journal.compact()
                if not (self._inbox or self._desk.owed or outbox.has_more):
                    await self._rest()
                elif not outbox.batch:  # Nothing has been waited for, so nothing has been read.
                    await asyncio.sleep(_BREATH_S)

    def _check_server(self) -> None:
        """End the service rather than take a team's jobs on a server that may lose them.

        A restore can bring a team to such a server, and a reconnect can bring one to a team.
        """
        directory = self._scheduler.state.head.directory
        if self._bus.has_old_server and enrolment.has_added_logins(directory):
            raise too_old(self._bus.server_version, "this cluster has other users or nodes")

    async def _receive(self, message: Msg) -> None:
        try:
            self._let_in(message)
        except VoleryError as error:
            if self._leadership.holds and (refusal := self._desk.refusal(message, error)):
                await self._send(*refusal)
        else:
            self._wake.set()

    def _let_in(self, message: Msg) -> None:
        """Before it is decoded, so that a refusal costs little."""
        if (trouble := self._journal.trouble) and message.reply:
            raise VoleryError("unavailable", f"the scheduler cannot take requests: {trouble}")
        if subjects.is_from_a_user(subject := message.subject):
            user, directory = subjects.user_of(subject), self._scheduler.state.head.directory
            self._throttle.check(user, directory.rate_of(user), clock.now())
            if self._bus.has_old_server and subjects.kind_of(subject) in _ADDING_VERBS:
                raise too_old(self._bus.server_version, "that would share the cluster")
        self._inbox.put(sender_of(subject), message, len(message.data))

    def _step(self) -> Outbox:
        self._wake.clear()
        self._scheduler.advance(self._now())
        if self._election != self._leadership.term:
            self._election = self._leadership.term
            self._scheduler.reassert()
        waiting = self._inbox.round(passed_over=self._desk.owed)
        for message in itertools.islice(waiting, _MESSAGES_PER_BATCH):
            self._desk.take(message)
        return self._scheduler.flush()

    async def _publish(self, outbox: Outbox) -> None:
        replies = self._desk.replies(outbox.events)
        for search in outbox.searches:
            self._search_aside(search)
        # A stored batch proves that the state was current. Without one, the lease must prove it.
        if not (outbox.batch or self._leadership.leads()):
            return
        for node, message in outbox.to_agents:
            await self._send(subjects.to_agent(node, message.kind), message)
        for subject, payload in replies:
            await self._send(subject, payload)
        if outbox.roster:
            await self._send(subjects.internal(outbox.roster.kind), outbox.roster)
        if outbox.roll_changed:
            await self._send(subjects.internal(DirectoryChanged.kind), DirectoryChanged())
        for event in outbox.events:
            await self._send(event.subject, event)
            if isinstance(event, NodeEvent):
                log.info(f"node is {event.state}", node=event.name, reason=event.reason)

    async def _send(self, subject: str, message: Message | bytes) -> None:
        """What is in the log is sent again by each leader, so it must never stop one."""
        try:
            await self._bus.publish(subject, message)
        except VoleryError as error:
            log.error("cannot send a message", subject=subject, cause=error.message)

    def _search_aside(self, search: Search) -> None:
        def finish(done: "asyncio.Future[Selection | Shortfall]") -> None:
            if not done.cancelled():
                self._scheduler.placement.searches.finish(search, done.result(), self._now())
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

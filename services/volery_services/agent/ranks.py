"""Carries out the core's effects on ranks, and tells it what their keepers say."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from volery.bus import Bus
from volery.protocol import Cause, RankEnd
from volery.runtime import clock
from volery_services.agent import orders
from volery_services.agent.backstop import Backstop
from volery_services.agent.core import Agent
from volery_services.agent.effects import Discard, Launch, Renew, Resume, Stop
from volery_services.agent.health import Checks
from volery_services.agent.keeper import files
from volery_services.agent.pool import Pool
from volery_services.agent.settings import AgentSettings
from volery_services.agent.shipping import Shipper
from volery_services.agent.slot import Slot

log = structlog.get_logger()

_CHUNKS_IN_FLIGHT = 2


@dataclass
class _Tended:
    slot: Slot
    record: orders.Record
    discarded: asyncio.Event = field(default_factory=asyncio.Event)
    complaint: str = ""
    has_ended: bool = False

    @property
    def key(self) -> str:
        return self.record.assignment.key


class Ranks:
    def __init__(
        self,
        bus: Bus,
        core: Agent,
        pool: Pool,
        settings: AgentSettings,
        group: asyncio.TaskGroup,
        wake: Callable[[], None],
    ) -> None:
        self.trouble: tuple[str, float] | None = None
        """Why the node last failed to start a rank, and when."""
        self.backstop = Backstop()
        self._bus = bus
        self._core = core
        self._pool = pool
        self._settings = settings
        self._group = group
        self._wake = wake
        self._tended: dict[str, _Tended] = {}
        self._uploads = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)

    @property
    def are_running(self) -> bool:
        return any(not tended.has_ended for tended in self._tended.values())

    def adopt_all(self) -> None:
        for slot in self._pool.inherit():
            if slot.order and "record" in slot.order:
                record = orders.Record.model_validate_json(slot.order["record"])
                self._core.adopt(record.assignment, record.start, record.launched_at, record.pauses)
                self._tend(_Tended(slot, record))
                if record.pauses:
                    lease_s = record.assignment.grace.lease_at(clock.now() - record.launched_at)
                    self.backstop.inherit(record.assignment.key, slot, clock.now() + lease_s)
                log.info("adopted a rank", job=slot.order["env"]["VOLERY_JOB_ID"])
            else:  # An idle keeper, or one that runs a health command.
                slot.send(files.KILL, Cause.STOPPED.value)
                self._group.create_task(self._pool.release(slot))

    def perform(self, effect: Launch | Renew | Resume | Stop | Discard) -> None:
        if isinstance(effect, Launch):
            self._launch(effect)
        elif tended := self._tended.get(effect.key):
            match effect:
                case Renew():
                    tended.slot.send(files.RENEW, effect.until)
                    self.backstop.renew(effect.key, effect.until)
                case Resume() if not tended.has_ended:
                    tended.slot.send(files.RESUME, effect.until)
                    self.backstop.grant(effect.key, tended.slot, effect.until)
                case Stop():
                    tended.slot.send(files.STOP, effect.cause.value)
                case Discard():
                    if not tended.has_ended:
                        tended.slot.send(files.KILL, Cause.STOPPED.value)
                    tended.discarded.set()
                    self._tell_if_gone(tended)

    def kill_all(self) -> None:
        for tended in self._tended.values():
            tended.slot.send(files.KILL, Cause.STOPPED.value)

    def _launch(self, launch: Launch) -> None:
        slot, now = None, clock.now()
        try:
            slot = self._pool.take()
            order, record = orders.for_rank(
                launch.assignment, launch.brief, self._settings, slot.folder, now
            )
            slot.run(order, launch.lease_until)
        except OSError as error:
            if slot:
                self._group.create_task(self._pool.release(slot))
            self._give_back(launch.assignment.key, error.strerror or "unknown error")
        else:
            self._tend(_Tended(slot, record))
            self.backstop.grant(launch.assignment.key, slot, launch.lease_until)

    def _give_back(self, key: str, cause: str) -> None:
        now = clock.now()
        self.trouble = (f"it cannot start tasks: {cause}", now)
        self._core.on_checkup(self.trouble[0], overloaded=False, now=now)
        self._core.on_ended(key, RankEnd(cause=Cause.RETURNED, detail=cause), now)
        self._wake()

    def _tend(self, tended: _Tended) -> None:
        self._tended[tended.key] = tended
        self._group.create_task(self._see_through(tended))

    async def _see_through(self, tended: _Tended) -> None:
        slot, assignment = tended.slot, tended.record.assignment
        shipper = Shipper(self._bus, self._settings.name, assignment, slot.folder, self._uploads)
        helpers = [self._group.create_task(shipper.follow())]
        if tended.record.is_replica:
            helpers.append(self._group.create_task(self._check_health(tended)))
        end = await self._follow_keeper(tended)
        tended.has_ended = True
        self.backstop.drop(tended.key)
        for helper in helpers:
            helper.cancel()
        self._tell_if_gone(tended)
        if end.output_bytes or end.cause is Cause.LOST:
            await shipper.finish()
        if end.cause is Cause.RETURNED and end.exit_code is not None:
            self._give_back(tended.key, end.detail.rpartition(": ")[2])
        else:
            self._core.on_ended(tended.key, end, clock.now())
        self._wake()
        await tended.discarded.wait()
        del self._tended[tended.key]
        await self._pool.release(slot)

    def _tell_if_gone(self, tended: _Tended) -> None:
        if tended.has_ended and tended.discarded.is_set():
            self._core.on_gone(tended.key, clock.now())
            self._wake()

    async def _follow_keeper(self, tended: _Tended) -> RankEnd:
        has_started = False
        while (status := await tended.slot.next_status()) and not status["end"]:
            if not has_started:
                has_started = True
                self._core.on_started(tended.key, tended.record.start, clock.now())
            self.backstop.hear(tended.key, status["paused"])
            if status["paused"]:
                log.warning("paused a rank, as its lease has lapsed", rank=tended.key)
                self._core.on_paused(tended.key)
            self._wake()
        if status and status["pid"] and not has_started:
            self._core.on_started(tended.key, tended.record.start, clock.now())
        end = await self._pool.end_of(tended.slot, status)
        is_unhealthy = end.cause is Cause.UNHEALTHY
        return end.model_copy(update={"detail": tended.complaint}) if is_unhealthy else end

    async def _check_health(self, tended: _Tended) -> None:
        def tell(healthy: bool) -> None:
            self._core.on_health(tended.key, healthy, clock.now())
            self._wake()

        if not (check := tended.record.health_check):
            return tell(True)
        assert tended.slot.order
        checks = Checks(self._pool, self._settings)
        tended.complaint = await checks.watch_replica(check, tended.slot.order, tell)
        return tended.slot.send(files.STOP, Cause.UNHEALTHY.value)

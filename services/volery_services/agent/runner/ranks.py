"""Finds each rank a keeper, and passes the core's effects on to its stay."""

import asyncio

import structlog

from volery.messages.protocol import Assignment, Cause
from volery.runtime import clock
from volery_services.agent.core.effects import (
    Discard,
    Launch,
    Prepare,
    RankEffect,
    Renew,
    Resume,
    Stop,
)
from volery_services.agent.files import unstored
from volery_services.agent.keeper import files
from volery_services.agent.launch import launch_specs
from volery_services.agent.pool.keeper_handle import Slot
from volery_services.agent.runner.batches import Sprint
from volery_services.agent.runner.context import Site
from volery_services.agent.runner.rank_runner import Stay

log = structlog.get_logger()


class Ranks:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._stays: dict[str, Stay] = {}
        self._passed: dict[str, Sprint] = {}

    @property
    def are_running(self) -> bool:
        return any(not stay.has_ended for stay in self._stays.values())

    def adopt_all(self) -> None:
        site = self._site
        site.group.create_task(
            unstored.keep_disk_free(
                lambda: filter(None, (site.settings.folder, site.premises.folder)),
                site.settings.min_free_disk,
                lambda: site.pool.is_busy,
            )
        )
        for slot in self._site.pool.inherit():
            if slot.order and "record" in slot.order:
                self._adopt(launch_specs.Record.model_validate_json(slot.order["record"]), slot)
                log.info("adopted a rank", job=slot.order["env"]["VOLERY_JOB_ID"])
            else:  # An idle keeper, one on an errand, or one that was being prepared.
                slot.send(files.KILL, Cause.STOPPED.value)
                self._site.group.create_task(self._site.pool.release(slot))

    def perform(self, effect: RankEffect) -> None:
        if isinstance(effect, Prepare | Launch):
            stay = self._stays.get(effect.assignment.key) or self._admit(effect)
        else:
            stay = self._stays.get(effect.key)
        match effect:
            case Prepare() if stay:
                stay.prepare(effect.brief)
            case Launch() if stay:
                stay.launch(effect)
            case Renew() if stay:
                stay.renew(effect.until)
            case Resume() if stay:
                stay.resume(effect.until)
            case Stop() if stay:
                stay.stop(effect.cause)
            case Discard() if stay:
                self._stays.pop(effect.key).discard()
            case Discard():
                if sprint := self._passed.pop(effect.key, None):
                    sprint.discard(effect.key)
                self._site.core.on_gone(effect.key, clock.now())
                self._site.wake()

    def kill_all(self) -> None:
        for stay in self._stays.values():
            stay.kill()

    def _admit(self, effect: Prepare | Launch) -> Stay | None:
        site, assignment, brief = self._site, effect.assignment, effect.brief
        user = brief.user if site.settings.terms.apply_to(brief) else None
        try:
            return self._lodge(assignment, site.pool.take(user))
        except OSError as error:
            site.core.on_ended(assignment.key, site.give_back(error.strerror), clock.now())
            site.wake()
            return None

    def _adopt(self, record: launch_specs.Record, slot: Slot) -> None:
        assignment, now = record.assignment, clock.now()
        self._site.core.adopt(
            assignment,
            record.start,
            record.launched_at,
            record.pauses,
            record.devices,
            record.followers,
        )
        self._lodge(assignment, slot).adopt(record)
        if record.pauses:
            lease_s = assignment.grace.lease_at(now - record.launched_at)
            self._site.backstop.inherit(assignment.key, slot, now + lease_s)

    def _lodge(self, assignment: Assignment, slot: Slot) -> Stay:
        async def see_through() -> None:
            if record := await stay.sprint():
                await self._see_through_sprint(Sprint(self._site, record, slot), assignment.key)
            else:
                await stay.see_through()
            await self._site.pool.release(slot)
            await self._site.porter.release(assignment, stay.tenant)

        stay = self._stays[assignment.key] = Stay(self._site, assignment, slot)
        self._site.group.create_task(see_through())
        return stay

    async def _see_through_sprint(self, sprint: Sprint, lead: str) -> None:
        last = await sprint.settle()
        del self._stays[lead]
        self._passed |= {assignment.key: sprint for assignment in sprint.passed}
        async with asyncio.TaskGroup() as group:
            group.create_task(sprint.see_out())
            if last:
                stay = Stay(self._site, last.assignment, sprint.slot)
                self._stays[last.assignment.key] = stay
                stay.adopt(last)
                group.create_task(stay.see_through())

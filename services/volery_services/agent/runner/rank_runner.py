"""One rank's stay on the node: it is prepared, runs under its keeper, and is finished.

The core decides when each phase may begin. An end is told only once the phase's work has ceased.
"""

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from functools import partial

import structlog

from volery.errors import VoleryError
from volery.messages import api
from volery.messages.protocol import Assignment, Cause, JobDescriptor, RankEnd, RankReady
from volery.runtime import clock
from volery.wire import Message
from volery_services.agent.core.effects import Launch
from volery_services.agent.core.held_rank import STOPPED_EARLY, has_luggage
from volery_services.agent.files import results
from volery_services.agent.files.stager import Prepared, Unprepared
from volery_services.agent.isolation.accounts import Account
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.keeper import files
from volery_services.agent.launch import launch_specs, launchers
from volery_services.agent.node.ports import Claims
from volery_services.agent.pool.keeper_handle import Slot
from volery_services.agent.runner import task_socket
from volery_services.agent.runner.context import Site
from volery_services.agent.runner.health import Checks
from volery_services.agent.runner.shipping import LAST_OUTPUT_S, Shipper
from volery_services.agent.runner.stdin import InputFeeder
from volery_services.agent.runner.waiting import WaitingFiles

log = structlog.get_logger()

_UNATTENDED_S = 0.01  # A rank that ends sooner is not worth a single helper.


class Stay:
    def __init__(self, site: Site, assignment: Assignment, slot: Slot) -> None:
        self.has_ended = False
        """Whether its processes are all gone, or will never start."""
        self.tenant = AGENT
        self._site = site
        self._assignment = assignment
        self._key = assignment.key
        self._slot = slot
        self._ports = Claims()
        self._ready: RankReady | None = None
        self._prepared: Prepared | None = None
        self._has_submit_dir = False
        self._outset: asyncio.Future[launch_specs.Record | RankEnd] = asyncio.Future()
        """The record of its launch, or the end that it came to without one."""
        self._helpers: list[asyncio.Task[None]] = []
        self._finishing: asyncio.Timeout | None = None
        self._discarded = asyncio.Event()
        self._complaint = ""
        self._feeder: InputFeeder | None = None

    def prepare(self, brief: JobDescriptor) -> None:
        self._help(self._prepare(brief))

    def launch(self, launch: Launch) -> None:
        settings, folder = self._site.settings, self._slot.folder
        try:
            meeting = launchers.meeting(launch, self._ready, settings)
            port = self._ports.pick(settings.profile.address) if launch.brief.spec.service else None
            if self.tenant == AGENT and not self._prepared:
                self._has_submit_dir = launch_specs.can_start_in_submit_dir(launch.brief.spec)
            setting = launch_specs.Setting(
                folder, self._prepared, meeting, port, self.tenant, self._has_submit_dir
            )
            order, record = launch_specs.for_rank(launch, setting, settings, clock.now())
            self._slot.run(order, launch.lease_until)
        except VoleryError as error:
            self._end_early(RankEnd(cause=Cause.UNSTARTABLE, detail=error.message))
        except OSError as error:
            self._end_early(self._site.give_back(error.strerror))
        else:
            self._site.backstop.grant(self._key, self._slot, launch.lease_until)
            self._outset.set_result(record)

    def adopt(self, record: launch_specs.Record) -> None:
        """Take over a launched rank: from an earlier agent, or at the end of a sprint."""
        assert self._slot.order
        ids, walls = self._slot.order["ids"], self._slot.order["walls"]
        self.tenant = Tenant(ids and Account("", ids), walls)
        self._site.porter.adopt(self._assignment, self._slot.folder)
        self._outset.set_result(record)

    def renew(self, until: float) -> None:
        self._slot.send(files.RENEW, until)
        self._site.backstop.renew(self._key, until)

    def resume(self, until: float) -> None:
        if self._slot.order and not self.has_ended:
            self._slot.send(files.RESUME, until)
            self._site.backstop.grant(self._key, self._slot, until)

    def stop(self, cause: Cause) -> None:
        self._end_early(STOPPED_EARLY)
        self._slot.send(files.STOP, cause.value)

    def kill(self) -> None:
        self._end_early(STOPPED_EARLY)
        if not self.has_ended:
            self._slot.send(files.KILL, Cause.STOPPED.value)

    def discard(self) -> None:
        self.kill()
        self._discarded.set()
        if self._finishing:
            self._finishing.reschedule(0)
        self._tell_if_gone()

    async def sprint(self) -> launch_specs.Record | None:
        """Its record, if it is launched with followers. Then this stay has no further part."""
        outset = await self._outset
        return outset if isinstance(outset, launch_specs.Record) and outset.followers else None

    async def see_through(self) -> None:
        """Return when the scheduler has let go of the rank. Its slot is then to be released."""
        outset = await self._outset
        if isinstance(outset, RankEnd):
            self._slot.is_reusable = False  # A thread of the preparation may still write there.
            await self._cease()
            end = outset
        else:
            shipper = self._site.shipper_for(self._assignment, self._slot)
            end = await self._finish(outset, shipper, await self._run(outset, shipper))
        self._site.core.on_ended(self._key, end, clock.now())
        self._site.wake()
        await self._discarded.wait()

    def _end_early(self, end: RankEnd) -> None:
        if not self._outset.done():
            self._outset.set_result(end)

    async def _prepare(self, brief: JobDescriptor) -> None:
        site, address = self._site, self._site.settings.profile.address
        try:
            if self._slot.user:
                await self._admit(brief)
            if has_luggage(brief.spec, self._assignment):
                if not self._slot.user:
                    self._has_submit_dir = launch_specs.can_start_in_submit_dir(brief.spec)
                folder, share = (
                    self._slot.folder,
                    launch_specs.share(brief.spec, None, site.settings),
                )
                start = launch_specs.start_folder(brief.spec, folder, self._has_submit_dir)
                self._prepared = await site.porter.prepare(
                    self._assignment, brief, folder, start, self.tenant, share
                )
            if brief.spec.is_gang:
                pick = self._ports.pick
                self._ready = RankReady(port=pick(address), master_port=pick(address))
        except Unprepared as failure:
            self._end_early(failure.end)
        except VoleryError as error:
            self._end_early(RankEnd(cause=Cause.UNSTARTABLE, detail=error.message))
        except OSError as error:
            self._end_early(site.give_back(error.strerror))
        else:
            awaits_others = brief.spec.rank_count > 1
            site.core.on_prepared(self._key, self._ready if awaits_others else None, clock.now())
            if self._prepared:
                site.core.on_cached(site.porter.cached, clock.now())
            site.wake()

    async def _admit(self, brief: JobDescriptor) -> None:
        await self._site.pool.cleaner.enter(self._slot)
        account, self._has_submit_dir = await self._site.admissions.of(brief)
        self.tenant = self._site.premises.admit(brief.user, account, self._slot.folder)

    async def _run(self, record: launch_specs.Record, shipper: Shipper) -> RankEnd:
        for port in record.ports:  # After a restart, they are those that an earlier agent picked.
            self._ports.hold(port)
        if self._slot.order and self._slot.order.get("stdin"):
            self._feeder = InputFeeder(self._slot, self._assignment.token, self._assignment.rank)
            self._help(self._feed(self._feeder))
        later = asyncio.get_running_loop().call_later(_UNATTENDED_S, self._attend, record, shipper)
        try:
            end = await self._follow_keeper(record)
        finally:
            later.cancel()
        await self._cease()
        return end

    def _attend(self, record: launch_specs.Record, shipper: Shipper) -> None:
        self._help(shipper.follow())
        if listener := self._slot.task_listener:
            self._help(
                task_socket.serve(listener, self._key, partial(self._answer, record, shipper))
            )
        if record.is_replica:
            self._help(self._check_health(record))

    async def _feed(self, feeder: InputFeeder) -> None:
        await feeder.run(await self._site.porter.link(self._assignment))

    def _result_rules(self, record: launch_specs.Record) -> results.Rules | None:
        """The output file is taken from the order, since the tasks of a batch share one record."""
        rules, output = record.result_rules, self._slot.order and self._slot.order["output"]
        if rules and rules.is_temporary and output and not output.startswith("/"):
            return rules.model_copy(update={"output": os.path.normpath(output)})
        return rules

    async def _finish(self, record: launch_specs.Record, shipper: Shipper, end: RankEnd) -> RankEnd:
        if end.cause is Cause.RETURNED and end.exit_code is not None:
            return self._site.give_back(end.detail.rpartition(": ")[2])
        if not self._discarded.is_set():
            try:
                async with asyncio.timeout(None) as self._finishing:
                    return await self._store_files(record, shipper, end)
            except TimeoutError:
                self._slot.is_reusable = False
            finally:
                self._finishing = None
        elif end.output_bytes:  # It was superseded, but its output may say why.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_OUTPUT_S):
                    await shipper.finish()
        return end

    async def _store_files(
        self, record: launch_specs.Record, shipper: Shipper, end: RankEnd
    ) -> RankEnd:
        folder, rules = self._slot.folder, self._result_rules(record)
        if not (rules and rules.named):  # Nothing is read from a folder that the node cleans.
            self._site.pool.cleaner.leave(self._slot)
        with (waiting := WaitingFiles(self._site, self._key, self._slot, end)).watched():
            if end.output_bytes or end.cause is Cause.LOST:
                await shipper.finish(waiting.store_is_away)
            return await self._site.porter.finish(
                self._assignment, folder, self.tenant, rules, end, waiting
            )

    def _help(self, work: Coroutine[None, None, None]) -> None:
        self._helpers.append(self._site.group.create_task(work))

    async def _cease(self) -> None:
        self._site.backstop.drop(self._key)
        for helper in self._helpers:
            helper.cancel()
        if self._helpers:
            await asyncio.wait(self._helpers)
        self._ports.close()
        self.has_ended = True
        self._tell_if_gone()

    def _tell_if_gone(self) -> None:
        if self.has_ended and self._discarded.is_set():
            self._site.core.on_gone(self._key, clock.now())
            self._site.wake()

    async def _follow_keeper(self, record: launch_specs.Record) -> RankEnd:
        site, has_started = self._site, False
        while (status := await self._slot.next_status()) and not status["end"]:
            if not has_started:
                has_started = True
                site.core.on_started(self._key, record.start, clock.now())
            if self._feeder:
                self._feeder.on_status(status["wants_input"])
            site.backstop.hear(self._key, status["paused"])
            if status["paused"]:
                log.warning("paused a rank, as its lease has lapsed", rank=self._key)
                site.core.on_paused(self._key)
            site.wake()
        if status and status["pid"] and not has_started:
            site.core.on_started(self._key, record.start, clock.now())
        end = await site.pool.end_of(self._slot, status)
        is_unhealthy = end.cause is Cause.UNHEALTHY
        return end.model_copy(update={"detail": self._complaint}) if is_unhealthy else end

    async def _answer(
        self, record: launch_specs.Record, shipper: Shipper, call: task_socket.Call
    ) -> Message:
        if call.verb == "checkpoint":
            await shipper.flush()
            folder, rules = self._slot.folder, self._result_rules(record)
            await self._site.porter.commit(self._assignment, folder, self.tenant, rules, call.id)
            return api.Done()
        if record.has_idle_peers:
            cause = "with --launch first only one rank runs the command"
            raise VoleryError("invalid", f"{cause}, so there is no group to join")
        if gang := record.gang:
            return gang.model_copy(update={"departed": self._site.core.departed(self._key)})
        return launchers.alone(self._assignment, 0, self._site.settings)

    async def _check_health(self, record: launch_specs.Record) -> None:
        def tell(healthy: bool) -> None:
            self._site.core.on_health(self._key, healthy, clock.now())
            self._site.wake()

        if not (check := record.health_check):
            return tell(True)
        assert self._slot.order
        checks = Checks(self._site.pool, self._site.settings)
        self._complaint = await checks.watch_replica(check, self._slot.order, tell)
        return self._slot.send(files.STOP, Cause.UNHEALTHY.value)

"""Does the I/O for one rank: prepares it, launches it, serves it, and stores its files.

`core.lifecycle` decides when each step happens, and its `RankShell` describes the public methods.
"""

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial

import structlog

from volery.errors import VoleryError
from volery.messages import api
from volery.messages.protocol import (
    CASUALTIES,
    Assignment,
    Cause,
    JobDescriptor,
    RankEnd,
    RankReady,
)
from volery.runtime import clock
from volery.wire import Message
from volery_services.agent.core import fast_path
from volery_services.agent.core.effects import Launch
from volery_services.agent.core.lifecycle import Lifecycles, RankLifecycle
from volery_services.agent.files.preparation import StagingError
from volery_services.agent.files.rank_files import RankFiles
from volery_services.agent.files.saving import as_detail
from volery_services.agent.files.stager import Staged
from volery_services.agent.files.storing import STORE_IS_AWAY, Waiting
from volery_services.agent.isolation.accounts import UnixAccount
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.keeper import protocol
from volery_services.agent.keeper.launch import LaunchSpec
from volery_services.agent.launch import launch_specs, launchers
from volery_services.agent.node.ports import PortReservations
from volery_services.agent.pool.keeper_handle import KeeperHandle, Status
from volery_services.agent.runner import casualties, task_socket
from volery_services.agent.runner.context import NodeContext
from volery_services.agent.runner.health import HealthChecks
from volery_services.agent.runner.shipping import LAST_OUTPUT_S, OutputShipper
from volery_services.agent.runner.stdin import InputFeeder
from volery_services.agent.streams.terminal import JobTerminal

log = structlog.get_logger()

_HELPER_DELAY_S = 0.01  # A rank that ends sooner is not worth starting the helper tasks for.


def open_rank(
    node: NodeContext, lifecycles: Lifecycles, assignment: Assignment, job: JobDescriptor
) -> RankLifecycle | RankEnd:
    """Give a new rank a keeper and return its lifecycle, or its end if no keeper will start."""
    try:
        keeper = node.pool.take(job.user if node.settings.isolation.is_tenant(job) else None)
    except OSError as error:
        return node.on_fault(error.strerror)
    return RankRunner(node, lifecycles, assignment, keeper).lifecycle


def adopt_ranks(node: NodeContext, lifecycles: Lifecycles) -> None:
    """Take over the ranks that an earlier agent launched, and get rid of its other keepers."""
    keepers = node.pool.find_inherited()
    if found := casualties.find(node.pool.guard.last_suspect, keepers):
        log.warning(
            "the last agent died as its container ran out of memory", rank=next(iter(found))
        )
        node.core.session.casualties = tuple(found.values())[:CASUALTIES]
        lifecycles.known_ends = {key: casualty.end for key, casualty in found.items()}
    for keeper in keepers:
        if keeper.spec and keeper.spec.record:
            record = launch_specs.LaunchRecord.model_validate_json(keeper.spec.record)
            log.info("adopted a rank", job=keeper.spec.env["VOLERY_JOB_ID"])
            RankRunner(node, lifecycles, record.assignment, keeper).adopt(keeper.spec, record)
        else:  # It is idle, runs a helper command, or was being prepared.
            keeper.send(protocol.KILL, Cause.STOPPED.value)
            node.group.create_task(node.pool.release(keeper))


class RankRunner:
    _spec: LaunchSpec
    _record: launch_specs.LaunchRecord
    _shipper: OutputShipper

    def __init__(
        self, node: NodeContext, lifecycles: Lifecycles, task: Assignment, keeper: KeeperHandle
    ) -> None:
        self.lifecycle = RankLifecycle(lifecycles, task, self)
        self._node = node
        self._keeper = keeper
        self._files = RankFiles(node.stager, task, keeper.folder, self)
        self._ports = PortReservations()
        self._ready: RankReady | None = None
        self._staged: Staged | None = None
        self._has_submit_dir = False
        self._helpers: list[asyncio.Task[None]] = []
        self._helper_timer: asyncio.TimerHandle | None = None
        self._storing: asyncio.Timeout | None = None
        self._health_failure = ""
        self._feeder: InputFeeder | None = None
        self._terminal: JobTerminal | None = None

    @property
    def _task(self) -> Assignment:
        return self.lifecycle.assignment

    # For the rank's files.

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        return self._node.group.create_task(work)

    async def flush_output(self) -> None:
        await self._shipper.flush()

    def show_activity(self, text: str) -> None:
        self._node.core.on_activity(self._task.key, as_detail(text), clock.now())
        self._node.wakeup.set()

    # Before the launch.

    def prepare(self, job: JobDescriptor) -> None:
        self._start_helper(self._prepare(job))

    def cancel_preparation(self, end: RankEnd) -> None:
        self._keeper.is_reusable = False  # A thread of the preparation may still write there.
        self._node.group.create_task(self._exit(end, has_files=False))

    def launch(self, launch: Launch) -> None:
        settings, folder, job = self._node.settings, self._keeper.folder, launch.job
        try:
            gang = launchers.gang_setup(launch, self._ready, settings)
            port = self._ports.pick(settings.profile.address) if job.spec.service else None
            if (tenant := self._files.tenant) == AGENT and not self._staged:
                self._has_submit_dir = launch_specs.can_start_in_submit_dir(job.spec)
            spec, record = launch_specs.SpecBuilder(
                launch, settings, folder, tenant, self._has_submit_dir, self._staged, gang, port
            ).build(clock.now())
            spec = self._terminal.given_to(spec) if self._terminal else spec
            self._keeper.run(spec, launch.lease_until)
        except (VoleryError, OSError) as error:
            self._abort(error)
        else:
            self._node.watchdog.grant(self._keeper, launch.lease_until)
            self._on_launched(spec, record)

    def adopt(self, spec: LaunchSpec, record: launch_specs.LaunchRecord) -> None:
        node, task, now = self._node, self._task, clock.now()
        node.core.adopt(
            task, record.start, record.launched_at, record.pauses, record.devices, record.followers
        )
        self._files.tenant = Tenant(spec.ids and UnixAccount("", spec.ids), spec.sandbox)
        if record.pauses:
            node.watchdog.inherit(self._keeper, now + task.grace.lease_at(now - record.launched_at))
        self._on_launched(spec, record)

    async def _prepare(self, job: JobDescriptor) -> None:
        node, keeper, spec = self._node, self._keeper, job.spec
        if spec.pty and self._task.rank == 0:
            self._terminal = node.streams.terminal_of(self._task.key, keeper)
        try:
            if keeper.user:
                await node.pool.cleaner.enter(keeper)
                account, self._has_submit_dir = await node.lookups.of(job)
                self._files.tenant = node.work_folders.admit(job.user, account, keeper.folder)
            if fast_path.needs_staging(spec, self._task):
                if not keeper.user:
                    self._has_submit_dir = launch_specs.can_start_in_submit_dir(spec)
                start = launch_specs.start_folder(spec, keeper.folder, self._has_submit_dir)
                limits = launch_specs.limits_for(spec, None, node.settings)
                self._staged = await self._files.prepare(job, start, limits)
            if self._terminal:
                await self._terminal.first_attached(self.show_activity)
            if spec.is_gang:
                pick = partial(self._ports.pick, node.settings.profile.address)
                self._ready = RankReady(port=pick(), master_port=pick())
        except StagingError as failure:
            self.lifecycle.abort(failure.end)
        except (VoleryError, OSError) as error:
            self._abort(error)
        else:
            ready = self._ready if spec.rank_count > 1 else None
            node.core.on_prepared(self._task.key, ready, clock.now())
            if self._staged:
                node.core.on_cached(node.stager.cached, clock.now())
            node.wakeup.set()

    def _abort(self, error: VoleryError | OSError) -> None:
        if isinstance(error, OSError):
            self.lifecycle.abort(self._node.on_fault(error.strerror))
        else:
            self.lifecycle.abort(RankEnd(cause=Cause.UNSTARTABLE, detail=error.message))

    # While it runs.

    def serve(self, batch_index: int) -> None:
        if self._spec.batched:
            self._keeper.spec = self._spec = self._spec.for_task(batch_index)
        rules, output = self._record.result_rules, self._spec.output
        if rules and rules.is_temporary and output and not output.startswith("/"):
            # The tasks of a batch share one record, but each has its own output file.
            rules = rules.model_copy(update={"output": os.path.normpath(output)})
        self._files.task, self._files.rules = self._task, rules
        self._files.in_gang = bool((gang := self._record.gang) and len(gang.peers) > 1)
        if self._keeper.is_inherited:
            self._files.adopt()
        for port in self._record.ports:  # After a restart, an earlier agent has picked them.
            self._ports.hold(port)
        self._shipper = OutputShipper(self._node, self._task, self._keeper, None)
        self._node.streams.add_rank(self._task.key, self._keeper)
        if self._spec.pty:
            self._terminal = self._node.streams.terminal_of(self._task.key, self._keeper)
            self._start_helper(self._terminal.stop_when_abandoned())
        if self._spec.stdin:
            self._feeder = InputFeeder(self._keeper, self._task)
            self._start_helper(self._feeder.run(self._node.stager))
        loop = asyncio.get_running_loop()
        self._helper_timer = loop.call_later(_HELPER_DELAY_S, self._start_helpers)

    def send(self, verb: str, argument: protocol.Argument) -> None:
        self._keeper.send(verb, argument)
        self._node.watchdog.on_sent(self._keeper, verb, argument)

    def _on_launched(self, spec: LaunchSpec, record: launch_specs.LaunchRecord) -> None:
        self._spec, self._record = spec, record
        self._files.stop_awaiting_gang()
        self.lifecycle.on_launched(record.start, record.followers)
        self._node.group.create_task(self._run())

    async def _run(self) -> None:
        """Follow the keeper until the rank has ended, and work out what the end means."""
        node = self._node
        try:
            status = await self._final_status()
        finally:
            if self._helper_timer:
                self._helper_timer.cancel()
        end = await node.pool.end_of(self._keeper, status)
        if status and end.cause is Cause.RETURNED and end.exit_code is not None:  # A node fault.
            code = status["end"].get("errno")  # A keeper of release 0.1.0 sends none.
            end = node.on_fault(os.strerror(code) if code else None)
            return await self._exit(end, has_files=False)
        if end.cause is Cause.UNHEALTHY:
            end = end.model_copy(update={"detail": self._health_failure})
        if end.cause is Cause.INPUT_LOST and self._terminal:
            end = end.model_copy(update={"detail": self._terminal.absence})
        return await self._exit(end)

    async def _final_status(self) -> Status | None:
        while status := await self._keeper.next_status():
            self.lifecycle.on_status(status, clock.now())
            if status["end"]:
                break
            if self._feeder:
                self._feeder.on_status(status["wants_input"])
            self._node.watchdog.on_status(self._keeper, status["paused"])
            if status["paused"]:
                log.warning("paused a rank, as its lease has lapsed", rank=self._task.key)
        return status

    def _start_helpers(self) -> None:
        self._start_helper(self._shipper.follow())
        if listener := self._keeper.task_listener:
            self._start_helper(task_socket.serve(listener, self._task.key, self._answer))
        if self._record.is_replica:
            self._start_helper(self._check_health())

    def _start_helper(self, work: Coroutine[None, None, None]) -> None:
        self._helpers.append(self._node.group.create_task(work))

    async def _answer(self, request: task_socket.TaskRequest) -> Message:
        node, task = self._node, self._task
        if request.verb == "checkpoint":
            await self._files.commit(request.id)
            return api.Done()
        if self._record.has_idle_peers:
            cause = "with --launch first only one rank runs the command"
            raise VoleryError("invalid", f"{cause}, so there is no group to join")
        if gang := self._record.gang:
            return gang.model_copy(update={"departed": node.core.departed(task.key)})
        return launchers.gang_of_one(task, 0, node.settings)

    async def _check_health(self) -> None:
        def report(healthy: bool) -> None:
            self._node.core.on_health(self._task.key, healthy, clock.now())
            self._node.wakeup.set()

        if not (check := self._record.health_check):
            return report(True)
        checks = HealthChecks(self._node.pool, self._node.settings)
        self._health_failure = await checks.watch_replica(check, self._keeper, self._spec, report)
        return self._keeper.send(protocol.STOP, Cause.UNHEALTHY.value)

    async def _exit(self, end: RankEnd, *, has_files: bool = True) -> None:
        """Stop the helper tasks and free the ports, then tell the lifecycle of the exit."""
        self._node.streams.on_rank_ended(self._task.key)
        for helper in self._helpers:
            helper.cancel()
        if self._helpers:
            await asyncio.wait(self._helpers)
        self._files.stop_awaiting_gang()
        rules = self._keeper.spec and self._record.result_rules
        self._node.pool.cleaner.on_exit(self._keeper, has_named_results=bool(rules and rules.named))
        self._node.watchdog.drop(self._keeper)
        self._ports.close()
        self.lifecycle.on_exited(end, clock.now(), has_files=has_files)

    # After the exit.

    def store_files(self, task: Assignment, end: RankEnd, batch_index: int | None) -> None:
        async def store() -> None:
            waiting = _WaitingFiles(self._node, self.lifecycle, self._keeper, task.key)
            if batch_index is None:
                final = await self._store_own_files(end, waiting)
            else:
                final, shipper = end, OutputShipper(self._node, task, self._keeper, batch_index)
                await shipper.finish(partial(waiting.report, STORE_IS_AWAY))
            self.lifecycle.on_stored(task.key, final, clock.now())

        self._node.group.create_task(store())

    def stop_storing(self) -> None:
        if self._storing:
            self._storing.reschedule(0)

    def release(self) -> None:
        async def release() -> None:
            await self._files.stop_shipping()
            await self._node.pool.release(self._keeper)
            await self._files.release()

        self._node.group.create_task(release())

    async def _store_own_files(self, end: RankEnd, waiting: Waiting) -> RankEnd:
        if self.lifecycle.is_discarded:  # It was superseded, but its output may say why.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_OUTPUT_S):
                    if end.output_bytes:
                        await self._shipper.finish()
            return end
        try:
            async with asyncio.timeout(None) as self._storing:
                if end.output_bytes or end.cause is Cause.LOST or self._keeper.has_vanished:
                    await self._shipper.finish(partial(waiting.report, STORE_IS_AWAY))
                return await self._files.finish(end, waiting)
        except TimeoutError:
            self._keeper.is_reusable = False
            return end
        finally:
            self._storing = None


@dataclass
class _WaitingFiles:
    """Implements `storing.Waiting` for one exited task."""

    node: NodeContext
    lifecycle: RankLifecycle
    keeper: KeeperHandle
    key: str
    has_waited: bool = False

    @property
    def is_evicted(self) -> bool:
        return self.node.core.is_evicting

    def report(self, why: str, *, has_results: bool = False) -> None:
        self.lifecycle.on_waiting(self.key, as_detail(why), clock.now(), has_results=has_results)

    def may_wait_for_room(self) -> bool:
        """Return False if the task cannot complete anyway, or if other work would pay for the wait.

        Free disk counts only at the start, so that another job's use of it cannot end a wait.
        """
        node = self.node
        if node.pool.cleaner.blocks_other_users(self.keeper) or not node.core.may_wait(self.key):
            return False
        free = node.stager.disk.free_or_cached(self.keeper.folder)
        self.has_waited = self.has_waited or free >= 2 * node.settings.min_free_disk
        return self.has_waited

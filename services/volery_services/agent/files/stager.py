"""The runner's one interface to a rank's files: its inputs, checkpoints and results."""

import asyncio
import contextlib
import dataclasses
import errno
import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import ConfigDict, Field, ValidationError

from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.link import StoreLink
from volery.messages import verbs
from volery.messages.files import AboutTask, BlobKind, checkpoint_folder
from volery.messages.protocol import (
    CACHED_DIGESTS,
    ENTRY_CHARACTERS,
    Assignment,
    Cause,
    JobDescriptor,
    RankEnd,
)
from volery.messages.stored_job import StoredJob
from volery.transport.bus import Bus
from volery.wire import Message, encode
from volery_services.agent import layout
from volery_services.agent.files import checkpoints, results, saving, scripts, snapshots
from volery_services.agent.files.activity import Activity
from volery_services.agent.files.cache import Cache
from volery_services.agent.files.checkpoints import on_shared_fs
from volery_services.agent.files.disk import Disk
from volery_services.agent.files.inputs import FailedInstalls, InputFetcher, LineReader
from volery_services.agent.files.outbox import Outbox, Sender
from volery_services.agent.files.saving import with_note
from volery_services.agent.files.storing import ResultsUpload, Waiting
from volery_services.agent.isolation.tenant import AGENT
from volery_services.agent.keeper.launch import ResourceLimits
from volery_services.agent.node import unstored
from volery_services.agent.pool.keeper_handle import open_privately
from volery_services.agent.pool.keeper_pool import KeeperPool
from volery_services.agent.settings import AgentSettings

_STORE_TIMEOUT_S = 86_400.0
"""A rank outwaits any outage that the cluster itself survives. A cancel ends the wait sooner."""
_UPLOAD_TIMEOUT_S = 10.0
_CLEANUP_TIMEOUT_S = 3.0
_RECONNECT_S = 0.5
_NOT_WRITTEN = "its folder could not be written"


class Staged(NamedTuple):
    env: dict[str, str]
    path: list[str]
    """The folders to put first on the rank's PATH."""
    entry: str | None
    """The task's line, if the job's lines are in the store."""
    script: scripts.Script | None
    has_restored_changes: bool
    """Whether its checkpoint held files from an earlier attempt's scratch folder."""


class StagingError(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.end = RankEnd(cause=cause, detail=saving.as_detail(detail))


class _RankState(Message):
    """The state of a `RankFiles`. It is also saved in the keeper's folder, for a later agent."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = 1
    job: int = 0
    entry: str | None = None
    cached: list[str] = []
    shared_folder: Path | None = Field(default=None, alias="shelf")
    """The shared folder for the task's checkpoints, or None if they go to the store."""
    commits_count: bool = True
    """Whether this rank's commits are saved, which `checkpoint_by` decides."""
    commits_alone: bool = False
    """Whether its commits count without those of its gang's other ranks."""
    commits: int = 0
    last_call: str = ""
    script_copy: str | None = None
    lacks_results: bool = False
    """Whether the checkpoint that it resumed from was saved without some results."""
    unstored_end: RankEnd | None = None
    """The end of a rank whose results were set aside, so that a later agent reports the same."""


_NO_STATE = _RankState()


class Stager:
    """Holds what all ranks' files share: the cache, and a connection to the store."""

    def __init__(self, bus: Bus, settings: AgentSettings, cache: Cache, pool: KeeperPool) -> None:
        self.cache = cache
        self.pool = pool
        self.disk = Disk(cache, settings.min_free_disk)
        self.lines = LineReader()
        self.failed_installs: FailedInstalls = {}
        self._credential = bus.credential
        self._node = settings.name
        self._node_link: StoreLink | None = None
        self._connecting = asyncio.Lock()

    @property
    def cached(self) -> tuple[str, ...]:
        """The digests of the most recently used sent files that this node has cached."""
        keys = (key.split("/") for key in self.cache.latest_first())
        sent = [name for kind, *_, name in keys if kind == BlobKind.SENT]
        return tuple(sorted(set(sent[:CACHED_DIGESTS])))

    async def link(self, task: Assignment, timeout_s: float = _STORE_TIMEOUT_S) -> StoreLink:
        """Return a store client on a second connection, so heartbeats never wait for chunks."""
        async with self._connecting:
            while not self._node_link:
                try:
                    bus = await Bus.connect(self._credential, "files")
                except VoleryError:
                    await asyncio.sleep(_RECONNECT_S)
                else:
                    self._node_link = StoreLink.of_node(bus, _STORE_TIMEOUT_S, self._node)
        link = self._node_link.for_rank(task.token, task.rank)
        return dataclasses.replace(link, retry_for_s=timeout_s)

    async def close(self) -> None:
        if self._node_link:
            await self._node_link.bus.close()


class Runner(Sender, Protocol):
    def show_activity(self, text: str) -> None: ...


class RankFiles:
    """Manages the files of one rank in its keeper's `folder`, with the rights of `tenant`."""

    def __init__(self, stager: Stager, task: Assignment, folder: Path, runner: Runner) -> None:
        self.task = task
        self.tenant = AGENT
        self.rules: results.ResultRules | None = None
        self.in_gang = False
        self._runner = runner
        self._activity = Activity(runner.show_activity)
        self._outbox: Outbox | None = None
        self._stager = stager
        self._folder = folder
        self._state = _NO_STATE
        self._committing = asyncio.Lock()

    async def prepare(self, job: JobDescriptor, start: str, limits: ResourceLimits) -> Staged:
        """Fetch all that the rank needs to start in `start`. Raise `StagingError` on failure."""
        task, folder, spec, entry = self.task, self._folder, job.spec, None
        link = await self._link()
        if lines := spec.stored_lines:
            async with self._step("its line could not be read"):
                entry = await self._stager.lines.line(link, job.user, lines.digest, task.task)
        self._state = _initial_state(task, job, entry)
        wanted = {layout.VENV: spec.packages is not None, layout.PARENTS: task.inherits}
        async with self._step(_NOT_WRITTEN):
            for name, is_wanted in (*wanted.items(), (layout.CALL_SCRATCH, spec.calls)):
                if is_wanted:
                    self.tenant.make_folder(folder / name)
        with self.tenant.file_access():
            env, path = await self._fetch_inputs(link, job, limits)
            if (shared := spec.checkpoint_dir) and not await on_shared_fs(os.path.isdir, shared):
                raise StagingError(Cause.UNSTARTABLE, f"the node has no folder {shared}")
            script = await self._install_script(spec, start)
            if (spec.files or script) and not spec.no_results:
                async with self._step(_NOT_WRITTEN):
                    await saving.record_baseline(folder)
            restored = await self._restore(task.checkpoint) if task.checkpoint else set()
        async with self._step(_NOT_WRITTEN):
            cached = self._stager.cache.used_by(task.key)
            self._save_state(cached=cached, lacks_results=checkpoints.LEFT_OUT in restored)
        return Staged(env, path, entry, script, checkpoints.START_FOLDER in restored)

    def adopt(self) -> None:
        """Load the state that an earlier agent has saved, if it has saved any."""
        with contextlib.suppress(OSError, ValidationError):
            saved = (self._folder / layout.STAGING_STATE).read_bytes()
            self._state = _RankState.model_validate_json(saved)
            for key in self._state.cached:
                self._stager.cache.pin(key, self.task.key)
        if self._state.commits:
            self._open_outbox().recover(self._state.commits)

    async def commit(self, call: str) -> None:
        """Take a checkpoint. A failed call uses up a number too, so that ranks stay in step."""
        async with self._committing:
            with saving.as_volery_error(), self.tenant.file_access():
                if call != self._state.last_call:
                    self._save_state(commits=self._state.commits + 1, last_call=call)
                if self._state.commits_count:
                    lacks = self._state.lacks_results
                    take = partial(snapshots.save_live, self._folder, self.rules, lacks)
                    await self._open_outbox().commit(self._state.commits, take)

    async def finish(self, end: RankEnd, waiting: Waiting) -> RankEnd:
        """Store an exited rank's commits and results, and return its end with the outcome added."""
        await self._remove_script_copy()
        state, folder = self._state, self._folder
        if self._outbox and (note := await self._outbox.finish()):
            end = with_note(end, note)
        if state.unstored_end:
            end = self._set_aside(state.unstored_end)
        elif results.may_exist(folder, self.rules):
            link = await self._link(_UPLOAD_TIMEOUT_S)
            with (
                self.tenant.file_access(),
                self._activity.step("sending its results", is_quiet=True),
            ):
                end = await (upload := ResultsUpload(link, folder, self.rules, waiting)).run(end)
            if upload.has_unstored_files:
                end = self._set_aside(end)
        has_used_checkpoints = self.task.checkpoint or state.commits
        if not has_used_checkpoints and results.has_files(folder / layout.CHECKPOINT):
            end = with_note(end, "its checkpoint folder was never committed, and is not kept")
        if state.lacks_results:
            end = with_note(
                end, "it resumed without some files that its checkpoint had no room for"
            )
        if state.entry and (end.exit_code or end.cause is not Cause.EXIT):
            return end.model_copy(update={"entry": state.entry})
        return end

    async def stop_shipping(self) -> None:
        """Give up on the commits that still wait. Call it before the folder is cleared."""
        if self._outbox:
            await self._outbox.close()

    async def release(self) -> None:
        """Unpin the rank's cache entries, and delete what it no longer needs in shared folders."""
        task, state = self.task, self._state
        self._stager.cache.release(task.key)
        await self._remove_script_copy()
        if state.shared_folder:
            with contextlib.suppress(VoleryError, OSError), self.tenant.file_access():
                about = AboutTask(job=state.job, job_token=task.job_token, task=task.task)
                link = await self._stager.link(task, _CLEANUP_TIMEOUT_S)
                if (kept := (await link.ask(verbs.OUTCOME, about)).kept) is not None:
                    await on_shared_fs(checkpoints.remove_all_but, kept, state.shared_folder)

    async def _fetch_inputs(
        self, link: StoreLink, job: JobDescriptor, limits: ResourceLimits
    ) -> tuple[dict[str, str], list[str]]:
        """Fetch the inputs and install packages. Return their variables, and folders for PATH."""
        stager, folder, spec = self._stager, self._folder, job.spec
        fetcher, env, path = InputFetcher(stager.cache, link, self.task, job, self.tenant), {}, []
        async with self._step("its files could not be fetched"):
            if spec.files:
                await fetcher.copy_files(spec.files, spec.file_attributes, folder / layout.SCRATCH)
            if spec.calls:
                env["VOLERY_CALLS"] = str(await fetcher.sent(spec.calls))
                env["VOLERY_CALL_SCRATCH"] = str(folder / layout.CALL_SCRATCH)
        if spec.packages is not None:
            env["VIRTUAL_ENV"] = str(venv := folder / layout.VENV)
            async with self._step("its packages could not be installed"):
                path = await fetcher.install(venv, stager.failed_installs, stager.pool, limits)
        if self.task.inherits:
            env["VOLERY_PARENTS_DIR"] = str(parents := folder / layout.PARENTS)
            async with self._step("its parents' results could not be fetched"):
                await fetcher.fetch_parent_results(parents)
        return env, path

    async def _install_script(self, spec: StoredJob, start: str) -> scripts.Script | None:
        if not (spec.script and spec.script_path):
            return None
        async with self._step("its script could not be written"):
            script = await scripts.install(spec, start, self._folder, self.tenant, self.task.key)
            if script.hidden_copy:
                self._save_state(script_copy=script.hidden_copy)
        return script

    async def _remove_script_copy(self) -> None:
        if path := self._state.script_copy:
            with contextlib.suppress(OSError), self.tenant.file_access():
                await on_shared_fs(os.unlink, path)
            self._state = self._state.model_copy(update={"script_copy": None})

    async def _restore(self, ref: str) -> set[str]:
        async with self._step("its checkpoint could not be restored", Cause.BAD_CHECKPOINT):
            await self._checkpoints().restore(ref, self._folder / layout.CHECKPOINT)
            are_own = self._state.commits_count
            return await off_loop(checkpoints.restore_results, self._folder, are_own)

    async def _link(self, timeout_s: float = _STORE_TIMEOUT_S) -> StoreLink:
        link = await self._stager.link(self.task, timeout_s)
        return dataclasses.replace(link, progress=self._activity.on_progress)

    def _checkpoints(self) -> checkpoints.Checkpoints:
        if shared := self._state.shared_folder:
            return checkpoints.FolderCheckpoints(self._link, self.task, shared, self.tenant)
        return checkpoints.StoreCheckpoints(self._link, self.task)

    def _open_outbox(self) -> Outbox:
        self._outbox = self._outbox or Outbox(
            folder=self._folder / layout.OUTBOX,
            place=self._checkpoints(),
            in_gang=self.in_gang and not self._state.commits_alone,
            disk=self._stager.disk,
            activity=self._activity,
            sender=self._runner,
        )
        return self._outbox

    def _set_aside(self, end: RankEnd) -> RankEnd:
        """Keep unstored results on the node, and return the end with a note of where they are."""
        with contextlib.suppress(OSError):
            self._save_state(unstored_end=end)
        with_scratch = bool(self.rules and (self.rules.is_temporary or self.rules.keeps_changes))
        try:
            place = unstored.set_aside(self._folder, self.task, with_scratch=with_scratch)
        except OSError:
            return end
        return with_note(end, f"the files stay on the node in {place}")

    def _save_state(self, **changes: object) -> None:
        self._state = self._state.model_copy(update=changes)
        path = self._folder / layout.STAGING_STATE
        with open(draft := f"{path}.new", "wb", opener=open_privately) as file:
            file.write(encode(self._state))
        os.replace(draft, path)

    @contextlib.asynccontextmanager
    async def _step(self, failure: str, cause: Cause = Cause.UNSTARTABLE) -> AsyncIterator[None]:
        """Turn errors into `StagingError`. Store and disk faults count as lost, not as `cause`."""
        try:
            yield
        except VoleryError as error:
            cause = Cause.LOST if error.code in ("unavailable", "internal", "denied") else cause
            raise StagingError(cause, f"{failure}: {error}") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                await self._stager.cache.empty()
            cause = cause if error.errno == errno.ENAMETOOLONG else Cause.LOST
            raise StagingError(cause, f"{failure}: {error.strerror}") from None


def _initial_state(task: Assignment, job: JobDescriptor, entry: str | None) -> _RankState:
    shared = job.spec.checkpoint_dir
    return _RankState(
        job=job.id,
        entry=entry and entry[:ENTRY_CHARACTERS],
        shared_folder=Path(checkpoint_folder(shared, job.id, job.token, task.task))
        if shared
        else None,
        commits_count=task.rank < job.spec.committing_ranks,
        commits_alone=job.spec.committing_ranks == 1,
    )

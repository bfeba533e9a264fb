"""The runner's one interface to a rank's files: inputs, checkpoints and results.

Throughout, `folder` is the folder of the rank's keeper.
"""

import asyncio
import contextlib
import dataclasses
import errno
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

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
from volery_services.agent.files import checkpoints, results, saving, scripts, unstored
from volery_services.agent.files.cache import Cache
from volery_services.agent.files.checkpoints import on_shared_fs
from volery_services.agent.files.inputs import FailedInstalls, InputFetcher, LineReader
from volery_services.agent.files.storing import ResultsUpload, Waiting
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.keeper.launch import ResourceLimits
from volery_services.agent.layout import (
    CALL_SCRATCH,
    CHECKPOINT,
    PARENTS,
    SCRATCH,
    STAGING_STATE,
    VENV,
)
from volery_services.agent.pool.keeper_handle import open_privately
from volery_services.agent.pool.keeper_pool import KeeperPool

_STORE_TIMEOUT_S = 600.0
_UPLOAD_TIMEOUT_S = 10.0
_CLEANUP_TIMEOUT_S = 3.0
_RECONNECT_S = 0.5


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
    """The stager's state for one rank. It is also saved in the rank's folder, for a later agent."""

    format: int = 1
    job: int = 0
    entry: str | None = None
    cached: list[str] = []
    shelf: Path | None = None
    """The shared folder for the task's checkpoints, or None if they go to the store."""
    commits_count: bool = True
    commits: int = 0
    last_call: str = ""
    script_copy: str | None = None
    lacks_results: bool = False
    """Its checkpoint was saved without some of its results."""
    unstored_end: RankEnd | None = None
    """The end of a rank whose results were set aside, so that a later agent reports the same."""


class Stager:
    def __init__(self, bus: Bus, node: str, cache: Cache, pool: KeeperPool) -> None:
        self._credential = bus.credential
        self._node = node
        self._cache = cache
        self._pool = pool
        self._lines = LineReader()
        self._failed_installs: FailedInstalls = {}
        self._states: dict[str, _RankState] = {}
        self._commits: dict[str, asyncio.Lock] = {}
        self._node_link: StoreLink | None = None
        self._connecting = asyncio.Lock()

    @property
    def cached(self) -> tuple[str, ...]:
        """The digests of the most recently used sent files that this node has cached."""
        keys = (key.split("/") for key in self._cache.latest_first())
        sent = [name for kind, *_, name in keys if kind == BlobKind.SENT]
        return tuple(sorted(set(sent[:CACHED_DIGESTS])))

    async def close(self) -> None:
        if self._node_link:
            await self._node_link.bus.close()

    async def prepare(
        self,
        assignment: Assignment,
        job: JobDescriptor,
        folder: Path,
        start: str,
        tenant: Tenant,
        rank_limits: ResourceLimits,
    ) -> Staged:
        """Fetch all that the rank needs to start in `start`. Raise `StagingError` on failure."""
        link, spec, entry = await self.link(assignment), job.spec, None
        if lines := spec.stored_lines:
            async with self._step("its line could not be read"):
                entry = await self._lines.line(link, job.user, lines.digest, assignment.task)
        self._states[assignment.key] = state = _initial_state(assignment, job, entry)
        wanted = {
            VENV: spec.packages is not None,
            PARENTS: assignment.inherits,
            CALL_SCRATCH: spec.calls,
        }
        async with self._step("its folder could not be written"):
            for name in filter(wanted.get, wanted):
                tenant.make_folder(folder / name)
        with tenant.file_access():
            fetcher = InputFetcher(self._cache, link, assignment, job, tenant)
            env, path = await self._fetch_inputs(fetcher, spec, assignment, folder, rank_limits)
            if (shared := spec.checkpoint_dir) and not await on_shared_fs(os.path.isdir, shared):
                raise StagingError(Cause.UNSTARTABLE, f"the node has no folder {shared}")
            script = await self._install_script(spec, assignment, folder, start, tenant)
            if (spec.files or script) and not spec.no_results:
                async with self._step("its folder could not be written"):
                    await saving.record_baseline(folder)
            restored: set[str] = set()
            if ref := assignment.checkpoint:
                async with self._step("its checkpoint could not be restored", Cause.BAD_CHECKPOINT):
                    await _checkpoints_of(link, assignment, state).restore(ref, folder / CHECKPOINT)
                    restored = await off_loop(
                        checkpoints.restore_results, folder, state.commits_count
                    )
        async with self._step("its folder could not be written"):
            cached, lacks = self._cache.used_by(assignment.key), checkpoints.LEFT_OUT in restored
            self._save_state(assignment, folder, cached=cached, lacks_results=lacks)
        return Staged(env, path, entry, script, checkpoints.START_FOLDER in restored)

    def adopt(self, assignment: Assignment, folder: Path) -> None:
        with contextlib.suppress(OSError, ValidationError):
            state = _RankState.model_validate_json((folder / STAGING_STATE).read_bytes())
            self._states[assignment.key] = state
            for key in state.cached:
                self._cache.pin(key, assignment.key)

    async def commit(
        self,
        assignment: Assignment,
        folder: Path,
        tenant: Tenant,
        rules: results.ResultRules | None,
        call: str,
    ) -> None:
        """Save a checkpoint. A failed call uses up a number too, so that ranks stay in step."""
        async with self._commits.setdefault(assignment.key, asyncio.Lock()):
            state = self._states.get(assignment.key) or _RankState()
            with saving.as_volery_error(), tenant.file_access():
                if call != state.last_call:
                    state = self._save_state(
                        assignment, folder, commits=state.commits + 1, last_call=call
                    )
                if state.commits_count:
                    place = _checkpoints_of(await self.link(assignment), assignment, state)
                    await saving.save_checkpoint(
                        place, state.commits, folder, rules, state.lacks_results
                    )

    async def finish(
        self,
        assignment: Assignment,
        folder: Path,
        tenant: Tenant,
        rules: results.ResultRules | None,
        end: RankEnd,
        waiting: Waiting,
    ) -> RankEnd:
        """Store an exited rank's results, and return its end with the outcome added."""
        state = self._states.get(assignment.key)
        if state and state.script_copy:
            with tenant.file_access():
                await scripts.remove_hidden_copy(state.script_copy)
            self._states[assignment.key] = state.model_copy(update={"script_copy": None})
        if state and state.unstored_end:
            end = self._set_aside(assignment, folder, rules, state.unstored_end)
        elif results.may_exist(folder, rules):
            link = dataclasses.replace(await self.link(assignment), patience_s=_UPLOAD_TIMEOUT_S)
            with tenant.file_access():
                end = await (upload := ResultsUpload(link, folder, rules, waiting)).run(end)
            if upload.has_unstored_files:
                end = self._set_aside(assignment, folder, rules, end)
        has_used_checkpoints = assignment.checkpoint or (state and state.commits)
        if not has_used_checkpoints and results.has_files(folder / CHECKPOINT):
            end = saving.with_note(
                end, "its checkpoint folder was never committed, and is not kept"
            )
        if state and state.lacks_results:
            end = saving.with_note(
                end, "it resumed without some files that its checkpoint had no room for"
            )
        if state and state.entry and (end.exit_code or end.cause is not Cause.EXIT):
            return end.model_copy(update={"entry": state.entry})
        return end

    async def release(self, assignment: Assignment, tenant: Tenant) -> None:
        self._cache.release(assignment.key)
        self._commits.pop(assignment.key, None)
        if not (state := self._states.pop(assignment.key, None)):
            return
        with contextlib.suppress(VoleryError, OSError), tenant.file_access():
            if state.script_copy:
                await scripts.remove_hidden_copy(state.script_copy)
            if state.shelf:
                task = AboutTask(
                    job=state.job, job_token=assignment.job_token, task=assignment.task
                )
                link = dataclasses.replace(
                    await self.link(assignment), patience_s=_CLEANUP_TIMEOUT_S
                )
                if (kept := (await link.ask(verbs.OUTCOME, task)).kept) is not None:
                    await on_shared_fs(checkpoints.remove_all_but, kept, state.shelf)

    def _set_aside(
        self, assignment: Assignment, folder: Path, rules: results.ResultRules | None, end: RankEnd
    ) -> RankEnd:
        """Keep unstored results on the node, and return the end with a note of where they are."""
        with contextlib.suppress(OSError):
            self._save_state(assignment, folder, unstored_end=end)
        with_scratch = bool(rules and (rules.is_temporary or rules.keeps_changes))
        try:
            place = unstored.set_aside(folder, assignment, with_scratch=with_scratch)
        except OSError:
            return end
        return saving.with_note(end, f"the files stay on the node in {place}")

    async def _install_script(
        self, spec: StoredJob, assignment: Assignment, folder: Path, start: str, tenant: Tenant
    ) -> scripts.Script | None:
        if not (spec.script and spec.script_path):
            return None
        async with self._step("its script could not be written"):
            script = await scripts.install(spec, start, folder, tenant, assignment.key)
            if script.hidden_copy:
                self._save_state(assignment, folder, script_copy=script.hidden_copy)
        return script

    async def _fetch_inputs(
        self,
        fetcher: InputFetcher,
        spec: StoredJob,
        assignment: Assignment,
        folder: Path,
        rank_limits: ResourceLimits,
    ) -> tuple[dict[str, str], list[str]]:
        env, path = {}, []
        async with self._step("its files could not be fetched"):
            if spec.files:
                await fetcher.copy_files(spec.files, spec.file_attributes, folder / SCRATCH)
            if spec.calls:
                env["VOLERY_CALLS"] = str(await fetcher.sent(spec.calls))
                env["VOLERY_CALL_SCRATCH"] = str(folder / CALL_SCRATCH)
        if spec.packages is not None:
            async with self._step("its packages could not be installed"):
                path = await fetcher.install(
                    folder / VENV, self._failed_installs, self._pool, rank_limits
                )
            env["VIRTUAL_ENV"] = str(folder / VENV)
        if assignment.inherits:
            async with self._step("its parents' results could not be fetched"):
                await fetcher.fetch_parent_results(folder / PARENTS)
            env["VOLERY_PARENTS_DIR"] = str(folder / PARENTS)
        return env, path

    async def link(self, assignment: Assignment) -> StoreLink:
        """Return a store client on a second connection, so heartbeats never wait for chunks."""
        async with self._connecting:
            while not self._node_link:
                try:
                    bus = await Bus.connect(self._credential, "files")
                except VoleryError:
                    await asyncio.sleep(_RECONNECT_S)
                else:
                    self._node_link = StoreLink.of_node(bus, _STORE_TIMEOUT_S, self._node)
        return self._node_link.for_rank(assignment.token, assignment.rank)

    def _save_state(self, assignment: Assignment, folder: Path, **changes: object) -> _RankState:
        state = (self._states.get(assignment.key) or _RankState()).model_copy(update=changes)
        self._states[assignment.key] = state
        with open(draft := folder / f"{STAGING_STATE}.new", "wb", opener=open_privately) as file:
            file.write(encode(state))
        draft.replace(folder / STAGING_STATE)
        return state

    @contextlib.asynccontextmanager
    async def _step(self, failure: str, cause: Cause = Cause.UNSTARTABLE) -> AsyncIterator[None]:
        """Turn errors into `StagingError`. Store and disk faults count as lost, not as `cause`."""
        try:
            yield
        except VoleryError as error:
            cause = Cause.LOST if error.code in saving.CLUSTER_FAULTS else cause
            raise StagingError(cause, f"{failure}: {error}") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                await self._cache.empty()
            cause = cause if error.errno == errno.ENAMETOOLONG else Cause.LOST
            raise StagingError(cause, f"{failure}: {error.strerror}") from None


def _initial_state(assignment: Assignment, job: JobDescriptor, entry: str | None) -> _RankState:
    spec, task = job.spec, assignment.task
    shared = spec.checkpoint_dir
    return _RankState(
        job=job.id,
        entry=entry and entry[:ENTRY_CHARACTERS],
        shelf=Path(checkpoint_folder(shared, job.id, job.token, task)) if shared else None,
        commits_count=assignment.rank < spec.committing_ranks,
    )


def _checkpoints_of(
    link: StoreLink, assignment: Assignment, state: _RankState
) -> checkpoints.StoreCheckpoints | checkpoints.FolderCheckpoints:
    if state.shelf:
        return checkpoints.FolderCheckpoints(link, assignment, state.shelf)
    return checkpoints.StoreCheckpoints(link, assignment)

"""The runner's one interface to a rank's files: its inputs, checkpoints and results."""

import asyncio
import contextlib
import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import Protocol

from pydantic import ConfigDict, Field, ValidationError

from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.link import StoreLink
from volery.messages import verbs
from volery.messages.files import AboutTask, checkpoint_folder
from volery.messages.protocol import (
    ENTRY_CHARACTERS,
    Assignment,
    Cause,
    JobDescriptor,
    RankEnd,
)
from volery.messages.stored_job import StoredJob
from volery.wire import Message, encode
from volery_services.agent import layout
from volery_services.agent.files import checkpoints, results, room, saving, scripts, snapshots
from volery_services.agent.files.activity import Activity
from volery_services.agent.files.checkpoints import on_shared_fs
from volery_services.agent.files.disk import Claim
from volery_services.agent.files.inputs import InputFetcher
from volery_services.agent.files.outbox import Outbox, Sender
from volery_services.agent.files.preparation import (
    NOT_RESTORED,
    NOT_WRITTEN,
    Preparation,
    StagingError,
    failing_as,
)
from volery_services.agent.files.saving import with_note
from volery_services.agent.files.stager import STORE_TIMEOUT_S, Staged, Stager
from volery_services.agent.files.storing import ResultsUpload, Waiting
from volery_services.agent.isolation.tenant import AGENT
from volery_services.agent.keeper.launch import ResourceLimits
from volery_services.agent.node import unstored
from volery_services.agent.pool.keeper_handle import open_privately

_UPLOAD_TIMEOUT_S = 10.0
_CLEANUP_TIMEOUT_S = 3.0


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
        self._claim: Claim | None = None
        self._stager = stager
        self._folder = folder
        self._state = _NO_STATE
        self._committing = asyncio.Lock()

    async def prepare(self, job: JobDescriptor, start: str, limits: ResourceLimits) -> Staged:
        """Fetch all that the rank needs to start in `start`. Raise `StagingError` on failure."""
        task, folder, spec = self.task, self._folder, job.spec
        link = await self._link()
        with failing_as(
            "its row could not be read" if spec.columns else "its line could not be read"
        ):
            values = await self._stager.lines.values(link, job, task.task)
        self._state = _initial_state(task, job, values.summary if spec.stored_lines else None)
        wanted = {layout.VENV: spec.has_environment, layout.PARENTS: task.inherits}
        with failing_as(NOT_WRITTEN):
            for name, is_wanted in (*wanted.items(), (layout.CALL_SCRATCH, spec.calls)):
                if is_wanted:
                    self.tenant.make_folder(folder / name)
        gang = room.Gang(job.id, task.task, task.attempt) if spec.rank_count > 1 else None
        self._claim = claim = Claim(task.key, folder, gang)
        if gang:
            self._stager.disk.unstarted.add(claim)
        with self.tenant.file_access():
            if (shared := spec.checkpoint_dir) and not await on_shared_fs(os.path.isdir, shared):
                raise StagingError(Cause.UNSTARTABLE, f"the node has no folder {shared}")
            stager, place, restored = self._stager, self._checkpoints(), set[str]()
            fetcher = InputFetcher(stager.cache, link, task, job, self.tenant, stager.disk, claim)
            preparation = Preparation(stager, fetcher, place, self._activity, limits)
            env, path = await preparation.run()
            script = await self._install_script(spec, start)
            if (spec.brings_files or script) and not spec.no_results:
                with failing_as(NOT_WRITTEN):
                    await saving.record_baseline(folder)
            if task.checkpoint:
                with failing_as(NOT_RESTORED, Cause.BAD_CHECKPOINT):
                    are_own = self._state.commits_count
                    restored = await off_loop(checkpoints.restore_results, folder, are_own)
        with failing_as(NOT_WRITTEN):
            cached = self._stager.cache.used_by(task.key)
            self._save_state(cached=cached, lacks_results=checkpoints.LEFT_OUT in restored)
        cache = self._stager.cache.folder_for(self.tenant) if task.inherits else None
        has_changes = checkpoints.START_FOLDER in restored
        return Staged(env, path, values, script, has_changes, preparation.image, cache)

    def stop_awaiting_gang(self) -> None:
        """Note that the rank's room will come free without the help of its gang's other ranks."""
        if self._claim:
            self._stager.disk.unstarted.discard(self._claim)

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
        self._activity.repeat()  # The rest of its output has just been sent.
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

    async def _install_script(self, spec: StoredJob, start: str) -> scripts.Script | None:
        if not (spec.script and spec.script_path):
            return None
        with failing_as("its script could not be written"):
            script = await scripts.install(spec, start, self._folder, self.tenant, self.task.key)
            if script.hidden_copy:
                self._save_state(script_copy=script.hidden_copy)
        return script

    async def _remove_script_copy(self) -> None:
        if path := self._state.script_copy:
            with contextlib.suppress(OSError), self.tenant.file_access():
                await on_shared_fs(os.unlink, path)
            self._state = self._state.model_copy(update={"script_copy": None})

    async def _link(self, timeout_s: float = STORE_TIMEOUT_S) -> StoreLink:
        link = await self._stager.link(self.task, timeout_s)
        self._activity.obstacle = lambda: link.bucket.trouble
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

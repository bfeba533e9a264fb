"""All that the agent asks about files. `folder` is always that of the rank's keeper."""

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
from volery_services.agent.files import checkpoints, results, saving, unstored
from volery_services.agent.files.cache import Cache
from volery_services.agent.files.checkpoints import on_share
from volery_services.agent.files.inputs import FailedInstalls, Supplies
from volery_services.agent.files.line_lists import Entries
from volery_services.agent.files.storing import ResultsUpload, Waiting
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.launch import scripts
from volery_services.agent.pool.helper_commands import Share
from volery_services.agent.pool.keeper_handle import open_privately
from volery_services.agent.pool.keeper_pool import Pool
from volery_services.agent.pool.layout import CALL_SCRATCH, CHECKPOINT, NOTE, PARENTS, SCRATCH, VENV

_PATIENCE_S = 600.0
_TELL_AFTER_S = 10.0
_TIDY_S = 3.0
_REDIAL_S = 0.5


class Prepared(NamedTuple):
    env: dict[str, str]
    path: list[str]
    """Folders that go ahead of the rest of PATH."""
    entry: str | None
    """The task's line, if the job's lines are in the store."""
    script: scripts.Script | None
    has_restored_changes: bool
    """Its checkpoint held files from an earlier attempt's scratch folder."""


class Unprepared(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.end = RankEnd(cause=cause, detail=saving.fitted(detail))


class _Note(Message):
    """What is known of a rank. It lies in the rank's folder too, for a later agent."""

    format: int = 1
    job: int = 0
    entry: str | None = None
    cached: list[str] = []
    shelf: Path | None = None
    """Where the task's checkpoints go, if not to the store."""
    commits_count: bool = True
    commits: int = 0
    last_call: str = ""
    script_copy: str | None = None
    lacks_results: bool = False
    """Its checkpoint was saved without some of its results."""
    unstored_end: RankEnd | None = None
    """The end of a rank whose results were set aside, so that a later agent reports the same."""


class Porter:
    def __init__(self, bus: Bus, node: str, cache: Cache, pool: Pool) -> None:
        self._credential = bus.credential
        self._node = node
        self._cache = cache
        self._pool = pool
        self._entries = Entries()
        self._failed_installs: FailedInstalls = {}
        self._notes: dict[str, _Note] = {}
        self._commits: dict[str, asyncio.Lock] = {}
        self._node_link: StoreLink | None = None
        self._connecting = asyncio.Lock()

    @property
    def cached(self) -> tuple[str, ...]:
        keys = (key.split("/") for key in self._cache.latest_first())
        sent = [name for kind, *_, name in keys if kind == BlobKind.SENT]
        return tuple(sorted(set(sent[:CACHED_DIGESTS])))

    async def close(self) -> None:
        if self._node_link:
            await self._node_link.bus.close()

    async def prepare(
        self,
        assignment: Assignment,
        brief: JobDescriptor,
        folder: Path,
        start: str,
        tenant: Tenant,
        share: Share,
    ) -> Prepared:
        """Lay out all that the rank needs to start in `start`. Raises `Unprepared`."""
        link, spec, entry = await self.link(assignment), brief.spec, None
        if lines := spec.stored_lines:
            async with self._doing("its line could not be read"):
                entry = await self._entries.line(link, brief.user, lines.digest, assignment.task)
        self._notes[assignment.key] = note = _first_note(assignment, brief, entry)
        wanted = {
            VENV: spec.packages is not None,
            PARENTS: assignment.inherits,
            CALL_SCRATCH: spec.calls,
        }
        async with self._doing("its folder could not be written"):
            for name in filter(wanted.get, wanted):
                tenant.make_folder(folder / name)
        with tenant.at_work():
            supplies = Supplies(self._cache, link, assignment, brief, tenant)
            env, path = await self._supply(supplies, spec, assignment, folder, share)
            if (shared := spec.checkpoint_dir) and not await on_share(os.path.isdir, shared):
                raise Unprepared(Cause.UNSTARTABLE, f"the node has no folder {shared}")
            script = await self._install_script(spec, assignment, folder, start, tenant)
            if (spec.files or script) and not spec.no_results:
                async with self._doing("its folder could not be written"):
                    await saving.record_baseline(folder)
            restored: set[str] = set()
            if ref := assignment.checkpoint:
                async with self._doing(
                    "its checkpoint could not be restored", Cause.BAD_CHECKPOINT
                ):
                    await _place_of(link, assignment, note).restore(ref, folder / CHECKPOINT)
                    restored = await off_loop(
                        checkpoints.put_results_back, folder, note.commits_count
                    )
        async with self._doing("its folder could not be written"):
            cached, lacks = self._cache.used_by(assignment.key), checkpoints.LEFT_OUT in restored
            self._note(assignment, folder, cached=cached, lacks_results=lacks)
        return Prepared(env, path, entry, script, checkpoints.START_FOLDER in restored)

    def adopt(self, assignment: Assignment, folder: Path) -> None:
        with contextlib.suppress(OSError, ValidationError):
            note = _Note.model_validate_json((folder / NOTE).read_bytes())
            self._notes[assignment.key] = note
            for key in note.cached:
                self._cache.pin(key, assignment.key)

    async def commit(
        self,
        assignment: Assignment,
        folder: Path,
        tenant: Tenant,
        rules: results.Rules | None,
        call: str,
    ) -> None:
        """A call takes a number even if it fails, so that the ranks' numbers stay in step."""
        async with self._commits.setdefault(assignment.key, asyncio.Lock()):
            note = self._notes.get(assignment.key) or _Note()
            with saving.as_refusal(), tenant.at_work():
                if call != note.last_call:
                    note = self._note(assignment, folder, commits=note.commits + 1, last_call=call)
                if note.commits_count:
                    place = _place_of(await self.link(assignment), assignment, note)
                    await saving.save_checkpoint(
                        place, note.commits, folder, rules, note.lacks_results
                    )

    async def finish(
        self,
        assignment: Assignment,
        folder: Path,
        tenant: Tenant,
        rules: results.Rules | None,
        end: RankEnd,
        waiting: Waiting,
    ) -> RankEnd:
        """Store the results of a rank whose processes are gone, and say so in its end."""
        note = self._notes.get(assignment.key)
        if note and note.script_copy:
            with tenant.at_work():
                await scripts.remove_hidden_copy(note.script_copy)
            self._notes[assignment.key] = note.model_copy(update={"script_copy": None})
        if note and note.unstored_end:
            end = self._set_aside(assignment, folder, rules, note.unstored_end)
        elif results.may_exist(folder, rules):
            link = dataclasses.replace(await self.link(assignment), patience_s=_TELL_AFTER_S)
            with tenant.at_work():
                end = await (upload := ResultsUpload(link, folder, rules, waiting)).run(end)
            if upload.has_unstored_files:
                end = self._set_aside(assignment, folder, rules, end)
        has_used_checkpoints = assignment.checkpoint or (note and note.commits)
        if not has_used_checkpoints and results.has_anything(folder / CHECKPOINT):
            end = saving.with_note(
                end, "its checkpoint folder was never committed, and is not kept"
            )
        if note and note.lacks_results:
            end = saving.with_note(
                end, "it resumed without some files that its checkpoint had no room for"
            )
        if note and note.entry and (end.exit_code or end.cause is not Cause.EXIT):
            return end.model_copy(update={"entry": note.entry})
        return end

    async def release(self, assignment: Assignment, tenant: Tenant) -> None:
        self._cache.release(assignment.key)
        self._commits.pop(assignment.key, None)
        if not (note := self._notes.pop(assignment.key, None)):
            return
        with contextlib.suppress(VoleryError, OSError), tenant.at_work():
            if note.script_copy:
                await scripts.remove_hidden_copy(note.script_copy)
            if note.shelf:
                task = AboutTask(job=note.job, job_token=assignment.job_token, task=assignment.task)
                link = dataclasses.replace(await self.link(assignment), patience_s=_TIDY_S)
                if (kept := (await link.ask(verbs.OUTCOME, task)).kept) is not None:
                    await on_share(checkpoints.remove_all_but, kept, note.shelf)

    def _set_aside(
        self, assignment: Assignment, folder: Path, rules: results.Rules | None, end: RankEnd
    ) -> RankEnd:
        """Return the end with a note that says where the files are."""
        with contextlib.suppress(OSError):
            self._note(assignment, folder, unstored_end=end)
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
        async with self._doing("its script could not be written"):
            script = await scripts.install(spec, start, folder, tenant, assignment.key)
            if script.hidden_copy:
                self._note(assignment, folder, script_copy=script.hidden_copy)
        return script

    async def _supply(
        self,
        supplies: Supplies,
        spec: StoredJob,
        assignment: Assignment,
        folder: Path,
        share: Share,
    ) -> tuple[dict[str, str], list[str]]:
        env, path = {}, []
        async with self._doing("its files could not be fetched"):
            if spec.files:
                await supplies.copy_files(spec.files, spec.file_attributes, folder / SCRATCH)
            if spec.calls:
                env["VOLERY_CALLS"] = str(await supplies.sent(spec.calls))
                env["VOLERY_CALL_SCRATCH"] = str(folder / CALL_SCRATCH)
        if spec.packages is not None:
            async with self._doing("its packages could not be installed"):
                path = await supplies.install(
                    folder / VENV, self._failed_installs, self._pool, share
                )
            env["VIRTUAL_ENV"] = str(folder / VENV)
        if assignment.inherits:
            async with self._doing("its parents' results could not be fetched"):
                await supplies.inherit(folder / PARENTS)
            env["VOLERY_PARENTS_DIR"] = str(folder / PARENTS)
        return env, path

    async def link(self, assignment: Assignment) -> StoreLink:
        """On a connection of its own, so that no heartbeat waits behind a chunk."""
        async with self._connecting:
            while not self._node_link:
                try:
                    bus = await Bus.connect(self._credential, "files")
                except VoleryError:
                    await asyncio.sleep(_REDIAL_S)
                else:
                    self._node_link = StoreLink.of_node(bus, _PATIENCE_S, self._node)
        return self._node_link.for_rank(assignment.token, assignment.rank)

    def _note(self, assignment: Assignment, folder: Path, **news: object) -> _Note:
        note = (self._notes.get(assignment.key) or _Note()).model_copy(update=news)
        self._notes[assignment.key] = note
        with open(draft := folder / f"{NOTE}.new", "wb", opener=open_privately) as file:
            file.write(encode(note))
        draft.replace(folder / NOTE)
        return note

    @contextlib.asynccontextmanager
    async def _doing(self, failure: str, cause: Cause = Cause.UNSTARTABLE) -> AsyncIterator[None]:
        """Trouble with the store or the node's disk is not the job's fault."""
        try:
            yield
        except VoleryError as error:
            cause = Cause.LOST if error.code in saving.OUR_FAULTS else cause
            raise Unprepared(cause, f"{failure}: {error}") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                await self._cache.empty()
            cause = cause if error.errno == errno.ENAMETOOLONG else Cause.LOST
            raise Unprepared(cause, f"{failure}: {error.strerror}") from None


def _first_note(assignment: Assignment, brief: JobDescriptor, entry: str | None) -> _Note:
    spec, task = brief.spec, assignment.task
    shared = spec.checkpoint_dir
    return _Note(
        job=brief.id,
        entry=entry and entry[:ENTRY_CHARACTERS],
        shelf=Path(checkpoint_folder(shared, brief.id, brief.token, task)) if shared else None,
        commits_count=assignment.rank < spec.committing_ranks,
    )


def _place_of(
    link: StoreLink, assignment: Assignment, note: _Note
) -> checkpoints.InStore | checkpoints.InFolder:
    if note.shelf:
        return checkpoints.InFolder(link, assignment, note.shelf)
    return checkpoints.InStore(link, assignment)
